"""Which tiles a store needs for a list of scenes. Every fault in the imagery shows here, before SAM loads."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from priorsam.pipeline.errors import attempt_all
from priorsam.pipeline.priors.store import PriorStore, SceneRecord, pack_tiles
from priorsam.pipeline.progress import Progress, silent, track
from priorsam.pipeline.scenes.bands import sam_bands, scene_stretch
from priorsam.pipeline.scenes.imagery import Imagery
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.tiles import Shape


@dataclass(frozen=True)
class ScenePlan:
    imagery: Imagery
    record: SceneRecord
    needed: np.ndarray  # by these scenes. The record may need more, for other areas of interest
    missing: np.ndarray


@dataclass(frozen=True)
class Plan:
    scenes: list[ScenePlan]
    stale: list[SceneRecord]  # hold other pixels under a name that is needed

    @property
    def tiles_total(self) -> int:
        return sum(int(scene.needed.sum()) for scene in self.scenes)

    @property
    def tiles_missing(self) -> int:
        return sum(int(scene.missing.sum()) for scene in self.scenes)


def plan_priors(scenes: Sequence[Scene], store: PriorStore, progress: Progress = silent) -> Plan:
    """Reads, and writes nothing. Scenes with the same pixels share one record."""
    groups: dict[tuple[str, Shape], list[Scene]] = defaultdict(list)

    def add(scene: Scene) -> None:
        if store.lookup(*scene.content) is None:
            scene.imagery.raster.check_whole()
            sam_bands(scene.imagery, store.settings.bands)
        groups[scene.content].append(scene)

    attempt_all(add, track(scenes, "Reading scenes", len(scenes), progress))

    records = {key: store.lookup(*key) for key in groups}
    stale: dict[str, SceneRecord] = {}
    # Clearing a name can orphan a renamed copy of its old image, which then needs its own name in turn.
    while names := {groups[key][0].name for key in groups if not records[key]} & (store.scenes.keys() - stale):
        stale |= {name: store.scenes[name] for name in sorted(names)}
        records = {key: None if record and record.name in stale else record for key, record in records.items()}

    planned = track(groups, "Finding tiles", len(groups), progress)
    return Plan([_plan_scene(groups[key], records[key], store) for key in planned], list(stale.values()))


def _plan_scene(scenes: list[Scene], stored: SceneRecord | None, store: PriorStore) -> ScenePlan:
    imagery, tile = scenes[0].imagery, store.settings.tile
    whole = any(scene.area is None for scene in scenes)
    if stored and stored.whole and whole:
        needed = stored.needed
    else:
        needed = np.any([scene.tiles(tile, stored.needed if stored else None) for scene in scenes], axis=0)
    if stored:
        record = replace(stored, tiles=pack_tiles(needed | stored.needed), whole=stored.whole or whole)
        return ScenePlan(imagery, record, needed, needed & ~store.done(stored))

    bands = sam_bands(imagery, store.settings.bands)
    record = SceneRecord(
        name=scenes[0].name,
        fingerprint=scenes[0].fingerprint,
        source=imagery.raster.label,
        grid=imagery.grid.to_json(),
        resolution=scenes[0].resolution,
        bands=bands,
        stretch=scene_stretch(imagery, bands),
        tile=tile,
        tiles=pack_tiles(needed),
        whole=whole,
    )
    return ScenePlan(imagery, record, needed, needed)
