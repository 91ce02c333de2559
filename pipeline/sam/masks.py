"""Measuring and painting masks at the tile's size, without resizing more than their outlines.

SAM resizes 256 px logits to 1024 px, crops the padding and resizes to the tile. Together that is one linear map per
axis, and each output pixel is a weighted mean of a few logits. So a block of pixels whose logits all lie on one side
of the thresholds is full or empty, and only the other blocks are computed. A test compares with the stock
resize.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

LOGITS, FRAME = 256, 1024
BLOCKS = 32  # along the longer side
STABILITY_OFFSET = 1.0


class _Axis:
    """One axis of the resize, cut into blocks of `side` output pixels that each read a short run of logits."""

    def __init__(self, size: int, size_in_frame: int, side: int, device: torch.device) -> None:
        in_frame = F.interpolate(torch.eye(LOGITS)[None], FRAME, mode="linear")[..., :size_in_frame]
        resize = F.interpolate(in_frame, size, mode="linear")[0].T
        # The last block overhangs. Repeating the last pixel there changes no box, and `real` keeps it out of counts.
        pixels = torch.arange(-(-size // side) * side).view(-1, side)
        real, pixels = pixels < size, pixels.clamp(max=size - 1)
        read = (resize[pixels] > 0).any(1).int()
        first, end = read.argmax(1), LOGITS - read.flip(1).argmax(1)
        span = int((end - first).max())
        sources = first.clamp(max=LOGITS - span)[:, None] + torch.arange(span)
        weights = resize[pixels[:, :, None], sources[:, None]]
        self.pixels, self.real = pixels.to(device), real.float().to(device)  # (blocks, side)
        self.sources, self.weights = sources.to(device), weights.to(device)  # (blocks, span), (blocks, side, span)
        self.size = size

    def extent(self, full: Tensor, mask: Tensor, block: Tensor, touched: Tensor) -> tuple[Tensor, Tensor]:
        """Each mask's first and last pixel, from its (m, blocks) full blocks and the pixels touched in the others."""
        hits = full[:, :, None].expand(-1, -1, touched.shape[1]).float().contiguous()
        hits.flatten(0, 1).index_add_(0, mask * full.shape[1] + block, touched)
        hits = hits.flatten(1) > 0
        pixels = self.pixels.flatten()
        return pixels.where(hits, self.size).amin(1), pixels.where(hits, 0).amax(1)


@dataclass(frozen=True)
class Measures:
    stability: Tensor
    areas: Tensor
    boxes: Tensor  # x0, y0, x1, y1, inclusive


class TileResize:
    """From SAM's logits to a tile of `shape`, which took `shape_in_frame` of the encoder's 1024 px."""

    def __init__(self, shape: tuple[int, int], shape_in_frame: tuple[int, int], device: torch.device) -> None:
        self.side = -(-max(shape) // BLOCKS)
        self.y, self.x = (_Axis(*sizes, self.side, device) for sizes in zip(shape, shape_in_frame, strict=True))
        self.block_areas = self.y.real.sum(1)[:, None] * self.x.real.sum(1)

    def measure(self, logits: Tensor) -> Measures:
        full, (mask, row, column), pixels = self._blocks(logits, STABILITY_OFFSET)
        real_y, real_x = self.y.real[row], self.x.real[column]
        full_area = (full * self.block_areas).sum((1, 2))

        def area(inside: Tensor) -> Tensor:
            return full_area.index_add(0, mask, ((inside @ real_x[:, :, None])[:, :, 0] * real_y).sum(1))

        def above(threshold: float) -> Tensor:
            return torch.gt(pixels, threshold, out=torch.empty_like(pixels))

        inside = above(0)
        y0, y1 = self.y.extent(full.any(2), mask, row, inside.sum(2))
        x0, x1 = self.x.extent(full.any(1), mask, column, inside.sum(1))
        stability = area(above(STABILITY_OFFSET)) / area(above(-STABILITY_OFFSET))
        return Measures(stability, area(inside), torch.stack([x0, y0, x1, y1], 1).float())

    def overlay(self, logits: Tensor) -> Tensor:
        """The tile with mask i painted as i + 1, later masks on top."""
        if not len(logits):
            return logits.new_zeros(self.y.size, self.x.size, dtype=torch.int32)
        full, (mask, row, column), pixels = self._blocks(logits, 0)
        ids = torch.arange(1, len(logits) + 1, device=logits.device, dtype=torch.int32)
        rows, columns = full.shape[1:]
        tile = (full * ids[:, None, None]).amax(0).view(-1, 1).repeat(1, self.side**2)
        painted = (pixels > 0).flatten(1) * ids[mask, None]
        tile.scatter_reduce_(0, (row * columns + column)[:, None].expand_as(painted), painted, "amax")
        tile = tile.view(rows, columns, self.side, self.side).transpose(1, 2).reshape(rows * self.side, -1)
        return tile[: self.y.size, : self.x.size]

    def _blocks(self, logits: Tensor, margin: float) -> tuple[Tensor, tuple[Tensor, ...], Tensor]:
        """Blocks wholly above `margin`, then the (mask, row, column) and the pixels of those that come within it."""
        y, x = self.y, self.x
        strips = logits.index_select(1, y.sources.flatten()).unflatten(1, y.sources.shape)
        lowest = strips.amin(2).mT[:, x.sources].amin(2).mT
        highest = strips.amax(2).mT[:, x.sources].amax(2).mT
        full = lowest > margin
        mask, row, column = (~full & (highest > -margin)).nonzero(as_tuple=True)
        patches = strips.unfold(3, x.sources.shape[1], 1)[mask, row, :, x.sources[column, 0]].float()
        return full, (mask, row, column), y.weights[row] @ patches @ x.weights[column].mT
