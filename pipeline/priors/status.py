"""What a store holds, and which of its chunks are damaged."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from priorsam.flags import Location
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.progress import Progress, as_callback, silent
from priorsam.pipeline.basics.tables import Part, Shown, Table, percent
from priorsam.pipeline.errors import PriorsamError, Stopped
from priorsam.pipeline.store.arrays import ScenePriors
from priorsam.pipeline.store.store import PriorStore, SceneRecord

SAMPLE_TILES = 128  # read for the figures, so that status stays quick on any store


@dataclass(frozen=True)
class SceneStatus:
    tiles_done: int
    tiles_total: int
    tiles_damaged: int
    objects: int | None
    coverage: float | None
    """The share of the finished tiles' pixels that lie in an object."""
    estimated: bool
    """True if objects and coverage come from a sample of the tiles."""


@dataclass(frozen=True)
class StoreStatus(Shown):
    tiles_done: int
    tiles_total: int
    tiles_damaged: int
    settings: dict[str, Any]
    scenes: dict[str, SceneStatus]

    def parts(self) -> list[Part]:
        rows = []
        for name, scene in self.scenes.items():
            about = "~" if scene.estimated else ""
            figures = (
                ("-", "-") if scene.objects is None else (f"{about}{scene.objects:,}", about + percent(scene.coverage))
            )
            rows.append((name, scene.tiles_done, scene.tiles_total - scene.tiles_done, *figures))
        made = "{model}, {tile} px".format(**self.settings)
        title = f"{self.tiles_done:,} of {self.tiles_total:,} tiles done ({made})"
        return [Table(title, ("scene", "done", "missing", "objects", "coverage"), rows)]


@command
def store_status(store: Location, *, verify: bool = False, progress: Progress | bool = silent) -> StoreStatus:
    """With `verify`, read every chunk and delete the tiles that fail, so that the next build makes them again."""
    opened, progress = PriorStore.open(store), as_callback(progress)
    total = sum(int(opened.done(record).sum()) for record in opened.scenes.values())
    stride = 1 if verify else max(1, -(-total // SAMPLE_TILES))
    scenes, passed = {}, 0
    for name, record in opened.scenes.items():
        done = np.flatnonzero(opened.done(record))
        # A small scene between two samples gets one of its own, unless there are too many scenes for that.
        sample = done[::stride] if len(opened.scenes) <= SAMPLE_TILES else done[-passed % stride :: stride]
        figures = []
        for i, tile in enumerate(sample.tolist()):
            progress("Reading chunks", passed + i * stride, total)
            row, column = divmod(tile, record.tiling.shape[1])
            figures.append(_read_tile(opened, record, row, column, verify))
        scenes[name] = _summarise(figures, len(done), int(record.needed.sum()))
        passed += len(done)
    progress("Reading chunks", total, total)
    sums = (
        sum(getattr(scene, key) for scene in scenes.values()) for key in ("tiles_done", "tiles_total", "tiles_damaged")
    )
    return StoreStatus(next(sums), next(sums), next(sums), opened.settings.model_dump(), scenes)


def _read_tile(
    store: PriorStore, record: SceneRecord, row: int, column: int, verify: bool
) -> tuple[int, int, int] | None:
    """Objects, covered pixels and pixels. None for a damaged tile."""
    priors, window = ScenePriors(store.location, record), record.tiling.window(row, column)
    try:
        areas = np.bincount(priors.read_layer("sgo", window).ravel())
        if verify:
            priors.read_layer("sgb", window)
    except Stopped:
        raise
    except PriorsamError:
        if verify:
            priors.discard(row, column)
        return None
    return int(np.count_nonzero(areas[1:])), int(areas[1:].sum()), int(areas.sum())


def _summarise(figures: list[tuple[int, int, int] | None], done: int, total: int) -> SceneStatus:
    sound = [tile for tile in figures if tile]
    damaged = len(figures) - len(sound)
    done -= damaged
    if not sound:
        return SceneStatus(done, total, damaged, None, None, False)
    objects, covered, pixels = map(sum, zip(*sound, strict=True))
    return SceneStatus(done, total, damaged, round(objects * done / len(sound)), covered / pixels, len(sound) < done)
