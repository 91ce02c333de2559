"""The priors that a run needs for new scenes: found where they exist, built and kept where they do not."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from priorsam.flags import Location
from priorsam.model.run import PriorRecord, Run
from priorsam.pipeline.basics.files import redact
from priorsam.pipeline.basics.progress import Progress, log
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.build import BuildOptions, BuildReport, build_scenes, with_checkpoint_of
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.store.arrays import ScenePriors
from priorsam.pipeline.store.lookup import finished_priors
from priorsam.pipeline.store.store import PriorStore


def stored_priors(
    run: Run, scenes: Sequence[Scene], location: Location | None, options: BuildOptions, progress: Progress
) -> list[ScenePriors | None]:
    """From `location`, or without one from the store that the run trained on and then from its own."""
    found: list[ScenePriors | None] = [None] * len(scenes)
    if (trained := run.record.priors) is None:
        return found
    if store := PriorStore.find(location or _own_store(run, options)):
        store.require(
            trained.settings, trained.weights, f"{run.folder} needs the priors it was trained with: leave out --priors."
        )
    for each in filter(None, [None if location else _training_store(trained), store]):
        if lacking := [i for i, priors in enumerate(found) if priors is None]:
            for i, priors in zip(lacking, finished_priors([scenes[i] for i in lacking], each, progress), strict=True):
                found[i] = priors
    return found


def build_lacking(
    run: Run, scenes: Sequence[Scene], location: Location | None, options: BuildOptions, progress: Progress
) -> tuple[BuildReport, list[ScenePriors]]:
    """Into `location`, or without one into the run's folder."""
    trained, options = run.record.priors, replace(options, shard=(0, 1))
    assert trained, "a run that reads no priors lacks none"
    if options.checkpoint is None and (store := _training_store(trained)):
        options = with_checkpoint_of(store, options)
    if options.engine.identity(trained.settings) != trained.weights:
        raise PriorsamError(f"{run.folder} was trained on priors from other SAM weights. Give those with --checkpoint.")
    location = location or _own_store(run, options)
    if not options.dry_run:
        log.info("Priors are built into %s, and kept.", redact(location))
    return build_scenes(scenes, location, trained.settings, options, progress, rename=True)


def _own_store(run: Run, options: BuildOptions) -> Path:
    """Priors in a second precision get a store of their own, so that a map does not depend on earlier commands."""
    store = PriorStore.find(usual := run.folder / "priors.zarr")
    if options.precision == "auto" or store is None or store.precisions <= {options.precision}:
        return usual
    return run.folder / f"priors.{options.precision}.zarr"


def _training_store(trained: PriorRecord) -> PriorStore | None:
    """Only if it is on this disk: a run from elsewhere must not make us contact the hosts that it names."""
    if not Path(trained.store, "zarr.json").is_file():
        return None
    store = PriorStore.open(trained.store)
    return store if (store.settings, store.weights) == (trained.settings, trained.weights) else None
