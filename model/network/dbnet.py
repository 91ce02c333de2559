"""PriorSAM-DBNet: an image branch and a prior branch, fused at four scales."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from priorsam.flags import FusionKind
from priorsam.model.network.acmf import Fusion
from priorsam.model.network.adapter import CHANNELS, PriorBranch
from priorsam.model.network.decoder import Decoder, LinearDecoder
from priorsam.model.network.encoder import STRIDES, SWIN_S, SWIN_WINDOW, Encoder
from priorsam.model.network.vit import VitEncoder, is_plain_vit


@dataclass(frozen=True)
class Architecture:
    classes: int
    bands: int = 3
    backbone: str = SWIN_S
    fusion: FusionKind = "acmf"
    ssp: Literal["shared", "independent"] = "shared"
    width: int = 256
    size: int = 256  # of the input. A Swin's windows are laid out for one size
    swin_window: int = SWIN_WINDOW
    object_pooling: bool = False  # these two are not in the paper
    object_edges: bool = False
    colours: tuple[int, ...] = (0, 1, 2)  # the bands that a plain ViT sees
    frozen: bool = False
    linear: bool = False  # for clicks. Priors then act only through voting


class PriorSamDBNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        super().__init__()
        a = architecture
        self.register_buffer("mean", torch.zeros(a.bands))
        self.register_buffer("std", torch.ones(a.bands))
        self.encoder: Encoder | VitEncoder = (
            VitEncoder(a.backbone, a.bands, a.colours, a.size, pretrained, a.frozen, detail=not a.linear)
            if is_plain_vit(a.backbone)
            else Encoder(a.backbone, a.bands, a.size, a.swin_window, pretrained)
        )
        tokens = self.encoder.channels[2] if isinstance(self.encoder, VitEncoder) else 0
        self.priors: PriorBranch | None = None
        if a.linear:
            self.decoder: Decoder | LinearDecoder = LinearDecoder(tokens, a.bands, a.classes)
            return
        self.fusions = nn.ModuleList(
            Fusion(a.fusion, channels, CHANNELS, a.width) for channels in self.encoder.channels
        )
        uses_priors = a.fusion != "none"
        self.decoder = Decoder(
            a.width, a.classes, uses_priors and a.object_pooling, uses_priors and a.object_edges, tokens
        )
        # Made last, so that a seed gives every variant the same image branch and decoder.
        self.priors = PriorBranch(STRIDES, shared=a.ssp == "shared") if uses_priors else None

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
        return self.decoder(
            [fuse(st, sp) for fuse, st, sp in zip(self.fusions, maps, priors, strict=True)], sgo, maps[2]
        )

    def normalised(self, image: Tensor) -> Tensor:
        scaled = (image - self.mean[:, None, None]) / self.std[:, None, None]
        return scaled.contiguous(memory_format=torch.channels_last)

    def tokens(self, image: Tensor) -> Tensor:
        """Where there is no imagery the image holds the training mean, on which shared tokens must not depend."""
        assert isinstance(self.encoder, VitEncoder)
        return self.encoder.tokens(image, (image == self.mean[:, None, None]).all(1, keepdim=True))
