"""Filling a store: plan, record the scenes, then run each missing tile."""

import queue
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import Location, absolute, digest, full_disk, locked, redact
from priorsam.pipeline.priors.arrays import BuildStopped, ScenePriors, create_arrays
from priorsam.pipeline.priors.plan import Plan, ScenePlan, plan_priors
from priorsam.pipeline.priors.settings import PriorSettings, with_preset
from priorsam.pipeline.priors.store import PriorStore, SceneRecord
from priorsam.pipeline.priors.tile import SamSegmenter, SceneJob, Segmenter
from priorsam.pipeline.priors.workers import Pool, Workers, open_pool
from priorsam.pipeline.progress import Progress, log, silent
from priorsam.pipeline.scenes.memory import scene_of_array
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import collar_notes, open_source
from priorsam.pipeline.scenes.tiles import Window, positions
from priorsam.pipeline.settings import Device, Precision

ATTEMPTS = 3


@dataclass(frozen=True)
class BuildOptions:
    """How a build runs. None of this makes two stores incompatible, except other weights."""

    checkpoint: Location | None = None
    device: Device = "auto"
    precision: Precision = "auto"
    workers: Workers = field(default_factory=Workers)
    shard: tuple[int, int] = (0, 1)
    """(i, n): build every nth tile from the ith, so that n jobs share a store with no scheduler."""
    overwrite: bool = False
    """Rebuild scenes whose imagery has changed, or that were built in another precision than the one asked for."""
    dry_run: bool = False
    segmenter: Segmenter | None = None
    """Stands in for SAM."""

    def __post_init__(self) -> None:
        if not 0 <= self.shard[0] < self.shard[1]:
            raise PriorsamError(f"There is no shard {self.shard[0]}/{self.shard[1]}. Shards count from 0 to N - 1.")
        if self.workers.count and self.workers.scheduler:
            raise PriorsamError("Give --workers or --scheduler, not both.")

    @property
    def engine(self) -> Segmenter:
        return self.segmenter or SamSegmenter(
            str(self.checkpoint) if self.checkpoint else None, self.device, self.precision
        )


@dataclass(frozen=True)
class BuildReport:
    settings: PriorSettings
    tiles_total: int
    tiles_built: int
    """By this call, or in a dry run, what it would build."""


