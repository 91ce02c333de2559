"""Accuracies and areas from a sample that is stratified by a map's classes.

The estimators are those of Olofsson et al. (2014), Remote Sensing of Environment 148, 42-57.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from priorsam.pipeline.basics.tables import Part, Shown, Table

Z = 1.96
USUAL = 50  # points that even a rare class gets, if there are enough


@dataclass(frozen=True)
class Interval:
    estimate: float
    margin: float
    """The 95% interval is the estimate plus or minus this."""

    def text(self, scale: float, digits: int = 1) -> str:
        return f"{scale * self.estimate:,.{digits}f} ± {scale * self.margin:,.{digits}f}"


@dataclass(frozen=True)
class ClassEstimates:
    points: int
    mapped_area: float
    area: Interval
    users_accuracy: Interval | None
    producers_accuracy: Interval | None


@dataclass(frozen=True)
class Estimates(Shown):
    oa: Interval
    classes: dict[str, ClassEstimates]
    unit: str
    """Of the areas: `m2`, or `px` where the pixel size is unknown."""
    counts: list[list[int]]
    """Points. Rows are the map's classes, and columns the reference's."""

    def parts(self) -> list[Part]:
        scale, digits, unit = (1e-4, 2, "ha") if self.unit == "m2" else (1, 0, "px")
        rows = [
            (
                name,
                each.points,
                f"{scale * each.mapped_area:,.{digits}f}",
                each.area.text(scale, digits),
                *(part.text(100) if part else "-" for part in (each.users_accuracy, each.producers_accuracy)),
            )
            for name, each in self.classes.items()
        ]
        header = "class", "points", f"mapped {unit}", f"adjusted {unit}", "user's accuracy, %", "producer's accuracy, %"
        return [
            Table("Area-adjusted estimates, with 95% intervals", header, rows),
            f"Overall accuracy {self.oa.text(100)}%",
        ]


def allocate(areas: np.ndarray, points: int) -> np.ndarray:
    """Up to three quarters of the points are dealt evenly to the classes that occur, and the rest by area."""
    present = areas > 0
    even = max(2, min(USUAL, 3 * points // 4 // int(present.sum()))) * present
    return even + np.diff(np.rint((points - even.sum()) * areas.cumsum() / areas.sum()), prepend=0).astype(int)


def estimate(counts: np.ndarray, areas: np.ndarray, names: Sequence[str], unit: str = "m2") -> Estimates:
    """From the sample's `counts`, with the map's classes in rows, and the `areas` that the map gives them."""
    points, weights = counts.sum(1, keepdims=True), (areas / areas.sum())[:, None]
    within = counts / np.maximum(points, 1)
    spread = within * (1 - within) / np.maximum(points - 1, 1)
    # The formula gives a class with no error in the sample no doubt at all. It gets the binomial's exact bound.
    spread += np.diag(np.diag(within) == 1) * ((1 - 0.05 ** (1 / np.maximum(points, 1))) / Z) ** 2
    shares, variances = weights * within, weights**2 * spread

    def interval(value: float, variance: float, scale: float = 1) -> Interval:
        return Interval(float(scale * value), float(scale * Z * np.sqrt(variance)))

    classes = {}
    for i, name in enumerate(names):
        true, others, producers = shares[:, i].sum(), np.delete(variances[:, i], i).sum(), None
        if true:
            found = shares[i, i] / true
            producers = interval(found, ((1 - found) ** 2 * variances[i, i] + found**2 * others) / true**2)
        users = interval(within[i, i], spread[i, i]) if points[i, 0] else None
        area = interval(true, variances[:, i].sum(), areas.sum())
        classes[name] = ClassEstimates(int(points[i, 0]), float(areas[i]), area, users, producers)
    return Estimates(interval(shares.trace(), variances.trace()), classes, unit, counts.tolist())
