"""Priors as files that any GIS opens."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely

from priorsam.pipeline.errors import raise_all
from priorsam.pipeline.files import Location
from priorsam.pipeline.outputs.output import Origin, Output, require_distinct
from priorsam.pipeline.outputs.polygons import area_field, trace
from priorsam.pipeline.outputs.rasters import Draft, scratch_folder
from priorsam.pipeline.outputs.vectors import write_polygons
from priorsam.pipeline.priors.arrays import MISSING, ScenePriors
from priorsam.pipeline.priors.seams import edge_of, joined_numbers, seam_pairs
from priorsam.pipeline.priors.store import PriorStore, SceneRecord
from priorsam.pipeline.progress import Progress, silent, track
from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.tiles import Window

NO_TILE = -1
ENDINGS = ("sgo.tif", "sgb.tif", "objects.gpkg")


def export_priors(
    store: Location, out: Location, *, vector: bool = False, overwrite: bool = False, progress: Progress = silent
) -> list[Path]:
    """Write NAME.sgo.tif, NAME.sgb.tif and with `vector` NAME.objects.gpkg for each scene. Returns the files."""
    opened = PriorStore.open(store)
    unfinished = [name for name, record in opened.scenes.items() if (record.needed & ~opened.done(record)).any()]
    raise_all(
        [f"{opened.label} lacks tiles of '{name}'. Run its `priorsam priors build` again." for name in unfinished[:1]]
    )
    claimed = []
    for name, record in opened.scenes.items():
        made_with = opened.settings, opened.weights, record.shape, record.tiles, record.device, record.precision
        origins = {ending: Origin([record.source], record.fingerprint, ending) for ending in ENDINGS[: 2 + vector]}
        outputs = [Output(Path(out, f"{name}.{end}"), origins[end], made_with, overwrite=overwrite) for end in origins]
        claimed.append((record, outputs))
    paths = [output.path for _, outputs in claimed for output in outputs]
    require_distinct(paths)
    todo = [(record, outputs) for record, outputs in claimed if not all(output.done for output in outputs)]
    for record, outputs in track(todo, "Exporting scenes", len(todo), progress):
        _export_scene(ScenePriors(opened.location, record, record.needed), record, outputs, progress)
    return paths


def _export_scene(priors: ScenePriors, record: SceneRecord, outputs: list[Output], progress: Progress) -> None:
    grid, tiles = Grid.from_json(record.grid), int(record.needed.sum())
    numbers = _join(track(_parts(priors, record), "Joining objects", tiles, progress))
    with scratch_folder(outputs[0].path.parent) as scratch:
        with (
            Draft(scratch / "sgo.tif", grid, "int32", NO_TILE, outputs[0]) as sgo,
            Draft(scratch / "sgb.tif", grid, "uint8", int(MISSING["sgb"]), outputs[1]) as sgb,
        ):
            for window, ids in track(_parts(priors, record), "Writing tiles", tiles, progress):
                sgo.write(window, numbers[ids])
                sgb.write(window, priors.read_layer("sgb", window))
        for output in (output for output in outputs[2:] if not output.done):
            regions = trace(Raster(sgo.path.as_posix()))
            shapes, ids = regions.shapes, regions.values
            order = np.argsort(ids, kind="stable")[np.count_nonzero(ids == 0) :]
            objects = shapely.multipolygons(shapes[order], indices=ids[order] - 1) if len(order) else shapes[order]
            write_polygons(output, objects, {"id": np.unique(ids[order]), **area_field(objects, grid)}, grid)
        for draft in (sgo, sgb):
            draft.publish(overviews="nearest")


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