def build_priors(
    source: Location,
    out: Location,
    *,
    root: Location | None = None,
    nodata: object = None,
    options: BuildOptions | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> BuildReport:
    """Build the priors that the store `out` lacks for a raster, a folder or a manifest.

    `settings` are the fields of `PriorSettings`, or a `preset`. They override the manifest's `[priors]`, and an
    existing store supplies the rest.
    """
    opened, existing = open_source(source, root, nodata=nodata), PriorStore.find(out)
    stated = opened.manifest.priors if opened.manifest else {}
    PriorSettings.parse(stated, f"{opened.label} [priors]")
    stated = with_preset(stated)
    overrode = {key: value for key, value in stated.items() if key in settings}
    if existing:
        # A key that a flag overrode when the store began stays overridden, until the manifest changes it.
        stated = {key: value for key, value in stated.items() if existing.notes.get("overrode", {}).get(key) != value}
    stored = existing.settings.model_dump() if existing else {}
    chosen = PriorSettings.parse(stored | with_preset(stated | settings), "Prior settings")
    scenes = opened.scenes
    if existing and nodata is None and not opened.manifest:
        fills = {record.source: tuple(record.fill) for record in existing.scenes.values() if record.fill}
        scenes = tuple(replace(s, nodata=fills.get(s.image)) if not existing.lookup(s) else s for s in scenes)
    report = build_scenes(scenes, out, chosen, options or BuildOptions(), progress, overrode=overrode)
    for note in collar_notes(scenes):
        log.info("%s", note)
    return report


def build_scenes(
    scenes: Sequence[Scene],
    out: Location,
    settings: PriorSettings,
    options: BuildOptions,
    progress: Progress = silent,
    *,
    overrode: Mapping[str, Any] = {},
    rename: bool = False,
) -> BuildReport:
    """With `rename`, a scene whose name is taken by other pixels gets another name, and displaces nothing."""
    asked = None if options.precision == "auto" else options.precision
    existing = PriorStore.find(out)
    options, weights = _continuing(existing, settings, options)
    checkpoint = {"checkpoint": absolute(options.checkpoint)} if options.checkpoint else {}
    store = PriorStore(out, settings, weights, {"overrode": dict(overrode), **checkpoint})
    _exists_compatibly(store)

    def make_plan() -> Plan:
        plan = plan_priors([_unique(s, store) for s in scenes] if rename else scenes, store, progress, asked)
        _refuse_stale(plan, store, options, asked)
        return plan

    plan = make_plan()
    total = sum(1 for _ in _tiles(plan, options.shard))
    if total and options.engine.identity(settings) != weights:
        raise PriorsamError(f"{store.label} was built with other SAM weights. Give those with --checkpoint.")
    if options.dry_run:
        return BuildReport(settings, plan.tiles_total, total)
    if existing is None or plan.stale or _unrecorded(plan, store):
        with locked(store.location):
            if _as_planned(now := store.afresh()) != _as_planned(store):  # another job began while this one planned
                store = now
                plan = make_plan()
                total = sum(1 for _ in _tiles(plan, options.shard))
            _record(plan, store)
    for scene in plan.scenes:
        if not scene.needed.any():
            where = "" if scene.record.whole else " in its area of interest"
            log.info("%s has no imagery%s.", scene.record.source, where)
            if not store.has_arrays(scene.record):
                create_arrays(store.location, scene.record)
    if total:
        for bands in dict.fromkeys(scene.record.bands for scene in plan.scenes):
            log.info("SAM sees bands %d, %d, %d as red, green, blue.", *bands)
        with open_pool(options.workers, options.device) as pool:
            _run(_tasks(plan, store, options), total, pool, store, progress)
    return BuildReport(settings, plan.tiles_total, total)


def _continuing(store: PriorStore | None, settings: PriorSettings, options: BuildOptions) -> tuple[BuildOptions, str]:
    """The options with what a store supplies, and the identity of the weights."""
    if store and options.precision == "auto" and store.precisions == {"fp32"}:
        options = replace(options, precision="fp32")
    if store is None or options.checkpoint or options.segmenter or store.settings.model != settings.model:
        return options, options.engine.identity(settings)
    return with_checkpoint_of(store, options), store.weights


def with_checkpoint_of(store: PriorStore, options: BuildOptions) -> BuildOptions:
    checkpoint = store.notes.get("checkpoint", "")
    return replace(options, checkpoint=checkpoint) if Path(checkpoint).is_file() else options


def _unique(scene: Scene, store: PriorStore) -> Scene:
    """Every year's flight is called ortho.tif."""
    if scene.name not in store.scenes or store.lookup(scene):
        return scene
    return replace(scene, name=f"{scene.name}-{digest(scene.content)[:8]}")


def _refuse_stale(plan: Plan, store: PriorStore, options: BuildOptions, precision: str | None) -> None:
    if plan.stale and (not options.overwrite or options.shard[1] > 1):
        first, more = plan.stale[0], f" and {len(plan.stale) - 1} more" if plan.stale[1:] else ""
        cause = "from other pixels, or with another resolution or nodata"
        if precision and first.precision not in (None, precision):
            cause = f"in the precision {first.precision}, not {precision}"
        alone = " Shards cannot do that, so first start one build without --shard." if options.shard[1] > 1 else ""
        raise PriorsamError(
            f"{store.label} holds '{first.name}'{more} {cause}. `priors build --overwrite` rebuilds only those.{alone}"
        )


def _exists_compatibly(store: PriorStore) -> bool:
    if existing := PriorStore.find(store.location):
        existing.require(store.settings, store.weights, "Use those settings, or another store.")
    return existing is not None


def _as_planned(store: PriorStore) -> dict[str, object]:
    return {name: (record.edition, record.tiles, record.whole) for name, record in store.scenes.items()}


def _unrecorded(plan: Plan, store: PriorStore) -> list[SceneRecord]:
    return [scene.record for scene in plan.scenes if scene.record != store.scenes.get(scene.record.name)]


def _record(plan: Plan, store: PriorStore) -> None:
    if _exists_compatibly(store):
        store.notes = PriorStore.open(store.location).notes
    store.create()  # of an older store, only the version changes
    for record in plan.stale:
        store.clear(record)
    store.register(_unrecorded(plan, store))


def _tiles(plan: Plan, shard: tuple[int, int]) -> Iterator[tuple[ScenePlan, int, int]]:
    """Dealt out over all needed tiles, so a shard's share does not depend on what others have finished."""
    needed = ((scene, *tile) for scene in plan.scenes for tile in positions(scene.needed))
    for i, (scene, row, column) in enumerate(needed):
        if i % shard[1] == shard[0] and scene.missing[row, column]:
            yield scene, row, column


@dataclass
class _Task:
    scene: ScenePlan
    job: SceneJob
    row: int
    column: int
    attempts: int = 0


def _tasks(plan: Plan, store: PriorStore, options: BuildOptions) -> Iterator[_Task]:
    job = None
    for scene, row, column in _tiles(plan, options.shard):
        record = scene.record
        if job is None or job.priors.name != record.name:
            if not store.has_arrays(record):
                create_arrays(store.location, record)
            priors = ScenePriors(store.location, record)
            job = SceneJob(
                scene.scenes[0].imagery, priors, record.bands, record.stretch, store.settings, options.engine
            )
        yield _Task(scene, job, row, column)


def _run(tasks: Iterator[_Task], total: int, pool: Pool, store: PriorStore, progress: Progress) -> None:
    """Keep the pool busy through a bounded window of tasks, so memory does not grow with the job."""
    finished: queue.SimpleQueue[tuple[_Task, Any]] = queue.SimpleQueue()
    running: dict[int, Any] = {}  # Dask cancels a future that nothing refers to
    noted: set[str] = set()
    done = failed = 0

    def start(task: _Task) -> None:
        task.attempts += 1
        running[id(task)] = pool.submit(task.job, task.row, task.column)
        running[id(task)].add_done_callback(lambda future: finished.put((task, future)))

    progress("Building priors", 0, total)
    while done + failed < total:
        capacity = pool.capacity()
        while len(running) < capacity and (task := next(tasks, None)):
            start(task)
        try:
            task, future = finished.get(timeout=1)
        except queue.Empty:
            continue
        del running[id(task)]
        record = task.scene.record
        try:
            engine = pool.outcome(future)
        except Exception as error:
            if isinstance(error, BuildStopped) or full_disk(error):
                raise
            if task.attempts < ATTEMPTS:
                start(task)
                continue
            failed += 1
            window = record.tiling.window(task.row, task.column)
            log.error(
                "'%s', x %d, y %d, %d x %d px: %s",
                record.name,
                window.left,
                window.top,
                window.width,
                window.height,
                redact(error) or repr(error),
            )
        else:
            done += 1
            if engine and record.device is None and record.name not in noted:
                noted.add(record.name)
                store.note_engine(record, *engine)
        progress("Building priors", done + failed, total)
    if failed:
        raise PriorsamError(
            f"{failed} of {total} tiles failed {ATTEMPTS} times. The rest are kept: "
            "run the command again to retry them."
        )


def priors_of_array(
    image: np.ndarray, *, options: BuildOptions | None = None, **settings: Any
) -> tuple[np.ndarray, np.ndarray]:
    """SGO and SGB for a (height, width, bands) array. Ids are unique over the array, and not joined across tiles."""
    with scene_of_array(image) as (scene, location):
        build_scenes([scene], location, PriorSettings.parse(settings, "Prior settings"), options or BuildOptions())
        store = PriorStore.open(location)
        priors, whole = ScenePriors(store.location, store.scenes[scene.name]), Window(0, 0, *image.shape[:2])
        return priors.read_ids(whole), priors.read_layer("sgb", whole) == 1
