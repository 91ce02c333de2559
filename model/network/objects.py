"""Layers that use which pixels belong together. The paper's two binary planes throw that away."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from priorsam.pipeline.store.arrays import MAX_WINDOW_OBJECTS

STRIDE = 4
ACROSS_EDGES = 0.02  # not 0, since all four neighbours of a pixel may lie in other objects


def object_means(values: Tensor, sgo: Tensor) -> Tensor:
    """For each pixel of (batch, channels, height, width) `values`, the mean over the pixels with its id, in float32."""
    pixels, ids = values.flatten(2).float(), sgo.flatten(1)[:, None].long()
    sums = pixels.new_zeros(*pixels.shape[:2], MAX_WINDOW_OBJECTS).scatter_add(2, ids.expand_as(pixels), pixels)
    areas = torch.zeros_like(sums[:, :1]).scatter_add(2, ids, torch.ones_like(pixels[:, :1]))
    return (sums / areas.clamp(min=1)).gather(2, ids.expand_as(pixels)).view(values.shape)


class ObjectPooling(nn.Module):
    """Lets each cell of a stride-4 map see the mean features of its object."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(2 * width, width, 1)

    def forward(self, x: Tensor, sgo: Tensor) -> Tensor:
        ids = _cell_ids(sgo)
        return x + self.mix(torch.cat([x, object_means(x, ids)], 1)) * (ids > 0)[:, None]


def enlarge_to_edges(logits: Tensor, sgo: Tensor) -> Tensor:
    """Bilinear enlargement to `sgo`'s size, in which a pixel hardly counts the cells of other objects."""
    values, ids = (
        F.interpolate(F.pad(cells, (1, 1, 1, 1), mode="replicate"), scale_factor=STRIDE)
        for cells in (logits, _cell_ids(sgo)[:, None].float())
    )
    terms, weights = [], []
    for (rows, by_row), (columns, by_column) in product(*(_neighbours(size, sgo.device) for size in sgo.shape[1:])):
        same = ids[:, :, rows, columns] == sgo[:, None]
        weights.append(by_row[:, None] * by_column * torch.where(same, 1.0, ACROSS_EDGES))
        terms.append(weights[-1] * values[:, :, rows, columns])
    return sum(terms[1:], terms[0]) / sum(weights[1:], weights[0])


def _cell_ids(sgo: Tensor) -> Tensor:
    return sgo[:, STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]


def _neighbours(size: int, device: torch.device) -> list[tuple[slice, Tensor]]:
    """Along one axis of the padded map: where the cell before and the cell after each pixel are, and their weights."""
    before = STRIDE // 2
    share = ((torch.arange(size, device=device) + before) % STRIDE + 0.5) / STRIDE
    return [(slice(start, start + size), weight) for start, weight in ((before, 1 - share), (before + STRIDE, share))]
