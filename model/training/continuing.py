"""Whether a run may go on with the data and settings at hand, and its record if it does."""

import textwrap
from collections import defaultdict
from typing import Any

from priorsam.model.run import FORMAT_VERSION, Run, RunRecord
from priorsam.model.settings import TrainSettings
from priorsam.model.training.data import TrainingData
from priorsam.pipeline.basics.files import digest
from priorsam.pipeline.basics.settings import differences
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.rasters.fingerprint import file_hash
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.vectors.layers import is_vector, vector_fingerprint

ADJUSTABLE = {"epochs", "steps", "patience", "accumulate"}
_REMEDY = "Choose another --out, and add --init to start from these weights."


def require_same_settings(run: Run, settings: TrainSettings) -> None:
    old, new = (each.model_dump(exclude=ADJUSTABLE) for each in (run.record.settings, settings))
    if different := differences(old, new):
        raise PriorsamError(f"{run.folder} was trained with {different}. Use those settings, or another --out.")


def block_keys(record: RunRecord) -> tuple[str, ...]:
    """Format 1 shuffled by each scene's fingerprint. Its `data` has 32 characters for each."""
    if record.version > 1:
        return record.block_keys
    return tuple(ground.fingerprint for ground in record.seen[-len("".join(record.data.values())) // 32 :])


def continued(run: Run, new: RunRecord, data: TrainingData) -> RunRecord:
    """The run's record in today's format, with what may change taken from the `new` one."""
    old = run.record
    recorded = _data_of_format_1(old, data) if old.version == 1 else old.data
    if list(recorded.values()) != list(new.data.values()):
        changed = [key for key in recorded | new.data if recorded.get(key) != new.data.get(key)] or ["their order"]
        raise PriorsamError(
            f"The imagery, labels or classes have changed since {run.folder} began ({changed[0]}). {_REMEDY}"
        )

    def origins(record: RunRecord) -> dict[str, Any]:
        priors = {**record.priors.settings.model_dump(), "SAM weights": record.priors.weights} if record.priors else {}
        return {
            **priors,
            "initial weights": record.initial_weights or old.initial_weights,
            "classes": [f"{land.name} {land.color or ''}".strip() for land in record.classes],
            "scored classes": [land.name for land in record.classes if land.scored],
        }

    if different := differences(origins(old), origins(new)):
        raise PriorsamError(f"{run.folder} was trained with {different}. {_REMEDY}")
    taken = {key: getattr(new, key) for key in ("settings", "priors", "data", "precision", "block_keys", "versions")}
    seen = (*old.seen[: -len(data.seen)], *data.seen)
    return old.model_copy(update=taken | {"version": FORMAT_VERSION, "seen": seen})


def _data_of_format_1(old: RunRecord, data: TrainingData) -> dict[str, str]:
    """Format 1 hashed each scene's files. Those that still match get their hash of today."""
    by_key = defaultdict(list)
    for scene, bands in zip(data.scenes, data.bands, strict=True):
        by_key[f"{scene.split} {scene.name}"].append(_hashes_of_format_1(scene, bands, old, data))
    recorded = dict(old.data)
    for (key, hashes), (ours, candidates) in zip(old.data.items(), by_key.items(), strict=False):
        parts = textwrap.wrap(hashes, 32)
        if len(parts) == len(candidates) and all(map(set.__contains__, candidates, parts)):
            recorded[key] = data.identities[ours]
    return recorded


def _hashes_of_format_1(scene: Scene, bands: list[int], old: RunRecord, data: TrainingData) -> set[str]:
    def hashes(raster: Raster) -> set[str]:
        return {file_hash(raster, without_overviews=without) for without in (False, True)}

    label, keys = str(scene.label), {"name", "color", "value", "background", "layer", "width"}
    classes = [land.model_dump_json(include=keys) for land in data.classes]
    meaning, shape = (classes, data.manifest.ignore, scene.label_field), scene.imagery.grid.shape
    return {
        digest([1, image, shape, bands, scene.area_identity, labels, meaning, old.settings.crop])
        for image in hashes(scene.imagery.raster)
        for labels in ({vector_fingerprint(label)} if is_vector(label) else hashes(Raster(label)))
    }
