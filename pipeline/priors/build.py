"""Filling a store: plan, record the scenes, then run each missing tile."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from priorsam.flags import BuildFlags, Device, Location, Precision
from priorsam.pipeline.basics.commands import command, with_flags
from priorsam.pipeline.basics.files import absolute, digest, locked
from priorsam.pipeline.basics.progress import Progress, as_callback, log, silent
from priorsam.pipeline.basics.tables import Part, Shown, duration
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Window, positions
from priorsam.pipeline.priors.tile import SamSegmenter, SceneJob, Segmenter, build_tile, tile_priors
from priorsam.pipeline.priors.workers import Workers, open_pool
from priorsam.pipeline.scenes.memory import scene_of_array
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import collar_notes, open_source
from priorsam.pipeline.store.arrays import ScenePriors, create_arrays
from priorsam.pipeline.store.plan import Plan, ScenePlan, plan_priors
from priorsam.pipeline.store.settings import PriorSettings, with_preset
from priorsam.pipeline.store.store import PriorStore, SceneRecord, read_record
from priorsam.pipeline.tasks.running import Task, run_tasks
from priorsam.pipeline.tasks.timing import seconds_for

BYTES_PER_PIXEL = 0.05  # both layers, compressed, on aerial imagery
TIMED_TILES = 16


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
    compile: bool | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.shard[0] < self.shard[1]:
            raise PriorsamError(f"There is no shard {self.shard[0]}/{self.shard[1]}. Shards count from 0 to N - 1.")

    def given(self, flags: Mapping[str, Any]) -> "BuildOptions":
        if isinstance(shard := flags.get("shard", self.shard), str):
            if not (share := re.fullmatch(r"(\d+)/(\d+)", shard.strip())):
                raise PriorsamError(f"--shard is I/N, such as 0/8, and cannot be {shard}.")
            shard = int(share[1]), int(share[2])
        workers = with_flags(self.workers, {"count": flags.get("workers", self.workers.count), **flags})
        return with_flags(self, {**flags, "workers": workers, "shard": shard})

    @property
    def engine(self) -> Segmenter:
        return self.segmenter or SamSegmenter(
            str(self.checkpoint) if self.checkpoint else None, self.device, self.precision, self.compile
        )


@dataclass(frozen=True)
class BuildReport(Shown):
    settings: PriorSettings
    tiles_total: int
    tiles_built: int
    """By this call, or in a dry run, what it would build."""
    dry_run: bool = False
    seconds: float | None = None
    """A dry run's estimate, for one device like this one. None if SAM cannot run here."""

    def parts(self) -> list[Part]:
        share = f"{self.tiles_built:,} of {self.tiles_total:,} tiles"
        if not self.dry_run:
            return [f"Built {share}." if self.tiles_built else "Nothing to do: every tile is built."]
        megabytes = self.tiles_built * self.settings.tile**2 * BYTES_PER_PIXEL / 1e6
        time = [] if self.seconds is None else [f"About {duration(self.seconds)} on this device."]
        return [f"{share} to build, about {megabytes:,.1f} MB.", *time]


@command
def build_priors(
    source: Location,
    out: Location,
    *,
    root: Location | None = None,
    nodata: object = None,
    options: BuildOptions | None = None,
    progress: Progress | bool = silent,
    **flags: Unpack[BuildFlags],
) -> BuildReport:
    """Build the priors that the store `out` lacks for a raster, a folder or a manifest.

    Settings override the manifest's `[priors]`, and an existing store supplies the rest.
    """
    settings, options = _settings_among(flags), (options or BuildOptions()).given(flags)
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
    report, _ = build_scenes(scenes, out, chosen, options, as_callback(progress), overrode=overrode)
    for note in collar_notes(scenes):
        log.info("%s", note)
    return report


def _settings_among(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if key in ("preset", *PriorSettings.model_fields)}


def build_scenes(
    scenes: Sequence[Scene],
    out: Location,
    settings: PriorSettings,
    options: BuildOptions,
    progress: Progress = silent,
    *,
    overrode: Mapping[str, Any] = {},
    rename: bool = False,
) -> tuple[BuildReport, list[ScenePriors]]:
    """Also returns each scene's priors.

    With `rename`, a scene whose name is taken by other pixels gets another name, and displaces nothing.
    """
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
        return BuildReport(settings, plan.tiles_total, total, True, _seconds(plan, store, options, total)), []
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
        _run(plan, store, options, total, progress)
    built = {}
    for each in plan.scenes:
        precision = (read_record(store.location, each.record.name) or each.record).precision  # workers may choose it
        built[each.scenes[0].content] = ScenePriors(
            store.location, replace(each.record, precision=precision), each.needed
        )
    return BuildReport(settings, plan.tiles_total, total), [built[scene.content] for scene in scenes]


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


def _job(scene: ScenePlan, store: PriorStore, segmenter: Segmenter) -> SceneJob:
    record, imagery = scene.record, scene.scenes[0].imagery
    return SceneJob(
        imagery, ScenePriors(store.location, record), record.bands, record.stretch, store.settings, segmenter
    )


def _run(plan: Plan, store: PriorStore, options: BuildOptions, total: int, progress: Progress) -> None:
    segmenter = options.engine
    segmenter = replace(segmenter, tiles=total) if isinstance(segmenter, SamSegmenter) else segmenter

    def tasks() -> Iterator[Task[SceneRecord]]:
        job = None
        for scene, row, column in _tiles(plan, options.shard):
            record = scene.record
            if job is None or job.priors.name != record.name:
                if not store.has_arrays(record):
                    create_arrays(store.location, record)
                job = _job(scene, store, segmenter)
            yield Task(partial(build_tile, job, row, column), record, record.name, record.tiling.window(row, column))

    noted = set()
    with open_pool(options.workers, options.device, total) as pool:
        for record, engine in run_tasks(tasks(), total, pool, "Building priors", "tiles", progress):
            if engine and record.device is None and record.name not in noted:
                noted.add(record.name)
                store.note_engine(record, *engine)


def _seconds(plan: Plan, store: PriorStore, options: BuildOptions, total: int) -> float | None:
    def sample(scene: ScenePlan, row: int, column: int) -> float:
        tile_priors(_job(scene, store, options.engine), row, column)
        return 1

    step = max(1, total // TIMED_TILES)
    samples = (partial(sample, *tile) for tile in islice(_tiles(plan, options.shard), step // 2, None, step))
    try:
        return seconds_for(lambda: options.engine.prepare(store.settings), samples, total) if total else 0
    except PriorsamError as error:  # a login node can still count the tiles
        log.info("SAM's time is not estimated. %s", error)
        return None


@command
def priors_of_array(
    image: np.ndarray, *, options: BuildOptions | None = None, **flags: Unpack[BuildFlags]
) -> tuple[np.ndarray, np.ndarray]:
    """SGO and SGB for a (height, width, bands) array. Ids are unique over the array, and not joined across tiles."""
    settings = PriorSettings.parse(_settings_among(flags), "Prior settings")
    with scene_of_array(image) as (scene, location):
        _, [priors] = build_scenes([scene], location, settings, (options or BuildOptions()).given(flags))
        whole = Window(0, 0, *image.shape[:2])
        return priors.read_ids(whole), priors.read_layer("sgb", whole) == 1
