"""PriorSAM-DBNet: an image branch and a prior branch, fused at each of the encoder's scales."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from priorsam.model.network.acmf import Fusion
from priorsam.model.network.adapter import CHANNELS, PriorBranch
from priorsam.model.network.architecture import Architecture, is_plain_vit
from priorsam.model.network.decoder import Decoder, LightDecoder, LinearDecoder
from priorsam.model.network.encoder import STRIDES, Encoder
from priorsam.model.network.objects import enlarge_to_edges
from priorsam.model.network.vit import TOKEN_STRIDE, VitEncoder

LIGHT_PRIORS = 16  # channels of the prior branch beside a plain ViT
HEADS = ("decoder.head.", "decoder.direct.", "decoder.bands.")  # the layers with a row for each class


class PriorSamDBNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        super().__init__()
        a = architecture
        self.register_buffer("mean", torch.zeros(a.bands))
        self.register_buffer("std", torch.ones(a.bands))
        self.encoder: Encoder | VitEncoder = (
            VitEncoder(a.backbone, a.bands, a.colours, a.size, a.depths, pretrained, a.frozen, detail=not a.linear)
            if is_plain_vit(a.backbone)
            else Encoder(a.backbone, a.bands, a.size, a.swin_window, pretrained)
        )
        tokens = self.encoder.width if isinstance(self.encoder, VitEncoder) else 0
        self.priors: PriorBranch | None = None
        if a.linear:
            self.decoder: nn.Module = LinearDecoder(tokens, a.bands, a.classes)
            return
        strides, prior_channels = ((4, TOKEN_STRIDE), LIGHT_PRIORS) if tokens else (STRIDES, CHANNELS)
        self.fusions = nn.ModuleList(Fusion(a.fusion, each, prior_channels, a.width) for each in self.encoder.channels)
        uses_priors = a.fusion != "none"
        self.object_edges, shape = (
            uses_priors and a.object_edges,
            (a.width, a.classes, uses_priors and a.object_pooling),
        )
        self.decoder = LightDecoder(*shape, tokens) if tokens else Decoder(*shape)
        # Made last, so that a seed gives every variant the same image branch and decoder.
        self.priors = PriorBranch(strides, a.ssp == "shared", prior_channels) if uses_priors else None

    def forward(
        self, image: Tensor, sgo: Tensor | None = None, sgb: Tensor | None = None, tokens: Tensor | None = None
    ) -> Tensor:
        """Logits for a (batch, bands, size, size) image in its file's units, and (batch, size, size) priors.

        A plain ViT's `tokens` are computed unless they are given.
        """
        normalised = self.normalised(image)
        if not isinstance(self.encoder, VitEncoder):
            maps = self.encoder(normalised)
        elif isinstance(self.decoder, LinearDecoder):
            tokens = self.tokens(image).half() if tokens is None else tokens  # as they are staged
            return self.decoder(self.encoder.standardise(tokens.float()), normalised)
        else:
            maps = self.encoder(normalised, self.tokens(image) if tokens is None else tokens)
        priors = [None] * len(maps) if self.priors is None else self.priors(sgo, sgb)
        fused = [fuse(st, sp) for fuse, st, sp in zip(self.fusions, maps, priors, strict=True)]
        logits = self.decoder(fused, sgo, maps[-1])
        if self.object_edges and sgo is not None and not self.training:
            return enlarge_to_edges(logits, sgo)
        return F.interpolate(logits, scale_factor=4, mode="bilinear")

    def normalised(self, image: Tensor) -> Tensor:
        scaled = (image - self.mean[:, None, None]) / self.std[:, None, None]
        return scaled.contiguous(memory_format=torch.channels_last)

    def tokens(self, image: Tensor) -> Tensor:
        """Where there is no imagery the image holds the training mean, on which shared tokens must not depend."""
        assert isinstance(self.encoder, VitEncoder)
        return self.encoder.tokens(image, (image == self.mean[:, None, None]).all(1, keepdim=True))
