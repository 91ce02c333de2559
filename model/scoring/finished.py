"""Finished maps, ours or another tool's: which one covers a scene, and what its values mean."""

from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Literal

import numpy as np

from priorsam.pipeline.drafting.names import pair_files
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.labels.codes import TRANSPARENT, LabelRaster
from priorsam.pipeline.labels.legends import legend_of
from priorsam.pipeline.labels.rasters import Laid, RasterLabels
from priorsam.pipeline.manifests.manifest import IGNORE, LandClass, Manifest, name_key, value_key
from priorsam.pipeline.scenes.ground import ground_of_grid, overlaps
from priorsam.pipeline.scenes.scene import Scene

Values = Literal["positions", "labels"]


class FinishedMaps:
    def __init__(
        self, files: Sequence[str], scenes: Sequence[Scene], manifest: Manifest, values: Values | None
    ) -> None:
        maps = [LabelRaster(file) for file in files if not PurePosixPath(file).stem.endswith(".confidence")]
        self.manifest, self.covering = manifest, _covering(maps, scenes)
        used = list(dict.fromkeys(each for own in self.covering for each in own))
        legends = {each: legend_of(each.raster) for each in used if not values and not each.in_colour}
        named = {name_key(entry.name): entry for legend in legends.values() for entry in legend.values()}
        theirs = [LandClass(name=entry.name, color=entry.colour) for entry in named.values()]
        self.classes = [*theirs, *(land for land in manifest.classes if name_key(land.name) not in named)]
        if (
            named
            and (lacking := self.classes[len(theirs) :])
            and named.keys() - {name_key(c.name) for c in manifest.classes}
        ):
            raise PriorsamError(
                f"The labels have the class '{lacking[0].name}', but the maps have only "
                f"{', '.join(land.name for land in theirs)}. Name them alike, or give --values to go by numbers."
            )
        numbers = {name_key(land.name): i for i, land in enumerate(self.classes)}
        self.ours = np.full(256, IGNORE, np.uint8)
        self.ours[: len(manifest.classes)] = [numbers[name_key(land.name)] for land in manifest.classes]
        self.tables = {
            each: {value: numbers[name_key(entry.name)] for value, entry in legend.items()}
            for each, legend in legends.items()
            if legend
        }
        if (plain := [each for each in used if each not in self.tables]) and (
            values or _values(plain, manifest)
        ) == "positions":
            self.tables |= {each: {str(i): int(self.ours[i]) for i in range(len(manifest.classes))} for each in plain}

    def reader(self, number: int, scene: Scene) -> partial[np.ndarray]:
        readers = []
        for each in self.covering[number]:
            if each in self.tables:
                readers.append(partial(Laid(each.raster, scene).read, decode=partial(self._decode, each)))
            else:
                readers.append(partial(self._as_labels, RasterLabels(each.raster.location, scene, self.manifest)))
        return partial(_mosaic, readers)

    def _as_labels(self, labels: RasterLabels, window: Window) -> np.ndarray:
        return self.ours[labels.read(window)]

    def _decode(self, file: LabelRaster, window: Window) -> np.ndarray:
        present, table, classes = np.unique(codes := file.codes(window)), self.tables[file], []
        for code in present.tolist():
            if value_key(code) not in table and code != TRANSPARENT and code != IGNORE and not file.is_empty(code):
                raise PriorsamError(
                    f"{file.raster.label} has the value {code}, which is no class. Tag it as nodata if it is."
                )
            classes.append(table.get(value_key(code), IGNORE))
        return np.array(classes, np.uint8)[np.searchsorted(present, codes)]


def _mosaic(readers: Sequence[partial[np.ndarray]], window: Window) -> np.ndarray:
    classes = readers[0](window)
    for read in readers[1:]:
        if (classes == IGNORE).any():
            classes = np.where(classes == IGNORE, read(window), classes)
    return classes


def _covering(maps: Sequence[LabelRaster], scenes: Sequence[Scene]) -> list[list[LabelRaster]]:
    """For each scene, the maps on its ground, with that of its own name first. With no ground to go by, that one."""
    by_file = {each.raster.location: each for each in maps}
    endings = {
        "/".join(parts[i:]): file
        for file in by_file
        for parts in [file.rpartition(".")[0].split("/")]
        for i in range(len(parts))
    }
    paired = pair_files([scene.image for scene in scenes], list(by_file))
    alone = maps[0].raster.location if len(maps) == len({scene.image for scene in scenes}) == 1 else None
    theirs, ours = (
        [ground_of_grid(raster.grid, "", None, raster.location) for raster in rasters]
        for rasters in ([each.raster for each in maps], [scene.imagery.raster for scene in scenes])
    )
    on_ground: list[list[LabelRaster]] = [[] for _ in scenes]
    for i, j in overlaps(ours, theirs):
        on_ground[i].append(maps[j])
    covering, faults = [], []
    for scene, found in zip(scenes, on_ground, strict=True):
        named = by_file.get(endings.get(scene.name) or paired.get(scene.image) or alone or "")
        is_placed = scene.imagery.grid.is_placed and named and named.raster.grid.is_placed
        covering.append(
            sorted(found, key=lambda each: each is not named) or ([named] if named and not is_placed else [])
        )
        faults += (
            []
            if covering[-1]
            else [f"No map lies on the scene '{scene.name}', or has its name. Map it, or choose another --split."]
        )
    raise_all(faults[:1])
    return covering


def _values(maps: Sequence[LabelRaster], manifest: Manifest) -> Values:
    """Whether plain numbers are the classes' positions, as in our maps, or the values that the labels use."""
    by_value = {value_key(value): i for i, land in enumerate(manifest.classes) for value in land.value}
    colours = {land.color for land in manifest.classes}
    present = set[str]()
    for each in maps:
        codes = {
            code
            for window in Tiling(each.raster.grid.shape, 1024).windows()
            for code in np.unique(each.codes(window)).tolist()
        }
        codes = {code for code in codes if code not in (TRANSPARENT, IGNORE) and not each.is_empty(code)}
        if each.in_colour or (
            each.raster.palette is not None and all(each.mark(code).colour in colours for code in codes)
        ):
            return "labels"
        present |= set(map(value_key, codes))
    if not present <= set(map(str, range(len(manifest.classes)))):
        return "labels"
    if present <= by_value.keys() and any(str(by_value[value]) != value for value in present):
        raise PriorsamError(
            f"The values in {maps[0].raster.label} may be the classes' positions from 0, or the values of the labels. "
            "Say which with --values positions or --values labels."
        )
    return "positions"
