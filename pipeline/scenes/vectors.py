"""Reading vector files into an image's pixels.

pyogrio is imported where it is used: it loads a second GDAL, and pandas if that is installed.
"""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath

import numpy as np
import shapely
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import content_hash, digest, exists, redact
from priorsam.pipeline.scenes.grid import GEOCENTRIC, Grid
from priorsam.pipeline.scenes.imagery import Imagery
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.shapes import reprojected, transformed
from priorsam.pipeline.scenes.tiles import Window

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".fgb")
_COMPANIONS = {".shp": (".dbf", ".prj", ".DBF", ".PRJ"), ".gpkg": (".gpkg-wal",)}
MARGIN = 1024  # pixels. A line outside the image may be wide enough to reach into it


@dataclass(frozen=True)
class Features:
    """Valid single-part shapes in pixel coordinates, with their features' fields."""

    shapes: np.ndarray
    fields: dict[str, np.ndarray]
    layer_is_empty: bool


def is_vector(location: str) -> bool:
    return location.lower().endswith(VECTOR_SUFFIXES)


def vector_fingerprint(location: str) -> str:
    if not exists(location):
        raise PriorsamError(f"{redact(location)} does not exist.")
    suffix = PurePosixPath(location).suffix
    companions = (location.removesuffix(suffix) + other for other in _COMPANIONS.get(suffix.lower(), ()))
    return digest(content_hash(file) for file in (location, *filter(exists, companions)))


def layer_names(location: str) -> list[str]:
    return list(_layer_names(location, vector_fingerprint(location)))


def features_on(location: str, layer: str | None, imagery: Imagery, sharing: frozenset[str] | None = None) -> Features:
    """The features of a layer on an image, cut to it, and lines and points near it. `sharing` is as in `Scene`."""
    features = _near(location, layer, imagery, sharing)
    shapes, grid = features.shapes, imagery.grid
    is_thin, whole = shapely.get_dimensions(shapes) < 2, Window(0, 0, *grid.shape)
    for chosen, margin in ((is_thin, MARGIN), (~is_thin, 2)):
        bounds = whole.grown(margin).bounds
        overhangs = chosen & ~shapely.covers(shapely.box(*bounds), shapes)
        shapes[overhangs] = shapely.clip_by_rect(shapes[overhangs], *bounds)
    shapes, rows = _single_parts(shapes)
    return Features(shapes, {name: values[rows] for name, values in features.fields.items()}, features.layer_is_empty)


def polygons_on(location: str, imagery: Imagery, sharing: frozenset[str] | None = None) -> np.ndarray:
    features = _near(location, None, imagery, sharing)
    if features.layer_is_empty or (shapely.get_dimensions(features.shapes) < 2).any():
        raise PriorsamError(f"{redact(location)} is an area of interest, so it must hold polygons and nothing else.")
    return features.shapes


def _near(location: str, layer: str | None, imagery: Imagery, sharing: frozenset[str] | None) -> Features:
    grid, layers = imagery.grid, layer_names(location)
    if grid.gcps:
        raise PriorsamError(
            f"{imagery.raster.label} has only control points, so vectors cannot be laid on it. Use gdalwarp."
        )
    if layer not in layers if layer else len(layers) != 1:
        remedy = f"and no layer '{layer}'" if layer else "so say which to use: give each class a `layer`"
        raise PriorsamError(f"{redact(location)} has the layers {', '.join(layers)}, {remedy}.")
    grids = _grids(sharing) if sharing else frozenset([imagery.raster.grid])
    wkt = grid.wkt if grid.is_georeferenced else None
    tree, fields, is_empty = _read(location, vector_fingerprint(location), layer or layers[0], wkt, grids)
    near = np.sort(tree.query(_around(imagery.raster.grid)))
    shapes = transformed(tree.geometries[near], ~grid.transform)
    return Features(shapes, {name: values[near] for name, values in fields.items()}, is_empty)


def _around(grid: Grid) -> shapely.Geometry:
    return transformed(shapely.box(*Window(0, 0, *grid.shape).grown(MARGIN).bounds), grid.transform)


@lru_cache(maxsize=4)
def _grids(images: frozenset[str]) -> frozenset[Grid]:
    grids = set()
    for image in images:
        with suppress(PriorsamError):  # reported where that scene is read
            grids.add(Raster(image).grid)
    return frozenset(grids)


@lru_cache(maxsize=64)
def _layer_names(location: str, fingerprint: str) -> tuple[str, ...]:
    from pyogrio import errors, list_layers

    try:
        return tuple(name for name, geometry_type in list_layers(location) if geometry_type)
    except (errors.DataSourceError, errors.DataLayerError) as error:
        raise PriorsamError(f"{redact(location)} is damaged or is not a vector file: {redact(error)}") from error


@lru_cache(maxsize=16)
def _read(
    location: str, fingerprint: str, layer: str, wkt: str | None, grids: frozenset[Grid]
) -> tuple[shapely.STRtree, dict[str, np.ndarray], bool]:
    """The features around those `grids` that are in the CRS `wkt`, and whether the whole layer is empty."""
    import pyogrio.errors
    import pyogrio.raw

    def read(**chosen: object) -> tuple[dict, np.ndarray, list[np.ndarray]]:
        with warnings.catch_warnings(action="ignore"):  # about open rings and repeated ids, which do no harm
            meta, _, wkb, columns = pyogrio.raw.read(location, layer=layer, force_2d=True, **chosen)
        return meta, shapely.from_wkb(wkb, on_invalid="fix"), columns

    meta, first, _ = read(max_features=1)
    crs = meta["crs"] if wkt and meta["crs"] and CRS.from_user_input(meta["crs"]) != CRS.from_wkt(wkt) else None
    around = [_around(grid) for grid in grids if (grid.wkt if grid.is_georeferenced else None) == wkt]
    try:
        if crs:
            reprojected(first, crs, GEOCENTRIC)
        meta, shapes, columns = read(mask=_mask(around, wkt, crs))
    except (pyogrio.errors.FeatureError, CPLE_BaseError):  # GDAL's filter fails on an open ring
        meta, shapes, columns = read()
    try:
        shapes, rows = _single_parts(reprojected(shapes, crs, wkt) if crs else shapes)
    except CPLE_BaseError as error:
        raise PriorsamError(
            f"{redact(location)} has coordinates that cannot be in its CRS, {meta['crs'][:40]}. "
            "Assign the right CRS to it."
        ) from error
    fields = {name: values[rows] for name, values in zip(meta["fields"], columns, strict=True)}
    return shapely.STRtree(shapes), fields, not len(shapes) and bool(shapely.is_missing(first).all())


def _mask(outlines: Iterable[shapely.Geometry], source: str | None, target: str | None) -> shapely.Geometry:
    """Boxes in the layer's CRS. One across the antimeridian goes round the world, which only lets more through."""
    boxes = shapely.get_parts(shapely.union_all(list(outlines)))
    if target is not None:
        boxes = reprojected(shapely.segmentize(boxes, shapely.length(boxes) / 64), source, target)
    return shapely.union_all(shapely.envelope(boxes))


def _single_parts(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Valid shapes that are not empty, and the row that each came from."""
    shapes, rows = shapely.make_valid(shapes, method="structure", keep_collapsed=False), np.arange(len(shapes))
    while (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any():
        shapes, parents = shapely.get_parts(shapes, return_index=True)
        rows = rows[parents]
    present = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
    return shapes[present], rows[present]
