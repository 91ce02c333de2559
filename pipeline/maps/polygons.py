"""Polygons from a raster of classes or ids. They are traced block by block, and handed on as soon as they are whole.

Neighbours have the same vertices along their common edge, so the polygons are a valid coverage.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import rasterio.features
import shapely
from affine import Affine

from priorsam.pipeline.geometry.patches import patches_of
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.rasters.raster import Raster

BLOCK = 512
Recut = Callable[[Window, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray] | None]
"""May replace a block's pieces and their values by others that cover it too."""
Edge = tuple[float, ...]


@dataclass(eq=False)
class Region:
    """A connected region of one value, in pixel coordinates."""

    value: int
    pieces: list[shapely.Geometry]
    sums: np.ndarray  # ground area, pixels, and the second raster's values
    last_block: int  # that it may reach into
    absorbed_by: "Region | None" = field(default=None, repr=False)

    @property
    def area(self) -> float:
        return float(self.sums[0])

    @property
    def pixels(self) -> int:
        return int(self.sums[1])

    @property
    def mean(self) -> float:
        """Of the second raster."""
        return float(self.sums[2] / max(self.pixels, 1))

    @property
    def shape(self) -> shapely.Geometry:
        """Holes take no part in the union, since the ground between buildings has one for each."""
        if len(self.pieces) == 1:
            return self.pieces[0]
        whole = shapely.union_all(shapely.polygons(shapely.get_exterior_ring(self.pieces)))
        return shapely.Polygon(whole.exterior, [ring for part in (whole, *self.pieces) for ring in part.interiors])

    def root(self) -> "Region":
        while self.absorbed_by:
            self = self.absorbed_by
        return self

    def join(self, other: "Region") -> None:
        larger, smaller = sorted((self.root(), other.root()), key=lambda region: -len(region.pieces))
        if larger is not smaller:
            larger.pieces += smaller.pieces
            larger.sums, larger.last_block = larger.sums + smaller.sums, max(larger.last_block, smaller.last_block)
            smaller.absorbed_by, smaller.pieces = larger, []


def trace(
    raster: Raster,
    tolerance: float = 0,
    averaged: Raster | None = None,
    table: np.ndarray | None = None,
    recut: Recut | None = None,
) -> Iterator[Region]:
    """With a `tolerance` in pixels, outlines are simplified. A `table` first gives each value another."""
    tiling = Tiling(raster.grid.shape, BLOCK)
    waiting: dict[int, dict[Edge, Region]] = defaultdict(dict)
    due: dict[int, list[Region]] = defaultdict(list)
    for number, window in enumerate(tiling.windows()):
        wide, facing = window.grown(1).clipped(raster.grid.shape), waiting.pop(number, {})
        values = raster.read(wide)[0] if table is None else table[raster.read(wide)[0]]
        if (values[window.within(wide)] != raster.nodata).any():
            shapes, kinds, owners = _pieces(values, raster.nodata, wide, window, tolerance, recut)
            sums = _sums(shapes, owners, raster.grid.ground_areas(window), averaged.read(window) if averaged else None)
            for shape, kind, own in zip(shapes, kinds.tolist(), sums, strict=True):
                if kind != raster.nodata:
                    region = Region(kind, [shape], own, number)
                    for edge in _on_border(shape, window):
                        if edge[0] == edge[2] == window.right < tiling.scene_shape[1]:
                            waiting[block := number + 1][edge] = region
                        elif edge[1] == edge[3] == window.bottom < tiling.scene_shape[0]:
                            waiting[block := number + tiling.shape[1]][edge] = region
                        elif (block := number) and edge in facing and facing[edge].value == kind:
                            region.join(facing[edge])
                        region.root().last_block = max(region.root().last_block, block)
                    due[region.root().last_block].append(region)
        yield from (r for r in dict.fromkeys(r.root() for r in due.pop(number, [])) if r.last_block == number)


