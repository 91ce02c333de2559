"""Whole objects, such as buildings, found or missed. An object is a patch of one class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from priorsam.model.scoring.metrics import share
from priorsam.pipeline.geometry.patches import Patches, tally
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.manifests.manifest import IGNORE

MIN_IOU = 0.5


@dataclass(frozen=True)
class ObjectScores:
    true: int
    predicted: int
    matched: int
    precision: float | None
    recall: float | None
    f1: float | None

    @classmethod
    def of(cls, true: int, predicted: int, matched: int) -> "ObjectScores":
        shares = share(matched, predicted), share(matched, true), share(2 * matched, true + predicted)
        return cls(true, predicted, matched, *shares)


class ObjectCounter:
    """For one scene, whose blocks come in reading order."""

    def __init__(self, classes: Sequence[int]) -> None:
        self.classes, self.sides, self.overlaps = classes, (Patches(), Patches()), [np.empty((0, 3), np.int64)]

    def add(self, window: Window, truth: np.ndarray, predicted: np.ndarray) -> None:
        """Ignored ground holds no objects on either side."""
        chosen = [np.isin(side, self.classes) & (truth != IGNORE) for side in (truth, predicted)]
        true_parts, predicted_parts = (
            patches.add(window, np.where(own, side, IGNORE))[chosen[0] | chosen[1]]
            for patches, own, side in zip(self.sides, chosen, (truth, predicted), strict=True)
        )
        self.overlaps.append(tally(true_parts, predicted_parts))

    def counts(self) -> np.ndarray:
        """For each class: true objects, predicted ones, and matches."""
        (true_patch, true_class), (our_patch, our_class) = (patches.whole() for patches in self.sides)
        parts = np.concatenate(self.overlaps)
        pairs, pair = np.unique(
            np.column_stack([true_patch[parts[:, 0]], our_patch[parts[:, 1]]]), axis=0, return_inverse=True
        )
        (true, ours), shared = pairs.T, np.bincount(pair, parts[:, 2])
        union = np.bincount(true, shared)[true] + np.bincount(ours, shared)[ours] - shared
        # Two patches of a class never touch, so none can have half of its union with each of two others.
        matched = true_class[true][(shared >= MIN_IOU * union) & (true_class[true] == our_class[ours])]
        return np.array(
            [[np.count_nonzero(each == i) for each in (true_class, our_class, matched)] for i in self.classes]
        )
