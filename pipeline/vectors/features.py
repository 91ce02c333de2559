"""Reading vector files into an image's pixels."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import shapely
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

from priorsam.pipeline.basics.files import exists, redact
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.grid import GEOCENTRIC, Grid, is_on_earth
from priorsam.pipeline.geometry.shapes import reprojected
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.manifests.manifest import value_key
from priorsam.pipeline.rasters.imagery import Imagery
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.vectors.layers import layers_of, vector_fingerprint
from priorsam.pipeline.vectors.tables import read_table

MARGIN = 1024  # pixels. A line outside the image may be wide enough to reach into it


@dataclass(frozen=True)
class Features:
    """Valid single-part shapes in pixel coordinates, with their features' fields."""

    shapes: np.ndarray
    fields: dict[str, np.ndarray]
    layer_is_empty: bool
    numbers: np.ndarray
    """Each shape's feature. Its parts share the number, also on other images."""
    parts: np.ndarray
    """Which of its feature's parts each shape is, from 0."""
    crs: str | None = None
    """The file's own, while the shapes are in it."""

    def taken(self, shapes: np.ndarray, rows: np.ndarray) -> "Features":
        return Features(
            shapes,
            {name: values[rows] for name, values in self.fields.items()},
            self.layer_is_empty,
            self.numbers[rows],
            self.parts[rows],
            self.crs,
        )


def class_keys(values: np.ndarray) -> list[str]:
    """A field's values as a manifest matches them. Empty where a feature has none."""
    return ["" if value is None or value != value else value_key(value) for value in values.tolist()]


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


def looks_swapped(location: str, grid: Grid) -> bool:
    """Whether the first features would lie on this grid with x and y the other way round."""
    for layer in layers_of(location) if exists(location) else ():
        features, wkt = stored(location, layer, max_features=200), _earthly_wkt(grid)
        shapes = shapely.transform(features.shapes, np.fliplr)
        with suppress(CPLE_BaseError):
            shapes = reprojected(shapes, crs, wkt) if (crs := _foreign(features.crs, wkt)) else shapes
            if shapely.intersects(shapes, _around(grid, 0)).any():
                return True
    return False


def swapped(location: str) -> str:
    return (
        f"{redact(location)} has its coordinates swapped. Longitude or easting must be x, and latitude or northing y."
    )


def stored(location: str, layer: str | None, **chosen: Any) -> Features:
    """A layer's features in its own coordinates. `chosen` are pyogrio's ways to read fewer of them."""
    import pyogrio.errors
    import pyogrio.raw

    if not (layers := layers_of(location)):
        return Features(np.empty(0, object), {}, True, np.empty(0, int), np.empty(0, int))
    if layer not in layers if layer else len(layers) != 1:
        remedy = f"and no layer '{layer}'" if layer else "so say which to use: give each class a `layer`"
        raise PriorsamError(f"{redact(location)} has the layers {', '.join(layers)}, {remedy}.")
    path, name = layers[layer or next(iter(layers))]

    def read(**more: Any) -> tuple[dict, np.ndarray, np.ndarray, list[np.ndarray]]:
        with warnings.catch_warnings(action="ignore"):  # about open rings and repeated ids, which do no harm
            return pyogrio.raw.read(
                path, layer=name, force_2d=True, return_fids=True, datetime_as_string=True, **chosen | more
            )

    if not name:
        numbers, coordinates, fields = read_table(path)
        shapes, crs = shapely.points(coordinates), "EPSG:4326" if (np.abs(coordinates) <= 360).all() else None
    else:
        try:
            meta, numbers, wkb, columns = read()
            fields = dict(zip(meta["fields"], columns, strict=True))
        except (ValueError, pyogrio.errors.FieldError):  # a value that cannot be read costs only its own field
            (meta, numbers, wkb, _), fields = read(columns=[]), {}
            for field in pyogrio.read_info(path, layer=name)["fields"]:
                with suppress(ValueError, pyogrio.errors.FieldError):
                    [fields[field]] = read(columns=[field])[3]
        shapes, crs = shapely.from_wkb(wkb, on_invalid="fix"), meta["crs"]
    single, rows = single_parts(shapes)
    features = Features(shapes, fields, bool(shapely.is_missing(shapes).all()), numbers, numbers, crs)
    return replace(features.taken(single, rows), parts=np.arange(len(rows)) - np.searchsorted(rows, rows))


def _near(location: str, layer: str | None, imagery: Imagery, sharing: frozenset[str] | None) -> Features:
    grid, grids = imagery.grid, _grids(sharing) if sharing else frozenset([imagery.raster.grid])
    tree, features = _read(location, vector_fingerprint(location), layer, _earthly_wkt(grid), grids)
    near = np.sort(tree.query(_around(imagery.raster.grid)))
    return features.taken(shapely.transform(features.shapes[near], partial(grid.to_world, inverse=True)), near)


def _around(grid: Grid, margin: int = MARGIN) -> shapely.Geometry:
    return shapely.transform(shapely.box(*Window(0, 0, *grid.shape).grown(margin).bounds), grid.to_world).convex_hull


def _earthly_wkt(grid: Grid) -> str | None:
    return grid.world_crs.to_wkt() if grid.is_placed and grid.world_crs and is_on_earth(grid.world_crs) else None


@lru_cache(maxsize=4)
def _grids(images: frozenset[str]) -> frozenset[Grid]:
    grids = set()
    for image in images:
        with suppress(PriorsamError):  # reported where that scene is read
            grids.add(Raster(image).grid)
    return frozenset(grids)


def _foreign(crs: str | None, wkt: str | None) -> str | None:
    """A layer's CRS, if its shapes have to be reprojected to lie in `wkt`."""
    differs = wkt and crs and CRS.from_user_input(crs) != CRS.from_wkt(wkt)
    return crs if differs and is_on_earth(CRS.from_user_input(crs)) else None


@lru_cache(maxsize=16)
def _read(
    location: str, fingerprint: str, layer: str | None, wkt: str | None, grids: frozenset[Grid]
) -> tuple[shapely.STRtree, Features]:
    """The features around those `grids` that are in the CRS `wkt`, in that CRS."""
    import pyogrio.errors

    first = stored(location, layer, max_features=1)
    crs, around = _foreign(first.crs, wkt), [_around(grid) for grid in grids if _earthly_wkt(grid) == wkt]
    try:
        if crs:
            reprojected(first.shapes, crs, GEOCENTRIC)
        try:
            features = stored(location, layer, mask=_mask(around, wkt, crs))
        except (pyogrio.errors.FeatureError, CPLE_BaseError):  # GDAL's filter fails on an open ring
            features = stored(location, layer)
        if crs:
            features = features.taken(*single_parts(reprojected(features.shapes, crs, wkt)))
    except CPLE_BaseError as error:
        if any(looks_swapped(location, grid) for grid in grids):
            raise PriorsamError(swapped(location)) from error
        raise PriorsamError(
            f"{redact(location)} has coordinates that cannot be in its CRS, {str(crs)[:40]}. "
            "Assign the right CRS to it."
        ) from error
    is_empty = first.layer_is_empty and not len(features.shapes)
    return shapely.STRtree(features.shapes), replace(features, layer_is_empty=is_empty, crs=None)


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
