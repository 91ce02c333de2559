"""Finding finished priors for scenes, for work that does not build them."""

import shlex
from collections.abc import Sequence

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import Location, redact
from priorsam.pipeline.priors.arrays import ScenePriors
from priorsam.pipeline.priors.plan import plan_priors
from priorsam.pipeline.priors.settings import PriorSettings
from priorsam.pipeline.priors.store import PriorStore
from priorsam.pipeline.progress import Progress, silent
from priorsam.pipeline.sam.releases import RELEASES
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import Source


def finished_priors(
    scenes: Sequence[Scene], store: PriorStore, progress: Progress = silent
) -> list[ScenePriors | None]:
    """Each scene's priors, or None where a tile that it needs is missing."""
    plan = plan_priors(scenes, store, progress)
    whole = {(p.record.fingerprint, p.record.shape) for p in plan.scenes if not p.missing.any()}
    keys = [scene.content for scene in scenes]
    return [
        ScenePriors(store.location, record) if key in whole and (record := store.lookup(*key)) else None for key in keys
    ]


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
        defaults = PriorSettings.parse(source.manifest.priors if source.manifest else {}, source.label)
        for name, value in store.settings:
            if value != getattr(defaults, name):
                words += [
                    f"--{name.replace('_', '-')}",
                    ",".join(map(str, value)) if isinstance(value, tuple) else str(value),
                ]
        if store.weights != RELEASES[store.settings.model].identity:
            words += ["--checkpoint", "THE_SAME_WEIGHTS"]
    return shlex.join(words)
