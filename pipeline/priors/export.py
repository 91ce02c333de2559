"""Priors as files that any GIS opens."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely

from priorsam.pipeline.errors import raise_all
from priorsam.pipeline.files import Location
from priorsam.pipeline.outputs import claim_all, create_draft, publish, scratch_folder, stamp
from priorsam.pipeline.polygons import area_field, trace
from priorsam.pipeline.priors.arrays import MISSING, ScenePriors
from priorsam.pipeline.priors.seams import edge_of, joined_numbers, seam_pairs
from priorsam.pipeline.priors.store import PriorStore, SceneRecord
from priorsam.pipeline.progress import Progress, silent, track
from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.tiles import Window
from priorsam.pipeline.scenes.vectors import write_polygons

NO_TILE = -1


def export_priors(store: Location, out: Location, *, vector: bool = False, progress: Progress = silent) -> list[Path]:
    """Write NAME.sgo.tif, NAME.sgb.tif and with `vector` NAME.objects.gpkg for each scene. Returns the files."""
    opened = PriorStore.open(store)
    unfinished = [name for name, record in opened.scenes.items() if (record.needed & ~opened.done(record)).any()]
    raise_all(
        [f"{opened.label} lacks tiles of '{name}'. Run its `priorsam priors build` again." for name in unfinished[:1]]
    )
    written, todo = [], []
    for name, record in opened.scenes.items():
        paths = [Path(out, f"{name}.{ending}") for ending in ("sgo.tif", "sgb.tif", "objects.gpkg")[: 2 + vector]]
        made_from = stamp(opened.settings, opened.weights, record.fingerprint, record.shape, record.tiles)
        if not claim_all(paths, made_from):
            todo.append((record, paths, made_from))
        written += paths
    for record, paths, made_from in track(todo, "Exporting scenes", len(todo), progress):
        _export_scene(ScenePriors(opened.location, record), record, paths, made_from, progress)
    return written


def _export_scene(
    priors: ScenePriors, record: SceneRecord, paths: list[Path], made_from: str, progress: Progress
) -> None:
    grid, tiles = Grid.from_json(record.grid), int(record.needed.sum())
    numbers = _join(track(_parts(priors, record), "Joining objects", tiles, progress))
    with scratch_folder(paths[0].parent) as scratch:
        drafts = scratch / "sgo.tif", scratch / "sgb.tif"
        with (
            create_draft(drafts[0], grid, "int32", NO_TILE) as sgo,
            create_draft(drafts[1], grid, "uint8", int(MISSING["sgb"])) as sgb,
        ):
            for window, ids in track(_parts(priors, record), "Writing tiles", tiles, progress):
                sgo.write(numbers[ids], 1, window=window.ranges)
                sgb.write(priors.read_layer("sgb", window), 1, window=window.ranges)
        for path in paths[2:]:
            shapes, ids = trace(drafts[0])
            order = np.argsort(ids, kind="stable")[np.count_nonzero(ids == 0) :]
            objects = shapely.multipolygons(shapes[order], indices=ids[order] - 1) if len(order) else shapes[order]
            write_polygons(path, objects, {"id": np.unique(ids[order]), **area_field(objects, grid)}, grid, made_from)
        for draft, path in zip(drafts, paths, strict=False):
            publish(draft, path, made_from, overviews="nearest")


def _parts(priors: ScenePriors, record: SceneRecord) -> Iterator[tuple[Window, np.ndarray]]:
    """Each tile's objects, numbered on from the last tile's."""
    count = 0
    for window in record.tiling.windows(record.needed):
        ids = priors.read_ids(window)
        yield window, ids + count * (ids > 0).astype(np.int32)
        count += int(ids.max())


def _join(tiles: Iterator[tuple[Window, np.ndarray]]) -> np.ndarray:
    """Each part's object. Tiles come in reading order, so only the edges that await a neighbour are kept."""
    waiting: dict[tuple[str, int, int], np.ndarray] = {}
    pairs, parts = [np.empty((0, 2), np.int32)], 0
    for window, ids in tiles:
        parts = max(parts, int(ids.max()))
        for side, facing in (("above", ids), ("left", ids.T)):
            if (theirs := waiting.pop((side, window.top, window.left), None)) is not None:
                pairs.append(seam_pairs(edge_of(facing), theirs))
        waiting["above", window.bottom, window.left] = edge_of(ids[::-1])
        waiting["left", window.top, window.right] = edge_of(ids.T[::-1])
    return joined_numbers(parts, np.concatenate(pairs))
