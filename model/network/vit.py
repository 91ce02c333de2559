"""A plain ViT as the encoder. Its tokens give a coarse map, and a light detail branch a fine one."""

import hashlib
import math
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKEN_STRIDE = 16
DETAIL = 48  # channels


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


class VitEncoder(nn.Module):
    gain: Tensor
    offset: Tensor

    def __init__(
        self,
        backbone: str,
        bands: int,
        colours: tuple[int, ...],
        size: int,
        depths: tuple[float, ...],
        pretrained: bool,
        frozen: bool,
        detail: bool,
    ) -> None:
        """The ViT sees only the bands `colours`, as red, green and blue."""
        super().__init__()
        with torch.device("meta"):
            probe: Any = timm.create_model(backbone)
        patch = probe.patch_embed.patch_size[0]
        self.side, self.colours, self.frozen = math.ceil(size / patch) * patch, list(colours), frozen
        self.backbone: Any = timm.create_model(
            backbone, pretrained=pretrained, img_size=self.side, num_classes=0, global_pool=""
        )
        self.backbone.requires_grad_(not frozen)
        self.blocks = sorted({math.ceil(depth * len(probe.blocks)) - 1 for depth in depths})
        self.register_buffer("gain", torch.ones(3, 1, 1))
        self.register_buffer("offset", torch.zeros(3, 1, 1))

        width: int = len(self.blocks) * probe.embed_dim
        self.standardise = nn.Sequential(nn.BatchNorm2d(width, affine=False), nn.Dropout2d(0.2))
        self.width, self.channels = width, [DETAIL, width]
        if detail:
            self.fine = nn.Sequential(
                _block(bands, DETAIL // 2, 2), _block(DETAIL // 2, DETAIL, 2), _block(DETAIL, DETAIL, 1)
            )

    def set_range(self, black: Tensor, white: Tensor) -> None:
        """The values, in the file's units, that the ViT is to see as 0 and 1."""
        mean, std = (torch.tensor(self.backbone.pretrained_cfg[key]) for key in ("mean", "std"))
        self.gain.copy_((gain := 1 / ((white - black) * std)).view(3, 1, 1))
        self.offset.copy_((-black * gain - mean / std).view(3, 1, 1))

    def train(self, mode: bool = True) -> "VitEncoder":
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def tokens(self, image: Tensor, blank: Tensor) -> Tensor:
        """(batch, channels, size / 16, size / 16), from the file's units. Nothing in it depends on the head."""
        colours = torch.addcmul(self.offset, image[:, self.colours], self.gain) * ~blank
        colours = F.interpolate(colours, self.side, mode="bilinear")
        maps = self.backbone.forward_intermediates(colours, self.blocks, norm=True, intermediates_only=True)
        return F.interpolate(torch.cat(maps, 1), image.shape[-1] // TOKEN_STRIDE, mode="bilinear")

    def identity(self) -> str:
        """Of all that decides the tokens, beside the pixels."""
        checksum = hashlib.sha256(repr([self.backbone, self.blocks, self.side, self.colours]).encode())
        for tensor in (*self.backbone.state_dict().values(), self.gain, self.offset):
            checksum.update(tensor.cpu().contiguous().numpy().data)
        return checksum.hexdigest()[:32]

    def forward(self, normalised: Tensor, tokens: Tensor) -> list[Tensor]:
        tokens = self.standardise(tokens.to(normalised.dtype, memory_format=torch.channels_last))
        return [self.fine(normalised), tokens]
