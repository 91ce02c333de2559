"""Polygons from a raster of classes or ids, traced and simplified block by block so that cost follows the area."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import rasterio.features
import shapely
from affine import Affine
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from priorsam.pipeline.scenes.grid import Grid, is_on_earth
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.shapes import reprojected
from priorsam.pipeline.scenes.tiles import Tiling, Window

BLOCK = 512


@dataclass(frozen=True)
class Regions:
    """Each connected region of one value."""

    shapes: np.ndarray
    """In pixel coordinates."""
    values: np.ndarray
    means: np.ndarray
    """Of a second raster over each region's pixels."""


def trace(raster: Raster, tolerance: float = 0, averaged: Raster | None = None) -> Regions:
    """With a `tolerance` in pixels, outlines are simplified and neighbours keep their common edges."""
    pieces: list[shapely.Geometry] = []
    facts, links = [np.empty((0, 3))], [np.empty((0, 2), np.int64)]
    waiting: dict[tuple[str, int, int], np.ndarray] = {}
    for window in Tiling(raster.grid.shape, BLOCK).windows():
        block = raster.read(window)[0]
        if (block == raster.nodata).all():
            continue
        shapes, values, owners = _pieces(block, window)
        sums = np.bincount(owners.ravel(), averaged.read(window).ravel()) if averaged else np.zeros(len(shapes))
        facts.append(np.column_stack([values, np.bincount(owners.ravel()), sums]))
        owners += len(pieces)
        pieces += list(
            shapely.coverage_simplify(_noded(shapes), tolerance, simplify_boundary=False) if tolerance else shapes
        )
        for side, edge in (("above", owners[0]), ("left", owners[:, 0])):
            if (theirs := waiting.pop((side, window.top, window.left), None)) is not None:
                links.append(np.unique(np.column_stack([edge, theirs]), axis=0))
        waiting["above", window.bottom, window.left] = owners[-1].copy()
        waiting["left", window.top, window.right] = owners[:, -1].copy()

    (values, pixels, sums), pairs = np.concatenate(facts).T, np.concatenate(links)
    pairs = pairs[values[pairs[:, 0]] == values[pairs[:, 1]]]
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(pieces),) * 2)
    region = connected_components(graph, directed=False)[1]
    members = defaultdict(list)
    for i in np.flatnonzero(values != raster.nodata).tolist():
        members[region[i]].append(i)
    shapes = np.array([_joined([pieces[i] for i in group]) for group in members.values()], object)
    firsts, means = [group[0] for group in members.values()], np.bincount(region, sums) / np.bincount(region, pixels)
    return Regions(_noded(shapes) if tolerance else shapes, values[firsts].astype(np.int64), means[list(members)])


def area_field(shapes: np.ndarray, grid: Grid) -> dict[str, np.ndarray]:
    """Square metres on the ground where the pixel size is known, and pixels otherwise."""
    if (size := grid.pixel_size) is None:
        return {"area_px": shapely.area(shapes)}
    if not is_on_earth(crs := grid.world_crs):
        return {"area_m2": shapely.area(shapes) * size[0] * size[1]}
    # A pixel's size changes across a large scene, so each shape is measured in an equal-area projection.
    centre = reprojected(shapely.Point(grid.to_world(np.array([grid.shape[::-1]]) / 2)), crs, "EPSG:4326")
    equal_area = f"+proj=laea +lat_0={centre.y} +lon_0={centre.x} +datum=WGS84"
    placed = shapely.transform(shapely.segmentize(shapes, max(1, max(grid.shape) / 64)), grid.to_world)
    return {"area_m2": shapely.area(reprojected(placed, crs, equal_area))}


def _pieces(block: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A block's regions, nodata's too, with their values and each pixel's region."""
    transform = Affine.translation(window.left, window.top)
    outlines, values = zip(*rasterio.features.shapes(block, transform=transform), strict=True)
    numbered = zip(outlines, range(len(outlines)), strict=True)
    owners = rasterio.features.rasterize(numbered, block.shape, transform=transform, dtype="int32").astype(np.int64)
    return np.array([shapely.geometry.shape(outline) for outline in outlines], object), np.array(values), owners


def _joined(pieces: list[shapely.Geometry]) -> shapely.Geometry:
    """Holes take no part in the union, since the ground between buildings has one for each."""
    if len(pieces) == 1:
        return pieces[0]
    whole = shapely.union_all(shapely.polygons(shapely.get_exterior_ring(pieces)))
    return shapely.Polygon(whole.exterior, [ring for part in (whole, *pieces) for ring in part.interiors])


def _noded(shapes: np.ndarray) -> np.ndarray:
    """Give each straight run of pixel edges the vertices that its neighbours have along it, as a coverage needs."""
    if not len(shapes):
        return shapes
    rings, polygon = shapely.get_rings(shapes, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points = points.astype(np.int64)
    for along in (0, 1):
        keys = points[:, 1 - along] << 32 | points[:, along]  # sorted, the vertices of one line follow each other
        known, place = np.unique(keys, return_inverse=True)
        is_run = (np.diff(points[:, 1 - along]) == 0) & (np.diff(ring) == 0)
        steps = np.append(np.diff(place) * is_run, 0)
        counts = np.maximum(np.abs(steps), 1)
        nth = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        keys, ring = known[np.repeat(place, counts) + nth * np.repeat(np.sign(steps), counts)], np.repeat(ring, counts)
        points = np.column_stack([keys & 0xFFFFFFFF, keys >> 32])[:, :: 1 - 2 * along]
    return shapely.polygons(shapely.linearrings(points, indices=ring), indices=polygon)
