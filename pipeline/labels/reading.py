"""Opening a scene's labels, whatever their kind."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from priorsam.pipeline.annotations.exports import read_export
from priorsam.pipeline.basics.files import exists
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.labels.points import Points
from priorsam.pipeline.labels.rasters import ClassMasks, RasterLabels
from priorsam.pipeline.labels.shapes import ShapeLabels, annotation_labels, vector_labels
from priorsam.pipeline.manifests.manifest import LAYER, Manifest
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.vectors.features import swapped
from priorsam.pipeline.vectors.layers import is_vector

BLOCK = 1024  # pixels a side that are read at once


class Labels(Protocol):
    label: str
    fingerprint: str
    left_out: Mapping[str, set[object]]
    """Features that count for nothing, by the reason."""
    points: Points
    """Those of a sparse manifest. `read` has them too."""

    @property
    def misses_image(self) -> bool: ...

    def read(self, window: Window) -> np.ndarray:
        """Each pixel's position in the manifest's classes, or `IGNORE`. Raises on a label that it does not know."""


def open_labels(scene: Scene, manifest: Manifest, location: str | None = None) -> Labels:
    """The scene's `label`, or another file laid on the same scene."""
    location = location or scene.label
    assert location is not None, "callers take scenes from Source.labelled"
    if LAYER in location and not exists(location):
        named = {land.layer: location.replace(LAYER, land.layer) for land in manifest.classes if land.layer}
        files = {layer: file for layer, file in named.items() if exists(file)}
        if any(map(is_vector, files.values())):
            return vector_labels(location, scene, manifest, files)
        return ClassMasks(location, scene, manifest, files)
    if read_export(location):
        return annotation_labels(location, scene, manifest)
    return vector_labels(location, scene, manifest) if is_vector(location) else RasterLabels(location, scene, manifest)


def count_classes(scene: Scene, labels: Labels) -> np.ndarray:
    """The scene's valid pixels by class number, with the ignored ones at `IGNORE`."""
    counts = np.zeros(256, np.int64)
    for window in Tiling(scene.imagery.grid.shape, BLOCK).windows(scene.tiles(BLOCK)):
        counts += np.bincount(labels.read(window)[scene.valid(window)], minlength=256)
    return counts


def stray_labels(labels: Iterable[Labels]) -> list[str]:
    """Faults for files that touch none of their images. One file for many images may well miss some."""
    by_file = defaultdict(list)
    for each in labels:
        by_file[each.label].append(each)
    return [
        swapped(label)
        if any(isinstance(each, ShapeLabels) and each.looks_swapped() for each in same)
        else f"{label} lies wholly outside its image. Check its CRS, and that the two belong together."
        for label, same in by_file.items()
        if all(each.misses_image for each in same)
    ]
