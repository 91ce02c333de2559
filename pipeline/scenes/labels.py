"""Labels of any kind, as class numbers on a scene's grid."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from priorsam.pipeline.scenes.manifest import Manifest
from priorsam.pipeline.scenes.raster_labels import RasterLabels
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.tiles import Tiling, Window
from priorsam.pipeline.scenes.vector_labels import VectorLabels
from priorsam.pipeline.scenes.vectors import is_vector

BLOCK = 1024  # pixels a side that are read at once


class Labels(Protocol):
    label: str
    fingerprint: str

    @property
    def misses_image(self) -> bool: ...

    def read(self, window: Window) -> np.ndarray:
        """Each pixel's position in the manifest's classes, or `IGNORE`. Raises on a label that it does not know."""


def open_labels(scene: Scene, manifest: Manifest, location: str | None = None) -> Labels:
    """The scene's `label`, or another file laid on the same scene."""
    location = location or scene.label
    assert location is not None, "callers take scenes from Source.labelled"
    return (VectorLabels if is_vector(location) else RasterLabels)(location, scene, manifest)


def count_classes(scene: Scene, labels: Labels) -> np.ndarray:
    """The scene's valid pixels by class number, with the ignored ones at `IGNORE`."""
    counts = np.zeros(256, np.int64)
    for window in Tiling(scene.imagery.grid.shape, BLOCK).windows(scene.tiles(BLOCK)):
        counts += np.bincount(labels.read(window)[scene.valid(window)], minlength=256)
    return counts


def stray_labels(labels: Iterable[Labels]) -> list[str]:
    """Faults for files that touch none of their images. One file for many images may well miss some."""
    misses: dict[str, bool] = {}
    for each in labels:
        misses[each.label] = misses.get(each.label, True) and each.misses_image
    return [
        f"{label} lies wholly outside its image. Check its CRS, and that the two belong together."
        for label in misses
        if misses[label]
    ]
