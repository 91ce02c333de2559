"""What every export comes down to: pictures, and the shapes marked on them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import shapely

from priorsam.pipeline.geometry.shapes import cell_polygons

PEN = 5  # pixels either side of a line or a point, as LabelMe draws them


class Mark(NamedTuple):
    name: str
    shape: shapely.Geometry | None
    """None for what covers no ground, such as a tag or a skeleton."""
    kind: Literal["outline", "rectangle", "bounds"] = "outline"
    """A rectangle is drawn as one. Bounds only say that the object is somewhere inside."""


@dataclass(frozen=True)
class Picture:
    file: str
    """As the export names it."""
    marks: Callable[[], Iterable[Mark]]
    """From the bottom up."""
    size: tuple[int, int] | None = None
    """Width and height. None where coordinates are shares of them."""
    subset: str = ""
    upright: bool | None = True
    """Whether the tool turned a photo by its EXIF tag. None if the format does not say."""


@dataclass(frozen=True)
class Export:
    pictures: list[Picture]
    classes: dict[str, str | None] = field(default_factory=dict)
    """The names that it lists, with their colours."""


def polygon(numbers: Sequence) -> shapely.Geometry:
    points = np.array(numbers, float).reshape(-1, 2)
    return shapely.Polygon(points if len(points) > 2 else None)


def stroke(points: Sequence, joined: bool) -> shapely.Geometry:
    return (shapely.LineString if joined and len(points) > 1 else shapely.MultiPoint)(points).buffer(PEN)


def from_runs(runs: Sequence[int], shape: tuple[int, int]) -> np.ndarray:
    """A mask from the lengths of its runs, zeros first, row by row."""
    if sum(runs) != shape[0] * shape[1]:
        raise ValueError(f"a mask's runs cover {sum(runs):,} pixels of {shape[0] * shape[1]:,}")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(shape)


def outline(mask: np.ndarray, top: int = 0, left: int = 0) -> shapely.Geometry:
    """Traced only inside its bounds: COCO's masks are as large as the picture."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        return shapely.Polygon()
    inside = np.ascontiguousarray(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
    return shapely.MultiPolygon(cell_polygons(inside, 1, top + int(rows[0]), left + int(columns[0])))
