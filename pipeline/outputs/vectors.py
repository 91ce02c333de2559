"""Writing features for a GIS, a batch at a time."""

import errno
import json
import re
import shutil
import sqlite3
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import shapely

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.grid import Grid, is_on_earth
from priorsam.pipeline.geometry.shapes import reprojected
from priorsam.pipeline.outputs.output import Output

Batch = tuple[np.ndarray, Mapping[str, np.ndarray]]
"""Shapes and their fields."""
VERTICES, _OVERHEAD = 2**18, 32  # written at a time, and what any feature costs in vertices
_LAYER_NAME = re.compile(r"(?i)(?!gpkg|sqlite_|layer_styles$)[^\W_]")  # how GeoPackage lets one begin
_SUFFIXES = (".gpkg", ".geojson")
_STYLES = """
CREATE TABLE layer_styles (
    id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, f_table_catalog TEXT DEFAULT '', f_table_schema TEXT DEFAULT '',
    f_table_name TEXT, f_geometry_column TEXT DEFAULT 'geom', styleName TEXT DEFAULT 'priorsam', styleQML TEXT,
    styleSLD TEXT, useAsDefault BOOLEAN DEFAULT 1, description TEXT, owner TEXT, ui TEXT,
    update_time DATETIME DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now'))
);
INSERT INTO gpkg_contents (table_name, data_type, identifier) VALUES ('layer_styles', 'attributes', 'layer_styles');
"""


def check_vector_name(path: Path, grid: Grid) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise PriorsamError(f"{path} must end in {' or '.join(_SUFFIXES)}.")
    if path.suffix.lower() == ".geojson" and grid.is_placed and not is_on_earth(grid.world_crs):
        raise PriorsamError(
            f"{path} would be read as longitude and latitude, and the image has no CRS that gives those. Write a .gpkg."
        )


def in_batches[Facts](features: Iterable[tuple[shapely.Geometry, Facts]]) -> Iterator[tuple[np.ndarray, list[Facts]]]:
    """Shapes and their facts, in batches of about equal memory. An empty layer has one too, which gives its fields."""
    shapes, facts, vertices = list[shapely.Geometry](), list[Facts](), 0
    for shape, own in features:
        if vertices >= VERTICES:
            yield np.array(shapes, object), facts
            shapes, facts, vertices = [], [], 0
        shapes.append(shape)
        facts.append(own)
        vertices += shapely.get_num_coordinates(shape) + _OVERHEAD
    yield np.array(shapes, object), facts


def write_features(
    output: Output, batches: Iterable[Batch], grid: Grid, kind: str = "Polygon", style: str = ""
) -> None:
    """Write one or more batches of shapes in `grid`'s pixels. A GeoPackage carries `style`, which is QGIS's QML."""
    placed = ((shapely.transform(shapes, grid.to_world), fields) for shapes, fields in batches)
    with output.writing() as partial:
        if output.path.suffix.lower() == ".geojson":
            _write_geojson(partial, placed, grid, str(output.stamp))
        else:
            name = output.path.stem if _LAYER_NAME.match(output.path.stem) else f"layer {output.path.stem}"
            _write_geopackage(partial, placed, grid, str(output.stamp), name, kind, style)


def _write_geojson(path: Path, batches: Iterator[Batch], grid: Grid, stamp: str) -> None:
    """In longitude and latitude, as its standard demands. GDAL would read the file again for each batch."""
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type": "FeatureCollection", "description": "{stamp}", "features": [')
        comma = ""
        for shapes, fields in batches:
            shapes = reprojected(shapes, grid.world_crs, "EPSG:4326") if grid.world_crs and grid.is_placed else shapes
            columns = [column.tolist() for column in fields.values()]
            for outline, *values in zip(shapely.to_geojson(shapely.orient_polygons(shapes)), *columns, strict=True):
                properties = json.dumps(dict(zip(fields, values, strict=True)), ensure_ascii=False)
                file.write(f'{comma}\n{{"type": "Feature", "properties": {properties}, "geometry": {outline}}}')
                comma = ","
        file.write("\n]}\n")


def _write_geopackage(
    partial: Path, batches: Iterator[Batch], grid: Grid, stamp: str, layer: str, kind: str, style: str
) -> None:
    """GDAL does not report every failed write, so SQLite checks the result."""
    from pyogrio import errors, raw, util

    # pyogrio cuts a path at "!" or ";". GDAL's journals stay in this folder, whatever happens.
    near = partial.parent if util.vsi_path(str(partial)) == str(partial) else None
    with tempfile.TemporaryDirectory(prefix=".priorsam-", dir=near, ignore_cleanup_errors=True) as folder:
        path, count = Path(folder, "layer.gpkg"), 0
        try:
            for shapes, fields in batches:
                with warnings.catch_warnings(action="ignore"):  # about plain images having no CRS
                    raw.write(
                        str(path),
                        shapely.to_wkb(shapely.orient_polygons(shapes)),
                        list(fields.values()),
                        list(fields),
                        layer=layer,
                        geometry_type=kind,
                        crs=grid.world_crs.to_wkt() if grid.world_crs else None,
                        layer_options={"DESCRIPTION": stamp},
                        append=path.exists(),
                    )
                count += len(shapes)
            with closing(sqlite3.connect(path)) as database, database:
                for table in (layer, f"rtree_{layer}_geom"):
                    quoted = table.replace('"', '""')
                    if database.execute(f'SELECT count(*) FROM "{quoted}"').fetchone() != (count,):
                        raise sqlite3.DatabaseError
                if style:
                    database.executescript(_STYLES)
                    database.execute("INSERT INTO layer_styles (f_table_name, styleQML) VALUES (?, ?)", (layer, style))
        except (errors.DataSourceError, errors.DataLayerError, sqlite3.Error) as error:
            raise OSError(errno.ENOSPC, "it did not reach the disk whole") from error
        partial.touch()
        shutil.copymode(partial, path)  # SQLite makes its files 644, whatever the umask allows
        shutil.move(path, partial)
