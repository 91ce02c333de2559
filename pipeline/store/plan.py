"""Which tiles a store needs for a list of scenes. Every fault in the imagery shows here, before SAM loads."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from priorsam.pipeline.basics.files import digest
from priorsam.pipeline.basics.progress import Progress, silent, track
from priorsam.pipeline.errors import attempt_all
from priorsam.pipeline.geometry.tiles import Shape
from priorsam.pipeline.scenes.bands import sam_bands, scene_stretch
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.store.store import PriorStore, SceneRecord, pack_tiles


@dataclass(frozen=True)
class ScenePlan:
    scenes: list[Scene]  # which all have the same pixels
    record: SceneRecord
    needed: np.ndarray  # by these scenes. The record may need more, for other areas of interest
    missing: np.ndarray


@dataclass(frozen=True)
class Plan:
    scenes: list[ScenePlan]
    stale: list[SceneRecord]  # hold other pixels, or another precision, under a name that is needed

    @property
    def tiles_total(self) -> int:
        return sum(int(scene.needed.sum()) for scene in self.scenes)

    @property
    def tiles_missing(self) -> int:
        return sum(int(scene.missing.sum()) for scene in self.scenes)


def plan_priors(
    scenes: Sequence[Scene], store: PriorStore, progress: Progress = silent, precision: str | None = None
) -> Plan:
    """Reads, and writes nothing. Scenes with the same pixels share one record. `precision` is one asked for."""
    groups: dict[tuple[str, Shape], list[Scene]] = defaultdict(list)

    def add(scene: Scene) -> None:
        if store.lookup(scene) is None:
            scene.imagery.raster.check_whole()
            sam_bands(scene.imagery, store.settings.bands)
        groups[scene.content].append(scene)

    attempt_all(add, track(scenes, "Reading scenes", len(scenes), progress))

    records = {key: store.lookup(group[0]) for key, group in groups.items()}
    stale = {r.name: r for r in records.values() if r and precision and r.precision not in (None, precision)}
    records = {key: None if record and record.name in stale else record for key, record in records.items()}
    # Clearing a name can orphan a renamed copy of its old image, which then needs its own name in turn.
    while names := {groups[key][0].name for key in groups if not records[key]} & (store.scenes.keys() - stale):
        stale |= {name: store.scenes[name] for name in sorted(names)}
        records = {key: None if record and record.name in stale else record for key, record in records.items()}

    planned = track(groups, "Finding tiles", len(groups), progress)
    return Plan([_plan_scene(groups[key], records[key], store, precision) for key in planned], list(stale.values()))


def _plan_scene(scenes: list[Scene], stored: SceneRecord | None, store: PriorStore, precision: str | None) -> ScenePlan:
    imagery, tile = scenes[0].imagery, store.settings.tile
    whole = any(scene.area is None and scene.part is None for scene in scenes)
    if stored and stored.whole and whole:
        needed = stored.needed
    else:
        needed = np.any([scene.tiles(tile, stored.needed if stored else None) for scene in scenes], axis=0)
    if stored:
        record = replace(stored, tiles=pack_tiles(needed | stored.needed), whole=stored.whole or whole)
        return ScenePlan(scenes, record, needed, needed & ~store.done(stored))

    bands = sam_bands(imagery, store.settings.bands)
    record = SceneRecord(
        name=scenes[0].name,
        fingerprint=scenes[0].filled_fingerprint,
        source=imagery.raster.label,
        grid=imagery.grid.to_json(),
        resolution=scenes[0].resolution,
        bands=bands,
        stretch=scene_stretch(imagery, bands),
        tile=tile,
        tiles=pack_tiles(needed),
        whole=whole,
        fill=list(imagery.fill) if imagery.fill else None,
        precision=precision,
        edition=digest([scenes[0].content, precision]),
    )
    return ScenePlan(scenes, record, needed, needed)
