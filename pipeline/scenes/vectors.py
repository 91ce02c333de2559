"""Reading vector files into an image's pixels."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import shapely
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import redact
from priorsam.pipeline.scenes.grid import GEOCENTRIC, Grid, is_on_earth
from priorsam.pipeline.scenes.imagery import Imagery
from priorsam.pipeline.scenes.layers import layers_of, vector_fingerprint
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.shapes import reprojected
from priorsam.pipeline.scenes.tiles import Window

MARGIN = 1024  # pixels. A line outside the image may be wide enough to reach into it


@dataclass(frozen=True)
class Features:
    """Valid single-part shapes in pixel coordinates, with their features' fields."""

    shapes: np.ndarray
    fields: dict[str, np.ndarray]
    layer_is_empty: bool
    numbers: np.ndarray
    """Each shape's feature. Its parts share the number, also on other images."""

    def taken(self, shapes: np.ndarray, rows: np.ndarray) -> "Features":
        return Features(
            shapes,
            {name: values[rows] for name, values in self.fields.items()},
            self.layer_is_empty,
            self.numbers[rows],
        )


def features_on(location: str, layer: str | None, imagery: Imagery, sharing: frozenset[str] | None = None) -> Features:
    """The features of a layer on an image, cut to it, and lines and points near it. `sharing` is as in `Scene`."""
    features = _near(location, layer, imagery, sharing)
    shapes, grid = features.shapes, imagery.grid
    is_thin, whole = shapely.get_dimensions(shapes) < 2, Window(0, 0, *grid.shape)
    for chosen, margin in ((is_thin, MARGIN), (~is_thin, 2)):
        bounds = whole.grown(margin).bounds
        overhangs = chosen & ~shapely.covers(shapely.box(*bounds), shapes)
        shapes[overhangs] = shapely.clip_by_rect(shapes[overhangs], *bounds)
    return features.taken(*single_parts(shapes))


def polygons_on(location: str, imagery: Imagery, sharing: frozenset[str] | None = None) -> np.ndarray:
    features = _near(location, None, imagery, sharing)
    if features.layer_is_empty or (shapely.get_dimensions(features.shapes) < 2).any():
        raise PriorsamError(f"{redact(location)} is an area of interest, so it must hold polygons and nothing else.")
    return features.shapes


def _near(location: str, layer: str | None, imagery: Imagery, sharing: frozenset[str] | None) -> Features:
    grid, layers = imagery.grid, layers_of(location)
    if not layers:
        return Features(np.empty(0, object), {}, True, np.empty(0, int))
    if layer not in layers if layer else len(layers) != 1:
        remedy = f"and no layer '{layer}'" if layer else "so say which to use: give each class a `layer`"
        raise PriorsamError(f"{redact(location)} has the layers {', '.join(layers)}, {remedy}.")
    grids = _grids(sharing) if sharing else frozenset([imagery.raster.grid])
    wkt = _earthly_wkt(grid)
    tree, features = _read(location, vector_fingerprint(location), *layers[layer or next(iter(layers))], wkt, grids)
    near = np.sort(tree.query(_around(imagery.raster.grid)))
    return features.taken(shapely.transform(features.shapes[near], partial(grid.to_world, inverse=True)), near)


def _around(grid: Grid) -> shapely.Geometry:
    return shapely.transform(shapely.box(*Window(0, 0, *grid.shape).grown(MARGIN).bounds), grid.to_world).convex_hull


def _earthly_wkt(grid: Grid) -> str | None:
    return grid.world_crs.to_wkt() if grid.is_placed and grid.world_crs and is_on_earth(grid.world_crs) else None


@lru_cache(maxsize=4)
def _grids(images: frozenset[str]) -> frozenset[Grid]:
    grids = set()
    for image in images:
        with suppress(PriorsamError):  # reported where that scene is read
            grids.add(Raster(image).grid)
    return frozenset(grids)


@lru_cache(maxsize=16)
def _read(
    location: str, fingerprint: str, path: str, layer: str, wkt: str | None, grids: frozenset[Grid]
) -> tuple[shapely.STRtree, Features]:
    """The features around those `grids` that are in the CRS `wkt`, in that CRS."""
    import pyogrio.errors
    import pyogrio.raw

    def read(**chosen: Any) -> tuple[dict, np.ndarray, np.ndarray, list[np.ndarray]]:
        with warnings.catch_warnings(action="ignore"):  # about open rings and repeated ids, which do no harm
            return pyogrio.raw.read(
                path, layer=layer, force_2d=True, return_fids=True, datetime_as_string=True, **chosen
            )

    meta, _, first, _ = read(max_features=1, columns=[])
    first = shapely.from_wkb(first, on_invalid="fix")
    crs = meta["crs"] if wkt and meta["crs"] and CRS.from_user_input(meta["crs"]) != CRS.from_wkt(wkt) else None
    crs = crs if crs and is_on_earth(CRS.from_user_input(crs)) else None
    wrong_crs = PriorsamError(
        f"{redact(location)} has coordinates that cannot be in its CRS, {str(crs)[:40]}. Assign the right CRS to it."
    )
    try:
        if crs:
            reprojected(first, crs, GEOCENTRIC)
    except CPLE_BaseError as error:
        raise wrong_crs from error

    def read_near(**chosen: Any) -> tuple[dict, np.ndarray, np.ndarray, list[np.ndarray]]:
        around = [_around(grid) for grid in grids if _earthly_wkt(grid) == wkt]
        try:
            return read(mask=_mask(around, wkt, crs), **chosen)
        except (pyogrio.errors.FeatureError, CPLE_BaseError):  # GDAL's filter fails on an open ring
            return read(**chosen)

    try:
        meta, numbers, wkb, columns = read_near()
        fields = dict(zip(meta["fields"], columns, strict=True))
    except (ValueError, pyogrio.errors.FieldError):  # a value that cannot be read costs only its own field
        (_, numbers, wkb, _), fields = read_near(columns=[]), {}
        for name in pyogrio.read_info(path, layer=layer)["fields"]:
            with suppress(ValueError, pyogrio.errors.FieldError):
                [fields[name]] = read_near(columns=[name])[3]
    shapes = shapely.from_wkb(wkb, on_invalid="fix")
    try:
        shapes, rows = single_parts(reprojected(shapes, crs, wkt) if crs else shapes)
    except CPLE_BaseError as error:
        raise wrong_crs from error
    is_empty = not len(shapes) and bool(shapely.is_missing(first).all())
    return shapely.STRtree(shapes), Features(shapes, fields, is_empty, numbers).taken(shapes, rows)


def _mask(outlines: Iterable[shapely.Geometry], source: str | None, target: str | None) -> shapely.Geometry:
    """Boxes in the layer's CRS. One across the antimeridian goes round the world, which only lets more through."""
    boxes = shapely.get_parts(shapely.union_all(list(outlines)))
    if target is not None:
        boxes = reprojected(shapely.segmentize(boxes, shapely.length(boxes) / 64), source, target)
    return shapely.union_all(shapely.envelope(boxes))


def single_parts(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Valid shapes that are not empty, and the row that each came from."""
    shapes, rows = shapely.make_valid(shapes, method="structure", keep_collapsed=False), np.arange(len(shapes))
    while (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any():
        shapes, parents = shapely.get_parts(shapes, return_index=True)
        rows = rows[parents]
    present = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
    return shapes[present], rows[present]
