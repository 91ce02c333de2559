"""Writing one scene's map, its confidence and its polygons."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from priorsam.model.inference.windows import Strip
from priorsam.pipeline.outputs.output import Output
from priorsam.pipeline.outputs.pictures import class_palette
from priorsam.pipeline.outputs.polygons import area_field, trace
from priorsam.pipeline.outputs.rasters import Draft, scratch_folder
from priorsam.pipeline.outputs.vectors import write_polygons
from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.manifest import IGNORE, LandClass
from priorsam.pipeline.scenes.raster import Raster


def write_drafts(
    strips: Iterable[Strip], grid: Grid, classes: Sequence[LandClass], folder: Path, outputs: Mapping[str, Output] = {}
) -> tuple[Draft, Draft]:
    """Plain GeoTIFFs of the classes and their confidence."""
    names = {f"CLASS_{i}": land.name for i, land in enumerate(classes)}
    with (
        Draft(folder / "map.tif", grid, "uint8", IGNORE, outputs.get("map"), names) as map_file,
        Draft(folder / "confidence.tif", grid, "uint8", IGNORE, outputs.get("confidence")) as confidence,
    ):
        map_file.dataset.write_colormap(1, dict(enumerate(map(tuple, class_palette(classes).tolist()))))
        map_file.dataset.set_band_description(1, "class")
        confidence.dataset.set_band_description(1, "confidence, per cent")
        for strip in strips:
            map_file.write(strip.window, strip.classes)
            confidence.write(strip.window, strip.confidence)
    return map_file, confidence


def write_map(
    strips: Iterable[Strip], grid: Grid, classes: Sequence[LandClass], outputs: Mapping[str, Output], simplify: float
) -> None:
    """`outputs` holds the `map`, and may hold its `confidence` and `vector`."""
    with scratch_folder(outputs["map"].path.parent) as scratch:
        map_file, confidence = write_drafts(strips, grid, classes, scratch, outputs)
        if (vector := outputs.get("vector")) and not vector.done:
            regions = trace(Raster(map_file.path.as_posix()), simplify, Raster(confidence.path.as_posix()))
            fields = {
                "class": np.array([land.name for land in classes], object)[regions.values],
                "value": regions.values,
                **area_field(regions.shapes, grid),
                "confidence": (regions.means / 100).round(3),
            }
            write_polygons(vector, regions.shapes, fields, grid)
        confidence.publish(overviews="average")
        map_file.publish()
