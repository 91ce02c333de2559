"""Priors as files that any GIS opens."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely

from priorsam.flags import Location
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.progress import Progress, as_callback, silent, track
from priorsam.pipeline.errors import raise_all
from priorsam.pipeline.geometry.grid import Grid
from priorsam.pipeline.geometry.patches import Borders, groups
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.maps.polygons import trace
from priorsam.pipeline.outputs.output import Origin, Output, require_distinct
from priorsam.pipeline.outputs.rasters import Draft, scratch_folder
from priorsam.pipeline.outputs.vectors import Batch, in_batches, write_features
from priorsam.pipeline.priors.seams import edge_of, seam_pairs
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.store.arrays import MISSING, ScenePriors
from priorsam.pipeline.store.store import PriorStore, SceneRecord

NO_TILE = -1
ENDINGS = ("sgo.tif", "sgb.tif", "objects.gpkg")


@command
def export_priors(
    store: Location, out: Location, *, vector: bool = False, overwrite: bool = False, progress: Progress | bool = silent
) -> list[Path]:
    """Write NAME.sgo.tif, NAME.sgb.tif and with `vector` NAME.objects.gpkg for each scene. Returns the files."""
    opened, progress = PriorStore.open(store), as_callback(progress)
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
    vectors = [output for output in outputs[2:] if not output.done]
    sizes = np.zeros(numbers.max() + 1, np.int64)
    with scratch_folder(outputs[0].path.parent) as scratch:
        with (
            Draft(scratch / "sgo.tif", grid, "int32", NO_TILE, outputs[0]) as sgo,
            Draft(scratch / "sgb.tif", grid, "uint8", int(MISSING["sgb"]), outputs[1]) as sgb,
        ):
            for window, ids in track(_parts(priors, record), "Writing tiles", tiles, progress):
                sgo.write(window, numbers[ids])
                sgb.write(window, priors.read_layer("sgb", window))
                if vectors:
                    parts, pixels = np.unique_counts(ids)
                    np.add.at(sizes, numbers[parts], pixels)
        for output in vectors:
            write_features(output, _batches(Raster(sgo.path.as_posix()), sizes), grid, "MultiPolygon")
        for draft in (sgo, sgb):
            draft.publish(overviews="nearest")


def _batches(sgo: Raster, sizes: np.ndarray) -> Iterator[Batch]:
    for shapes, facts in in_batches(_objects(sgo, sizes)):
        ids, areas = np.reshape(facts, (-1, 2)).T
        yield shapes, {"id": ids.astype(np.int64), f"area_{sgo.grid.area_unit}": areas}


def _objects(sgo: Raster, sizes: np.ndarray) -> Iterator[tuple[shapely.Geometry, tuple[int, float]]]:
    """Each with its id and area, as soon as all its pixels are traced."""
    waiting, untraced = defaultdict(list), sizes.copy()
    for region in filter(lambda region: region.value, trace(sgo)):
        waiting[number := region.value].append(region)
        untraced[number] -= region.pixels
        if not untraced[number]:
            own = waiting.pop(number)
            yield shapely.MultiPolygon([each.shape for each in own]), (number, sum(each.area for each in own))


def _parts(priors: ScenePriors, record: SceneRecord) -> Iterator[tuple[Window, np.ndarray]]:
    """Each tile's objects, numbered on from the last tile's."""
    count = 0
    for window in record.tiling.windows(record.needed):
        ids = priors.read_ids(window)
        yield window, ids + count * (ids > 0).astype(np.int32)
        count += int(ids.max())


def _join(tiles: Iterator[tuple[Window, np.ndarray]]) -> np.ndarray:
    """Each part's object. 0 stays 0, and the others count from 1."""
    borders, pairs, parts = Borders(edge_of), [np.empty((0, 2), np.int32)], 0
    for window, ids in tiles:
        parts = max(parts, int(ids.max()))
        pairs += [seam_pairs(*sides) for sides in borders.facing(window, ids)]
    return groups(parts + 1, np.concatenate(pairs))
