"""From fused maps to logits: the paper's decoder, a light one for a plain ViT, and a linear one for clicks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from priorsam.model.network.acmf import GatePlane
from priorsam.model.network.objects import ObjectPooling


def _convolution(width: int, dilation: int = 1) -> nn.Module:
    conv = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


class Level(nn.Module):
    def __init__(self, width: int, rates: tuple[int, ...]) -> None:
        super().__init__()
        self.context = nn.ModuleList(_convolution(width, rate) for rate in rates)
        self.enlarge = nn.ConvTranspose2d(width, width, 2, stride=2)
        self.refine = _convolution(width)

    def forward(self, x: Tensor, finer: Tensor, gates: "Gates") -> Tensor:
        first, *others = (branch(x) for branch in self.context)
        return self.refine(gates(self.enlarge(sum(others, first)), finer))


class Gates(nn.Module):
    """Spatial and channel attention over the sum of two maps. All levels share them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = GatePlane(2 * width, 3)
        self.channel = nn.Conv2d(2 * width, width, 1)

    def forward(self, up: Tensor, finer: Tensor) -> Tensor:
        means = torch.cat([part.mean((2, 3), keepdim=True) for part in (up, finer)], 1)
        return (up + finer) * self.spatial(up, finer) * self.channel(means).sigmoid()


class Decoder(nn.Module):
    """The paper's section 3.4: from the coarsest fused map up, gated in space and by channel."""

    def __init__(self, width: int, classes: int, object_pooling: bool) -> None:
        super().__init__()
        self.levels = nn.ModuleList([Level(width, (6, 12)), Level(width, (2,)), Level(width, (2,))])
        self.gates = Gates(width)
        self.head = nn.Conv2d(width, classes, 3, padding=1)
        self.pooling = ObjectPooling(width) if object_pooling else None

    def forward(self, fused: list[Tensor], sgo: Tensor | None, _: Tensor) -> Tensor:
        """Fused maps, finest first, to logits at stride 4."""
        x = fused[-1]
        for level, finer in zip(self.levels, reversed(fused[:-1]), strict=True):
            x = level(x, finer, self.gates)
        return self.head(self.pooling(x, sgo) if self.pooling else x).float()


class LightDecoder(nn.Module):
    """A ViT's tokens have seen the whole window, so the paper's context layers would only fit noise."""

    def __init__(self, width: int, classes: int, object_pooling: bool, tokens: int) -> None:
        super().__init__()
        self.refine = nn.Sequential(_convolution(width), _convolution(width))
        self.head = nn.Conv2d(width, classes, 1)
        # A linear classifier on the tokens is right from the first steps, and the rest learns what it misses.
        self.direct = nn.Conv2d(tokens, classes, 1)
        self.pooling = ObjectPooling(width) if object_pooling else None

    def forward(self, fused: list[Tensor], sgo: Tensor | None, tokens: Tensor) -> Tensor:
        fine, coarse = fused
        x = self.refine(fine + F.interpolate(coarse, scale_factor=4, mode="bilinear"))
        logits = self.head(self.pooling(x, sgo) if self.pooling else x).float()
        return logits + F.interpolate(self.direct(tokens).float(), scale_factor=4, mode="bilinear")


class LinearDecoder(nn.Module):
    """All that a few hundred clicks can fit: the classifier on the tokens, and one on the bands' means under them."""

    def __init__(self, tokens: int, bands: int, classes: int) -> None:
        super().__init__()
        self.direct, self.bands = nn.Conv2d(tokens, classes, 1), nn.Conv2d(bands, classes, 1, bias=False)

    def forward(self, tokens: Tensor, image: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            logits = self.direct(tokens) + self.bands(F.adaptive_avg_pool2d(image, tokens.shape[-1]))
        return F.interpolate(logits.contiguous(), image.shape[-1], mode="bilinear")
