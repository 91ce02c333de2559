"""Pixel windows and the tile grid. Plain numbers, no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

Shape = tuple[int, int]
SOURCE_SIDE = 2048


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def shape(self) -> Shape:
        return self.height, self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """x0, y0, x1, y1, as shapely takes them."""
        return self.left, self.top, self.right, self.bottom

    @property
    def ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """As rasterio takes a window."""
        return (self.top, self.bottom), (self.left, self.right)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def within(self, outer: "Window") -> tuple[slice, slice]:
        """Where this window lies in an array that holds `outer`."""
        return self._replace(top=self.top - outer.top, left=self.left - outer.left).slices

    def grown(self, margin: int) -> "Window":
        return Window(self.top - margin, self.left - margin, self.height + 2 * margin, self.width + 2 * margin)

    def intersection(self, other: "Window") -> "Window":
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Window(
            top, left, max(min(self.bottom, other.bottom) - top, 0), max(min(self.right, other.right) - left, 0)
        )

    def clipped(self, shape: Shape) -> "Window":
        return self.intersection(Window(0, 0, *shape))


@dataclass(frozen=True)
class Tiling:
    """Square tiles that do not overlap. The last row and column may be partial."""

    scene_shape: Shape
    size: int

    @property
    def shape(self) -> Shape:
        return -(-self.scene_shape[0] // self.size), -(-self.scene_shape[1] // self.size)

    def window(self, row: int, column: int) -> Window:
        return Window(row * self.size, column * self.size, self.size, self.size).clipped(self.scene_shape)

    def view(self, row: int, column: int) -> Window:
        """A full-size window that holds the tile, moved inward at the scene's edge so that scale never changes."""
        height, width = (min(self.size, side) for side in self.scene_shape)
        top, left = (
            min(row * self.size, self.scene_shape[0] - height),
            min(column * self.size, self.scene_shape[1] - width),
        )
        return Window(top, left, height, width)

    def touched(self, window: Window) -> Window:
        """The tiles under a window, as a window of the tile grid."""
        top, left = window.top // self.size, window.left // self.size
        rows, columns = -(-window.bottom // self.size) - top, -(-window.right // self.size) - left
        return Window(top, left, rows, columns).clipped(self.shape)

    def under(self, window: Window) -> Iterator[tuple[tuple[int, int], Window]]:
        """The (row, column) and window of each tile that a window touches."""
        tiles = self.touched(window)
        for tile in product(range(tiles.top, tiles.bottom), range(tiles.left, tiles.right)):
            yield tile, self.window(*tile)

    def windows(self, chosen: np.ndarray | None = None) -> Iterator[Window]:
        return (self.window(*tile) for tile in positions(np.ones(self.shape, bool) if chosen is None else chosen))


def positions(chosen: np.ndarray) -> Iterator[tuple[int, int]]:
    """The (row, column) of each true entry, in reading order, without listing them all."""
    for row in np.flatnonzero(chosen.any(1)).tolist():
        for column in np.flatnonzero(chosen[row]).tolist():
            yield row, column


def nearest(window: Window, shape: Shape, source_shape: Shape) -> tuple[Window, tuple[np.ndarray, ...]]:
    """Nearest-neighbour resampling of a scene: the window to read at `source_shape`, and the index to apply to it."""
    rows, columns = (
        (2 * np.arange(run.start, run.stop) + 1) * source_size // (2 * size)
        for run, size, source_size in zip(window.slices, shape, source_shape, strict=True)
    )
    top, left = int(rows[0]), int(columns[0])
    return Window(top, left, int(rows[-1]) + 1 - top, int(columns[-1]) + 1 - left), np.ix_(rows - top, columns - left)


def parts(window: Window, size: int) -> Iterator[Window]:
    """A window cut into squares."""
    for part in Tiling(window.shape, size).windows():
        yield part._replace(top=window.top + part.top, left=window.left + part.left)


def coarse_parts(window: Window, scale: float) -> Iterator[Window]:
    """Parts that each take a bounded read from a source with `scale` times as many pixels a side."""
    return parts(window, max(1, int(SOURCE_SIDE / max(scale, 1))))


def pad_to(array: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    """Extend the last two axes to `size`, below and to the right."""
    if array.shape[-2:] == (size, size):
        return array
    padding = [(0, 0)] * (array.ndim - 2) + [(0, size - side) for side in array.shape[-2:]]
    return np.pad(array, padding, constant_values=fill)


def covered_by(window: Window, shape: Shape, target_shape: Shape) -> Window:
    """The pixels at `target_shape` for which `nearest` reads this window."""
    (top, bottom), (left, right) = (
        [-((size - 2 * target * edge) // (2 * size)) for edge in (run.start, run.stop)]
        for run, size, target in zip(window.slices, shape, target_shape, strict=True)
    )
    return Window(top, left, bottom - top, right - left)
