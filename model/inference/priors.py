"""The priors that a run needs for new scenes: found where they exist, built and kept where they do not."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from priorsam.model.run import PriorRecord, Run
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import Location, digest, redact
from priorsam.pipeline.priors.arrays import ScenePriors
from priorsam.pipeline.priors.build import BuildOptions, build_scenes
from priorsam.pipeline.priors.lookup import finished_priors
from priorsam.pipeline.priors.store import PriorStore
from priorsam.pipeline.progress import Progress, log
from priorsam.pipeline.scenes.scene import Scene

OWN_STORE = "priors.zarr"


def obtain_priors(
    run: Run, scenes: Sequence[Scene], location: Location | None, options: BuildOptions, progress: Progress
) -> list[ScenePriors | None]:
    """Missing priors are built into `location`, or without one into the run's folder."""
    found: list[ScenePriors | None] = [None] * len(scenes)
    if (trained := run.record.priors) is None or not scenes:
        return found

    def search(store: PriorStore | None) -> list[int]:
        lacking = [i for i, priors in enumerate(found) if priors is None]
        if store and lacking:
            for i, priors in zip(lacking, finished_priors([scenes[i] for i in lacking], store, progress), strict=True):
                found[i] = priors
        return [i for i in lacking if found[i] is None]

    if location is None:
        search(_training_store(trained))
        location = run.folder / OWN_STORE
    if store := PriorStore.find(location):
        store.require(
            trained.settings, trained.weights, f"{run.folder} needs the priors it was trained with: leave out --priors."
        )
    if lacking := search(store):
        if options.engine.identity(trained.settings) != trained.weights:
            raise PriorsamError(
                f"{run.folder} was trained on priors from other SAM weights. Give those with --checkpoint."
            )
        log.info("Priors are built into %s, and kept.", redact(location))
        build_scenes([_unique(scenes[i], store) for i in lacking], location, trained.settings, options, progress)
        search(PriorStore.open(location))
    return found


def _training_store(trained: PriorRecord) -> PriorStore | None:
    """Only if it is on this disk: a run from elsewhere must not make us contact the hosts that it names."""
    if not Path(trained.store, "zarr.json").is_file():
        return None
    store = PriorStore.open(trained.store)
    return store if (store.settings, store.weights) == (trained.settings, trained.weights) else None


def _unique(scene: Scene, store: PriorStore | None) -> Scene:
    """Every year's flight is called ortho.tif, and none may displace another."""
    if store is None or scene.name not in store.scenes:
        return scene
    return replace(scene, name=f"{scene.name}-{digest(scene.content)[:8]}")
