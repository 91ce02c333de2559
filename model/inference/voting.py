"""Voting in whole objects: each pixel also hears the mean probabilities of the object that it lies in."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from priorsam.model.run import Click
from priorsam.pipeline.basics.devices import send

LEVELS = 500  # Probabilities are summed as integers, whose sum does not depend on the order. A tile's still fits int32
SMALL_OBJECT = 2**12  # pixels. One click of many does not speak for more ground than this, unless it is a correction
GAP_REACH = 16  # pixels around a correction that lies in no object


def object_sums(probabilities: Tensor, ids: Tensor, count: int) -> Tensor:
    """(classes, count), by id."""
    levels = (probabilities.flatten(1) * LEVELS).round_().int()
    return levels.new_zeros(len(levels), count).scatter_add_(1, ids.view(1, -1).expand_as(levels), levels)


def object_votes(sums: Tensor) -> tuple[Tensor, Tensor]:
    """Each object's mean probabilities, and the class that it mostly is. Id 0 is no object, and has no say."""
    means = sums / sums.sum(0).clamp(min=1)
    means[:, 0] = 0
    return means, means.argmax(0)


def voted(probabilities: Tensor, ids: np.ndarray, trust: Sequence[float], clicks: Sequence[Click] = ()) -> Tensor:
    """Scores for one tile's (classes, height, width) probabilities, which this overwrites."""
    if any(trust):
        index = send(np.ascontiguousarray(ids), probabilities.device).long()
        means, leading = object_votes(object_sums(probabilities, index, int(ids.max()) + 1))
        votes = means * torch.tensor(trust, device=means.device)[leading]
        probabilities += votes.gather(1, index.view(1, -1).expand(len(votes), -1)).view_as(probabilities)
    for pixels, land in _pinned(ids, clicks):
        rows, columns = (send(part, probabilities.device) for part in pixels)
        probabilities[:, rows, columns] = 0
        probabilities[land, rows, columns] = 1
    return probabilities


def _pinned(ids: np.ndarray, clicks: Sequence[Click]) -> list[tuple[tuple[np.ndarray, ...], int]]:
    """The user's word is final. Where clicks in one object differ, corrections count first, and then the nearest."""
    boxes, pinned = ndimage.find_objects(ids) if clicks else [], []
    for number in {int(ids[click.row, click.column]) for click in clicks}:
        own = [click for click in clicks if ids[click.row, click.column] == number]
        corrections = [click for click in own if click.corrects]
        box = boxes[number - 1] if number else (slice(0, None),) * 2
        if corrections or (number and np.count_nonzero(ids[box] == number) <= SMALL_OBJECT):
            own, pixels = corrections or own, np.argwhere(ids[box] == number) + [run.start for run in box]
            distances, nearest = KDTree([click[:2] for click in own]).query(pixels)
            classes = np.where(
                distances <= (np.inf if number else GAP_REACH), np.array([c.land for c in own])[nearest], -1
            )
            pinned += [(tuple(pixels[classes == land].T.copy()), land) for land in {click.land for click in own}]
    return pinned
