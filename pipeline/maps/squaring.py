"""Polygons in which some classes have straight walls, and which are still a coverage.

Those classes are outlined and squared first. Their ground is then given to the nearest other class, that map is traced,
and the squared shapes are cut into it. So neighbours give way to a wall, and grow to meet it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from scipy import ndimage

from priorsam.pipeline.geometry.patches import groups
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.maps.polygons import BLOCK, Region, trace
from priorsam.pipeline.maps.walls import squared
from priorsam.pipeline.outputs.rasters import Draft
from priorsam.pipeline.rasters.raster import Raster

REACH = 32  # pixels beyond a block that its fill may come from
GRID = 2**-10  # of a pixel. Corners are rounded to it, so that a wall on a pixel's edge is exactly on it


def trace_squared(
    raster: Raster,
    chosen: Sequence[int],
    scratch: Path,
    tolerance: float,
    averaged: Raster,
    table: np.ndarray,
    least: float,
) -> Iterator[Region]:
    """As `trace`, with the `chosen` classes squared. Crumbs of under `least` pixels that a wall cuts off are merged."""
    height, width = raster.grid.pixel_size or (1, 1)
    stretch = np.array([width / height, 1])  # angles are right on the ground, where pixels need not be square
    only = np.where(np.isin(np.arange(256), chosen), np.arange(256), IGNORE).astype(np.uint8)
    shapes, values = [], []
    for region in trace(raster, table=only):
        walls = squared(shapely.transform(region.shape, stretch.__mul__))
        shapes.append(shapely.set_precision(shapely.transform(walls, stretch.__rtruediv__), GRID))
        values.append(region.value)
    with Draft(scratch / "filled.tif", raster.grid, "uint8", IGNORE, None) as filled:
        for window, _ in raster.blocks(BLOCK, IGNORE):
            filled.write(window, _filled(raster, window, only))
    stamp = _Stamp(shapely.STRtree(shapely.set_precision(shapes, 0)), np.array(values, np.uint8), max(least, 1))
    return trace(Raster(filled.path.as_posix()), tolerance, averaged, table, stamp)


def _filled(raster: Raster, window: Window, only: np.ndarray) -> np.ndarray:
    classes = raster.read(wide := window.grown(REACH).clipped(raster.grid.shape))[0]
    lifted = only[classes] != IGNORE
    if lifted.any() and (others := ~lifted & (classes != IGNORE)).any():
        rows, columns = ndimage.distance_transform_cdt(~others, return_distances=False, return_indices=True)
        classes[lifted] = classes[rows[lifted], columns[lifted]]
    return classes[window.within(wide)]


@dataclass(frozen=True)
class _Stamp:
    tree: shapely.STRtree
    values: np.ndarray
    least: float

    def __call__(self, window: Window, pieces: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        box = shapely.box(*window.bounds)
        if not len(near := np.sort(self.tree.query(box, "intersects"))):
            return None
        shapes = np.concatenate([pieces, self.tree.geometries[near]])
        # Whole walls and not their parts in the block, so that the next block finds the very same crossings.
        faces = shapely.get_parts(shapely.polygonize(shapely.get_parts(shapely.union_all(shapely.boundary(shapes)))))
        points = shapely.point_on_surface(faces)
        faces, points = faces[inside := shapely.intersects(box, points)], points[inside]
        shape, face = shapely.STRtree(points).query(shapes, "intersects")
        values, ground = np.full((2, len(faces)), IGNORE, np.uint8)
        values[face] = np.append(kinds, self.values[near])[shape]  # the last wins, so walls lie on top
        ground[face[shape < len(pieces)]] = kinds[shape[shape < len(pieces)]]
        values[ground == IGNORE] = IGNORE

        pairs, lengths = _neighbours(faces)
        region = groups(len(faces), pairs[values[pairs[:, 0]] == values[pairs[:, 1]]])
        is_open = np.bincount(region, (shapely.bounds(faces) == window.bounds).any(1)) > 0
        is_cut = np.bincount(region, shapely.area(faces)) < np.where(is_open, 0, self.least)
        crumb = is_cut[region] & (values != IGNORE) & ~np.isin(values, self.values)
        for ours, theirs in pairs[np.argsort(lengths)].tolist():
            if crumb[ours] and not crumb[theirs] and values[theirs] != IGNORE:
                values[region == region[ours]] = values[theirs]
        region = groups(len(faces), pairs[values[pairs[:, 0]] == values[pairs[:, 1]]])
        order = np.argsort(region, kind="stable")
        members = np.split(order, np.flatnonzero(np.diff(region[order])) + 1)
        joined = np.array([shapely.union_all(faces[each]) for each in members], object)
        return joined, values[[each[0] for each in members]]


def _neighbours(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each edge that two faces share, both ways round: the faces, and its length."""
    rings, face = shapely.get_rings(faces, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points, is_edge = points[:, 0] + 1j * points[:, 1], np.diff(ring) == 0
    ends = np.sort(np.column_stack([points[:-1], points[1:]])[is_edge], axis=1)
    order = np.lexsort(ends.T)
    ends, owners = ends[order], face[ring[:-1][is_edge]][order]
    shared = np.flatnonzero((ends[1:] == ends[:-1]).all(1))
    pairs = np.column_stack([owners[shared], owners[shared + 1]])
    return np.concatenate([pairs, pairs[:, ::-1]]), np.tile(np.abs(ends[shared, 0] - ends[shared, 1]), 2)
