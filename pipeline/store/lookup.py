"""Finding finished priors for scenes, for work that does not build them."""

import shlex
from collections.abc import Sequence

from priorsam.flags import Location
from priorsam.pipeline.basics.files import redact
from priorsam.pipeline.basics.progress import Progress, silent
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import Source
from priorsam.pipeline.store.arrays import ScenePriors
from priorsam.pipeline.store.plan import plan_priors
from priorsam.pipeline.store.settings import PriorSettings, with_preset
from priorsam.pipeline.store.store import PriorStore


def finished_priors(
    scenes: Sequence[Scene], store: PriorStore, progress: Progress = silent
) -> list[ScenePriors | None]:
    """Each scene's priors, or None where a tile that it needs is missing."""
    whole = {
        plan.scenes[0].content: ScenePriors(store.location, plan.record, store.done(plan.record))
        for plan in plan_priors(list(filter(store.lookup, scenes)), store, progress).scenes
        if not plan.missing.any()
    }
    return [whole.get(scene.content) for scene in scenes]


def require_priors(
    source: Source, scenes: Sequence[Scene], location: Location | None, progress: Progress = silent
) -> tuple[PriorStore, list[ScenePriors]]:
    """The priors of all these scenes, or an error with the command that completes them."""
    store = PriorStore.find(location) if location else None
    if location is None or store is None:
        cause = f"There is no prior store at {redact(location)}" if location else "This needs --priors STORE"
        raise PriorsamError(f"{cause}. Build it with:\n  {_build_command(source, location or 'priors.zarr', None)}")
    found = finished_priors(scenes, store, progress)
    if lacking := [scene for scene, priors in zip(scenes, found, strict=True) if priors is None]:
        changed = bool(plan_priors(lacking, store).stale)
        raise PriorsamError(
            f"{store.label} lacks priors for {len(lacking)} of {len(scenes)} scenes, such as '{lacking[0].name}'. "
            "Complete it with:\n"
            f"  {_build_command(source, location, store)}{' --overwrite' if changed else ''}"
        )
    return store, [priors for priors in found if priors]


def _build_command(source: Source, location: Location, store: PriorStore | None) -> str:
    words = ["priorsam", "priors", "build", source.label, "--out", redact(location)]
    words += ["--root", redact(source.root)] if source.root else []
    if store is not None:
        stated = source.manifest.priors if source.manifest else {}
        differing = PriorSettings.parse(stated, source.label).model_dump(include=set(with_preset(stated)))
        for name, value in store.settings:
            if differing.get(name, value) != value and value is not None:
                text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
                words += [f"--{name.replace('_', '-')}", text]
    return shlex.join(words)
