"""Vector files: reading them into an image's pixels, and writing polygons.

pyogrio is imported where it is used: it loads a second GDAL, and pandas if that is installed.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np
import shapely
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import content_hash, digest, exists, redact, replacing
from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.imagery import Imagery
from priorsam.pipeline.scenes.shapes import reprojected, transformed
from priorsam.pipeline.scenes.tiles import Window

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".fgb")
_COMPANIONS = {".shp": (".dbf", ".prj", ".DBF", ".PRJ"), ".gpkg": (".gpkg-wal",)}
_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON"}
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


def features_on(location: str, layer: str | None, imagery: Imagery) -> Features:
    """The features of a layer on and near an image."""
    grid, layers = imagery.grid, layer_names(location)
    if grid.gcps:
        raise PriorsamError(
            f"{imagery.raster.label} has only control points, so vectors cannot be laid on it. Use gdalwarp."
        )
    if layer not in layers if layer else len(layers) != 1:
        remedy = f"and no layer '{layer}'" if layer else "so say which to use: give each class a `layer`"
        raise PriorsamError(f"{redact(location)} has the layers {', '.join(layers)}, {remedy}.")
    tree, fields = _read(
        location, vector_fingerprint(location), layer or layers[0], grid.wkt if grid.is_georeferenced else None
    )
    around = transformed(np.array(shapely.box(*Window(0, 0, *grid.shape).grown(MARGIN).bounds)), grid.transform)
    near = np.sort(tree.query(around))
    shapes = transformed(tree.geometries[near], ~grid.transform)
    return Features(shapes, {name: values[near] for name, values in fields.items()}, not len(tree))


def polygons_on(location: str, imagery: Imagery) -> np.ndarray:
    features = features_on(location, None, imagery)
    if features.layer_is_empty or (shapely.get_dimensions(features.shapes) < 2).any():
        raise PriorsamError(f"{redact(location)} is an area of interest, so it must hold polygons and nothing else.")
    return features.shapes


@lru_cache(maxsize=64)
def _layer_names(location: str, fingerprint: str) -> tuple[str, ...]:
    from pyogrio import errors, list_layers

    try:
        return tuple(name for name, geometry_type in list_layers(location) if geometry_type)
    except (errors.DataSourceError, errors.DataLayerError) as error:
        raise PriorsamError(f"{redact(location)} is damaged or is not a vector file: {redact(error)}") from error


@lru_cache(maxsize=16)
def _read(
    location: str, fingerprint: str, layer: str, wkt: str | None
) -> tuple[shapely.STRtree, dict[str, np.ndarray]]:
    """Read once for all the scenes that share a file and a CRS."""
    import pyogrio.raw

    with warnings.catch_warnings(action="ignore"):  # about open rings and repeated ids, which do no harm
        meta, _, wkb, columns = pyogrio.raw.read(location, layer=layer, force_2d=True)
    shapes = shapely.from_wkb(wkb, on_invalid="fix")
    if wkt and meta["crs"] and CRS.from_user_input(meta["crs"]) != CRS.from_wkt(wkt):
        try:
            shapes = reprojected(shapes, meta["crs"], wkt)
        except CPLE_BaseError as error:
            raise PriorsamError(
                f"{redact(location)} has coordinates that cannot be in its CRS, {meta['crs'][:40]}. "
                "Assign the right CRS to it."
            ) from error
    shapes, rows = shapely.make_valid(shapes, method="structure", keep_collapsed=False), np.arange(len(shapes))
    while (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any():
        shapes, parents = shapely.get_parts(shapes, return_index=True)
        rows = rows[parents]
    present = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
    return shapely.STRtree(shapes[present]), {
        name: values[rows[present]] for name, values in zip(meta["fields"], columns, strict=True)
    }


def check_vector_name(path: Path) -> None:
    if path.suffix.lower() not in _DRIVERS:
        raise PriorsamError(f"{path} must end in {' or '.join(_DRIVERS)}.")


def write_polygons(path: Path, shapes: np.ndarray, fields: Mapping[str, np.ndarray], grid: Grid, stamp: str) -> None:
    """Write shapes in `grid`'s pixels. GeoJSON is in longitude and latitude, as its standard demands."""
    import pyogrio.raw

    driver = _DRIVERS[path.suffix.lower()]
    shapes, crs = transformed(shapes, grid.affine), grid.wkt
    if driver == "GeoJSON" and crs:
        shapes, crs = reprojected(shapes, crs, "EPSG:4326"), "EPSG:4326"
    with replacing(path) as partial, warnings.catch_warnings(action="ignore"):  # about plain images having no CRS
        pyogrio.raw.write(
            str(partial),
            shapely.to_wkb(shapely.orient_polygons(shapes)),
            list(fields.values()),
            list(fields),
            layer=path.stem,
            driver=driver,
            geometry_type="MultiPolygon"
            if (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any()
            else "Polygon",
            crs=crs,
            layer_options={"DESCRIPTION": stamp},
        )
