"""Overall accuracy, IoU, F1 and boundary F1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from priorsam.pipeline.manifests.manifest import IGNORE, LandClass
from priorsam.pipeline.priors.painting import boundaries

TOLERANCE = 3
"""Pixels within which two boundaries match."""
MARGIN = TOLERANCE + 1
"""The context that a window needs for its boundaries to be those of the whole scene."""
_DISC = np.hypot(*np.ogrid[-TOLERANCE : TOLERANCE + 1, -TOLERANCE : TOLERANCE + 1]) <= TOLERANCE
Core = tuple[slice, slice]


@dataclass(frozen=True)
class ClassScores:
    iou: float | None
    """None for a class in neither the labels nor the map."""
    f1: float | None
    pixels: int
    scored: bool
    users_accuracy: float | None
    """Of what the map calls this class, the share that is. Also called precision."""
    producers_accuracy: float | None
    """Of what is this class, the share that the map finds. Also called recall."""


@dataclass(frozen=True)
class Scores:
    oa: float
    miou: float
    mf1: float
    bf1: float | None
    classes: dict[str, ClassScores]


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Rows are true classes, columns predicted ones."""
    counted = (truth != IGNORE) & (predicted != IGNORE)
    pairs = truth[counted].astype(np.int64) * classes + predicted[counted]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def near(edges: np.ndarray) -> np.ndarray:
    return ndimage.binary_dilation(edges, _DISC)


def boundary_counts(truth: np.ndarray, predicted: np.ndarray, core: Core = np.s_[:, :]) -> np.ndarray:
    """[[matched, all] predicted boundary pixels, [matched, all] true ones], in `core`. They add up over windows."""
    counted = (truth != IGNORE) & (predicted != IGNORE)
    true_edges, predicted_edges = boundaries(truth, counted), boundaries(predicted, counted)
    pairs = (predicted_edges, true_edges), (true_edges, predicted_edges)
    return np.array([[(edges & near(others))[core].sum(), edges[core].sum()] for edges, others in pairs])


def boundary_f1(counts: np.ndarray) -> float | None:
    """None if the labels have no boundary, as eroded ones do not."""
    if not counts[1, 1]:
        return None
    precision, recall = counts[:, 0] / np.maximum(counts[:, 1], 1)
    return float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0


def scores_from(
    confusion: np.ndarray, classes: Sequence[LandClass], edges: np.ndarray | None = None, unmapped: np.ndarray | int = 0
) -> Scores:
    """The means are over the scored classes that occur. Labelled pixels that are `unmapped` count as wrong."""
    hits, true, predicted = (
        each.tolist() for each in (np.diag(confusion), confusion.sum(1) + unmapped, confusion.sum(0))
    )
    by_class = {
        land.name: ClassScores(
            share(hit, a + b - hit), share(2 * hit, a + b), a, land.scored, share(hit, b), share(hit, a)
        )
        for land, hit, a, b in zip(classes, hits, true, predicted, strict=True)
    }
    counted = [(scores.iou, scores.f1) for scores in by_class.values() if scores.scored and scores.iou is not None]
    miou, mf1 = np.mean(np.array(counted or [(0, 0)], float), axis=0).tolist()
    return Scores(sum(hits) / max(sum(true), 1), miou, mf1, None if edges is None else boundary_f1(edges), by_class)
