"""Writing one scene's map, its confidence and its polygons."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from priorsam.model.inference.windows import Strip
from priorsam.pipeline.outputs import create_draft, publish, scratch_folder
from priorsam.pipeline.pictures import class_palette
from priorsam.pipeline.polygons import area_field, simplified, trace
from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.manifest import IGNORE, LandClass
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.shapes import burn
from priorsam.pipeline.scenes.tiles import Tiling
from priorsam.pipeline.scenes.vectors import write_polygons


@dataclass(frozen=True)
class MapFiles:
    map: Path
    confidence: Path | None = None
    vector: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.map, self.confidence, self.vector) if path]


def write_drafts(strips: Iterable[Strip], grid: Grid, classes: Sequence[LandClass], folder: Path) -> tuple[Path, Path]:
    """Plain GeoTIFFs of the classes and their confidence."""
    paths = folder / "map.tif", folder / "confidence.tif"
    with (
        create_draft(paths[0], grid, "uint8", IGNORE) as map_file,
        create_draft(paths[1], grid, "uint8", IGNORE) as confidence,
    ):
        map_file.write_colormap(1, dict(enumerate(map(tuple, class_palette(classes).tolist()))))
        map_file.set_band_description(1, "class")
        confidence.set_band_description(1, "confidence, per cent")
        for strip in strips:
            map_file.write(strip.classes, 1, window=strip.window.ranges)
            confidence.write(strip.confidence, 1, window=strip.window.ranges)
    return paths


def write_map(
    strips: Iterable[Strip], grid: Grid, classes: Sequence[LandClass], files: MapFiles, stamp: str, simplify: float
) -> None:
    with scratch_folder(files.map.parent) as scratch:
        map_draft, confidence_draft = write_drafts(strips, grid, classes, scratch)
        if files.vector:
            shapes, numbers = trace(map_draft)
            confidence = _mean_confidence(shapes, Raster(confidence_draft.as_posix()))
            shapes = simplified(shapes, simplify) if simplify else shapes
            names = np.array([land.name for land in classes], object)[numbers]
            fields = {"class": names, "value": numbers, **area_field(shapes, grid), "confidence": confidence}
            write_polygons(files.vector, shapes, fields, grid, stamp)
        if files.confidence:
            publish(confidence_draft, files.confidence, stamp, overviews="average")
        publish(map_draft, files.map, stamp, tags={f"CLASS_{i}": land.name for i, land in enumerate(classes)})


def _mean_confidence(shapes: np.ndarray, confidence: Raster) -> np.ndarray:
    tree, sums = shapely.STRtree(shapes), np.zeros(len(shapes) + 1)
    numbers = np.arange(1, len(shapes) + 1, dtype=np.int32)
    for window in Tiling(confidence.grid.shape, 2048).windows():
        if (owners := burn(tree, window, numbers)).any():
            sums += np.bincount(owners.ravel(), confidence.read(window).ravel(), len(sums))
    return (sums[1:] / shapely.area(shapes) / 100).round(3)
