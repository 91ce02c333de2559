"""Smoothing within colours: each pixel also hears the ground nearby that looks like it.

A frozen ViT places a class to within a token, and this moves its outline onto the image's own edges. It is the mean
field of a local CRF, on cells of a few pixels.
"""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

CELL = 4  # pixels a side
REACH = 6  # cells
NEIGHBOURS = [(y, x) for y, x in product(range(-REACH, REACH + 1, 2), repeat=2) if 0 < y * y + x * x <= 40]
LIKENESS = 37.5  # per squared difference of colour, in standard deviations
STRENGTH = 10.0  # the logit that unanimous neighbours add
LONELY = 0.3  # a cell with less than this of like neighbours mostly keeps its own class
ROUNDS = 3


def smoothed(scores: Tensor, normalised: Tensor) -> Tensor:
    """(classes, height, width) scores, reweighted. A score of 0 stays 0. The image is 0 where it has no imagery."""
    colours, present, own = (
        F.avg_pool2d(layer, CELL, ceil_mode=True)
        for layer in (normalised[:3], normalised.ne(0).any(0, keepdim=True).float(), scores)
    )
    weights = [
        (-LIKENESS * (other - colours).square_().mean(0)).exp_() * there
        for other, there in zip(_neighbours(colours), _neighbours(present), strict=True)
    ]
    scale, logits = STRENGTH / (sum(weights) + LONELY), F.normalize(own, 1, 0).clamp_(min=1e-4).log_()
    heard = torch.zeros_like(logits)
    for _ in range(ROUNDS):
        beliefs, heard = (logits + heard).softmax(0), torch.zeros_like(logits)
        for weight, belief in zip(weights, _neighbours(beliefs), strict=True):
            heard.addcmul_(weight, belief)
        heard *= scale
    enlarged = F.interpolate(heard[None], scale_factor=CELL, mode="bilinear")[0]
    return enlarged[:, : scores.shape[1], : scores.shape[2]].exp_().mul_(scores)


def _neighbours(cells: Tensor) -> list[Tensor]:
    (height, width), padded = cells.shape[1:], F.pad(cells, (REACH,) * 4)
    return [padded[:, REACH + y : REACH + y + height, REACH + x : REACH + x + width] for y, x in NEIGHBOURS]
