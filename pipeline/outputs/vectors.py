"""Writing polygons for a GIS."""

import io
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.outputs.output import Output
from priorsam.pipeline.scenes.grid import Grid, is_on_earth
from priorsam.pipeline.scenes.shapes import reprojected

_LAYER_NAME = re.compile(r"(?i)(?!gpkg|sqlite_)[^\W_]")  # how GeoPackage lets one begin
_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON"}


def check_vector_name(path: Path, grid: Grid) -> None:
    if path.suffix.lower() not in _DRIVERS:
        raise PriorsamError(f"{path} must end in {' or '.join(_DRIVERS)}.")
    if path.suffix.lower() == ".geojson" and grid.is_placed and not is_on_earth(grid.world_crs):
        raise PriorsamError(
            f"{path} would be read as longitude and latitude, and the image has no CRS that gives those. Write a .gpkg."
        )


def write_polygons(output: Output, shapes: np.ndarray, fields: Mapping[str, np.ndarray], grid: Grid) -> None:
    """Write shapes in `grid`'s pixels. GeoJSON is in longitude and latitude, as its standard demands."""
    import pyogrio.raw

    driver = _DRIVERS[output.path.suffix.lower()]
    shapes, crs = shapely.transform(shapes, grid.to_world), grid.world_crs and grid.world_crs.to_wkt()
    if driver == "GeoJSON" and crs and grid.is_placed:
        shapes, crs = reprojected(shapes, crs, "EPSG:4326"), "EPSG:4326"
    name = output.path.stem
    is_multi = (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any()
    with warnings.catch_warnings(action="ignore"):  # about plain images having no CRS
        pyogrio.raw.write(
            contents := io.BytesIO(),  # Python then writes the file, and unlike GDAL reports every failure
            shapely.to_wkb(shapely.orient_polygons(shapes)),
            list(fields.values()),
            list(fields),
            layer=name if _LAYER_NAME.match(name) else f"layer {name}",
            driver=driver,
            geometry_type="MultiPolygon" if is_multi else "Polygon",
            crs=crs or None,
            layer_options={"DESCRIPTION": str(output.stamp)},
        )
    with output.writing() as partial:
        partial.write_bytes(contents.getvalue())