def _pieces(
    values: np.ndarray, nodata: float | None, wide: Window, window: Window, tolerance: float, recut: Recut | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A block's regions, nodata's too, with their values and each pixel's region."""
    (owners, kinds), transform = patches_of(values[window.within(wide)]), Affine.translation(window.left, window.top)
    shapes = np.empty(len(kinds), object)
    for outline, owner in rasterio.features.shapes(owners, transform=transform):
        shapes[int(owner)] = shapely.geometry.shape(outline)
    shapes = _noded(shapes, _corners_outside(values, wide, window))
    if tolerance:  # the edge of the imagery stays, and with it the total area
        shapes[kinds != nodata] = shapely.coverage_simplify(shapes[kinds != nodata], tolerance, simplify_boundary=False)
    if recut and (changed := recut(window, shapes, kinds)):
        shapes, kinds = changed
        numbered = zip(shapes, range(len(shapes)), strict=True)
        owners = rasterio.features.rasterize(numbered, window.shape, transform=transform, dtype="int32")
    return shapes, kinds, owners


def _sums(shapes: np.ndarray, owners: np.ndarray, ground: np.ndarray, averaged: np.ndarray | None) -> np.ndarray:
    pixels, metres, total = (
        np.bincount(owners.ravel(), None if weights is None else weights.ravel(), len(shapes))
        for weights in (None, ground, averaged)
    )
    each = np.where(pixels, metres / np.maximum(pixels, 1), ground.mean())
    return np.column_stack([shapely.area(shapes) * each, pixels, total])


def _on_border(shape: shapely.Geometry, window: Window) -> Iterator[Edge]:
    """The edges that have both ends on the block's border, as x0, y0, x1, y1 from the lesser end."""
    if any(a == b for a, b in zip(shape.bounds, window.bounds, strict=True)):
        points = shapely.get_coordinates(shape.exterior)
        outer = ((points == window.bounds[:2]) | (points == window.bounds[2:])).any(1)
        for a, b in pairwise(np.flatnonzero(outer).tolist()):
            if b == a + 1:
                yield tuple(np.concatenate(sorted(points[a : b + 1].tolist())).tolist())


def _corners_outside(values: np.ndarray, wide: Window, window: Window) -> np.ndarray:
    """Where the pixels just outside the block change value along its border, as (n, 2) x and y."""
    rows, columns = window.within(wide)
    corners = [
        (x, y)
        for y, line in ((window.top, values[0, columns]), (window.bottom, values[-1, columns]))
        for x in np.flatnonzero(line[1:] != line[:-1]) + window.left + 1
    ] + [
        (x, y)
        for x, line in ((window.left, values[rows, 0]), (window.right, values[rows, -1]))
        for y in np.flatnonzero(line[1:] != line[:-1]) + window.top + 1
    ]
    return np.array(corners, np.int64).reshape(-1, 2)


def _noded(shapes: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Give each straight run of pixel edges the vertices that its neighbours, or `corners`, have along it."""
    rings, polygon = shapely.get_rings(shapes, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points = points.astype(np.int64)
    for along in (0, 1):
        # Sorted, the vertices of one line follow each other.
        keys, more = (each[:, 1 - along] << 32 | each[:, along] for each in (points, corners))
        place = np.searchsorted(known := np.union1d(keys, more), keys)
        is_run = (np.diff(points[:, 1 - along]) == 0) & (np.diff(ring) == 0)
        steps = np.append(np.diff(place) * is_run, 0)
        counts = np.maximum(np.abs(steps), 1)
        nth = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        keys, ring = known[np.repeat(place, counts) + nth * np.repeat(np.sign(steps), counts)], np.repeat(ring, counts)
        points = np.column_stack([keys & 0xFFFFFFFF, keys >> 32])[:, :: 1 - 2 * along]
    return shapely.polygons(shapely.linearrings(points, indices=ring), indices=polygon)
