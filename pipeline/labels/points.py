"""The points among sparse labels. Each counts once, at its own pixel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np
import shapely

from priorsam.pipeline.basics.files import redact
from priorsam.pipeline.errors import raise_all
from priorsam.pipeline.geometry.tiles import Shape, Tiling, Window
from priorsam.pipeline.manifests.manifest import LandClass
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.vectors.features import Features, stored
from priorsam.pipeline.vectors.tables import is_table

NAMED = 10  # points in one note
Name = tuple[str, str | None, int, int]
"""A point's file, layer, feature and part."""


@dataclass(frozen=True)
class Points:
    places: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    """(n, 2) rows and columns on the scene's grid, with their fractions."""
    classes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    names: Sequence[Name] = ()
    layers: Sequence[tuple[str, str | None]] = ()
    """Those that were read, whether or not they have a point here."""

    @property
    def pixels(self) -> np.ndarray:
        return np.floor(self.places).astype(int)

    def taken(self, chosen: np.ndarray) -> "Points":
        return Points(
            self.places[chosen],
            self.classes[chosen],
            [self.names[i] for i in np.flatnonzero(chosen).tolist()],
            self.layers,
        )

    def within(self, window: Window) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """Those in a window: their index into its pixels, and which they are."""
        pixels = self.pixels - (window.top, window.left)
        inside = ((pixels >= 0) & (pixels < window.shape)).all(1)
        return (pixels[inside, 0], pixels[inside, 1]), inside


def names_of(file: str, layer: str | None, features: Features) -> list[Name]:
    return [(file, layer, *pair) for pair in zip(features.numbers.tolist(), features.parts.tolist(), strict=True)]


def spoken(name: Name) -> str:
    """As a GIS or a spreadsheet finds it."""
    file, layer, number, _ = name
    return f"{layer or PurePosixPath(redact(file)).name} {'row' if is_table(file) else 'feature'} {number}"


def on_imagery(
    scenes: Sequence[Scene], points: Sequence[Points], classes: Sequence[LandClass]
) -> tuple[list[Points], list[str]]:
    """Each point in the first scene that has imagery under it, and a note on those that have none."""
    placed, taken = [], set[Name]()
    for scene, own in zip(scenes, points, strict=True):
        tiling, usable = Tiling(scene.imagery.grid.shape, 256), np.zeros(len(own.names), bool)
        for row, column in np.unique(own.pixels // tiling.size, axis=0).tolist():
            index, inside = own.within(window := tiling.window(row, column))
            usable[inside] = scene.valid(window)[index]
        placed.append(own.taken(usable & np.array([name not in taken for name in own.names], bool)))
        taken.update(placed[-1].names)
        raise_all(_clashes(placed[-1], scene.imagery.grid.shape, scene.imagery.raster.grid.shape, classes))
    lost = []
    for file, layer in dict.fromkeys(pair for own in points for pair in own.layers):
        is_point = shapely.get_dimensions((features := stored(file, layer)).shapes) == 0
        lost += [
            name
            for name in names_of(file, layer, features.taken(features.shapes[is_point], is_point))
            if name not in taken
        ]
    listed = ", ".join(map(spoken, lost[:NAMED])) + (f" and {len(lost) - NAMED:,} more" if lost[NAMED:] else "")
    cause = "they lie off the imagery or on nodata, or have no class"
    note = f"{len(lost):,} of {len(lost) + len(taken):,} points are left out, as {cause}: {listed}."
    return placed, [note] if lost else []


def _clashes(points: Points, shape: Shape, native: Shape, classes: Sequence[LandClass]) -> list[str]:
    first, faults = dict[tuple[float, ...], int](), []
    for i, pixel in enumerate(np.floor(points.places * native / shape).tolist()):
        if points.classes[j := first.setdefault(tuple(pixel), i)] != points.classes[i]:
            a, b = (f"{spoken(points.names[k])} ('{classes[points.classes[k]].name}')" for k in (j, i))
            faults.append(f"{a} and {b} put two classes on one pixel. Move or delete one of them.")
    return faults
