"""Attentive cross-modal fusion (ACMF) of image and prior features at one scale, and its ablations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from priorsam.flags import FusionKind


class Fusion(nn.Module):
    def __init__(self, kind: FusionKind, image_channels: int, prior_channels: int, width: int) -> None:
        super().__init__()
        self.kind = kind
        # Swin's maps are not normalised, and their scales differ a hundredfold.
        self.image = nn.Sequential(nn.Conv2d(image_channels, width, 1, bias=False), nn.BatchNorm2d(width))
        if kind == "none":
            return
        with torch.random.fork_rng([]):  # later layers start the same whatever the kind
            self.prior = nn.Conv2d(prior_channels, width, 1)
            if kind == "concat":
                self.merge = nn.Conv2d(2 * width, width, 1)
            else:
                self.attention = GatePlane(2 * width, 7)
                self.beta = nn.Parameter(torch.ones(()))

    def forward(self, image: Tensor, prior: Tensor | None) -> Tensor:
        st = self.image(image)
        if self.kind == "none":
            return st
        sp = self.prior(prior)
        if self.kind == "concat":
            return self.merge(torch.cat([st, sp], 1))
        attention = self.attention(st, sp)
        kept = st * (1 + attention) if self.kind == "acmf" else st  # Equation 4, or Algorithm 1
        return torch.addcmul(kept, sp, self.beta * attention)


class GatePlane(nn.Conv2d):
    """sigmoid(conv([a; b])) with one output plane.

    Convolution kernels are slow with one output channel. So each tap is an output of a 1x1 convolution, and the taps
    are then shifted and summed, along the rows and then down them.
    """

    def __init__(self, channels: int, size: int) -> None:
        super().__init__(channels, 1, size, padding=size // 2)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:  # type: ignore[override]
        size = self.kernel_size[0]
        for_a, for_b = self.weight.view(2, -1, size**2).mT[..., None, None]
        taps = F.conv2d(a, for_a) + F.conv2d(b, for_b)
        across, down = (torch.eye(n, dtype=taps.dtype, device=taps.device) for n in (size**2, size))
        rows = F.conv2d(taps, across.view(-1, size, 1, size).transpose(0, 1), padding=(0, size // 2))
        return F.conv2d(rows, down.view(1, size, size, 1), self.bias, padding=(size // 2, 0)).sigmoid()
