"""Starting a run, or continuing one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from priorsam.model.network.dbnet import Architecture, PriorSamDBNet
from priorsam.model.run import RECORD, WEIGHTS, Run, RunRecord
from priorsam.model.settings import TrainSettings, with_recipe
from priorsam.model.training.checkpoint import CHECKPOINT
from priorsam.model.training.data import TrainingData, load_data
from priorsam.model.training.loop import Trainer
from priorsam.model.training.team import join_team
from priorsam.model.weights import check_backbone, new_network
from priorsam.pipeline.devices import choose_device, choose_precision, describe_device, keep_freed_memory
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import Location, absolute
from priorsam.pipeline.priors.tile import release_sam
from priorsam.pipeline.progress import Progress, log, silent
from priorsam.pipeline.settings import Device, Precision, differences, read_toml

ARCHITECTURE_SETTINGS = {"backbone", "fusion", "ssp", "object_pooling", "object_edges", "width", "crop"}


@dataclass(frozen=True)
class TrainReport:
    steps: int
    best_step: int
    val_miou: float
    val_loss: float


def train(
    manifest: Location,
    out: Location,
    *,
    priors: Location | None = None,
    root: Location | None = None,
    config: Location | None = None,
    init: Location | None = None,
    cache: Location | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    compiled: bool = False,
    progress: Progress = silent,
    **settings: Any,
) -> TrainReport:
    """Train into the folder `out`, or continue the run that is there.

    `settings` are the fields of `TrainSettings`, and override those in the TOML file `config`. `init` is a run whose
    weights to start from.
    """
    folder, start = Path(out), Run.open(init) if init else None
    inherited = start.record.settings.model_dump(include=ARCHITECTURE_SETTINGS) if start else {}
    chosen = with_recipe(
        inherited | (read_toml(absolute(config)) if config else {}) | settings, config or "Training settings"
    )
    if different := differences(inherited, {key: getattr(chosen, key) for key in inherited}):
        raise PriorsamError(f"{init} has {different}. Starting from a run keeps its architecture.")
    check_backbone(chosen.backbone, chosen.pretrained and not start)
    existing = _existing_run(folder)
    if existing and (different := differences(existing.record.settings.model_dump(), chosen.model_dump())):
        raise PriorsamError(f"{folder} was trained with {different}. Use those settings, or another --out.")

    with join_team(choose_device(device)) as team:
        if chosen.batch_size % (passes := team.size * chosen.accumulate):
            raise PriorsamError(
                f"A batch of {chosen.batch_size} does not divide into {passes} passes. Change --batch-size."
            )
        progress = progress if team.leads else silent
        data = load_data(manifest, priors, chosen, root=root, cache=cache, progress=progress)
        run = Run(folder, _record(chosen, data, start))
        if existing:
            _require_same_inputs(existing, run.record)

        with _only_writer(folder) if team.leads else nullcontext():
            release_sam()
            keep_freed_memory()
            network = _initial_network(run.record, start, resuming=existing is not None)
            used = choose_precision(precision, team.device)
            if team.leads:
                log.info("Training on %s.", describe_device(team.device, used))
                run.save_record()
            try:
                history = Trainer(run, network, data, team, used == "bf16", compiled).fit(progress)
            except torch.OutOfMemoryError as error:
                raise PriorsamError("The GPU is out of memory. Raise --accumulate, or lower --batch-size.") from error
    best = history.rows[history.best]
    return TrainReport(history.step, int(best["step"]), best["val_miou"], best["val_loss"])


def _existing_run(folder: Path) -> Run | None:
    if not folder.exists() or (folder.is_dir() and all(entry.name.startswith(".") for entry in folder.iterdir())):
        return None
    if not (folder / RECORD).exists():
        raise PriorsamError(f"{folder} exists and is not a run. Choose a new or empty folder.")
    if (folder / WEIGHTS).exists() and not (folder / CHECKPOINT).exists():
        raise PriorsamError(f"{folder} has weights but no {CHECKPOINT}, so it cannot continue. Choose another --out.")
    # A run that failed before its first checkpoint holds nothing, so other settings may take its place.
    return Run.open(folder) if (folder / CHECKPOINT).exists() else None


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    try:
        with FileLock(folder / ".lock", blocking=False):
            yield
    except Timeout as error:
        raise PriorsamError(f"Another process is training {folder}. Stop it, or choose another --out.") from error


def _record(settings: TrainSettings, data: TrainingData, start: Run | None) -> RunRecord:
    layout, bands = settings.model_dump(include=ARCHITECTURE_SETTINGS), len(data.imagery.bands)
    if start and start.record.architecture.bands != bands:
        raise PriorsamError(
            f"{start.folder} reads {start.record.architecture.bands} bands, not {bands}. Set `bands` in the manifest."
        )
    return RunRecord(
        settings=settings,
        architecture=Architecture(len(data.classes), bands, size=layout.pop("crop"), **layout),
        classes=data.classes,
        imagery=data.imagery,
        priors=data.priors,
        data=data.identities,
        initial_weights=start.identity if start else None,
        seen=(*(start.record.seen if start else ()), *data.seen),
        versions={name: version(name) for name in ("priorsam", "torch", "timm")},
    )


def _require_same_inputs(existing: Run, new: RunRecord) -> None:
    old, remedy = existing.record, "Choose another --out, and add --init to start from these weights."
    if list(old.data.values()) != list(new.data.values()):
        changed = [key for key in old.data | new.data if old.data.get(key) != new.data.get(key)] or ["their order"]
        raise PriorsamError(
            f"The imagery, labels or classes have changed since {existing.folder} began ({changed[0]}). {remedy}"
        )

    def origins(record: RunRecord) -> dict[str, Any]:
        priors = {**record.priors.settings.model_dump(), "SAM weights": record.priors.weights} if record.priors else {}
        return {
            **priors,
            "initial weights": record.initial_weights,
            "scored classes": [c.name for c in record.classes if c.scored],
        }

    if different := differences(origins(old), origins(new)):
        raise PriorsamError(f"{existing.folder} was trained with {different}. {remedy}")


def _initial_network(record: RunRecord, start: Run | None, resuming: bool) -> PriorSamDBNet:
    torch.manual_seed(record.settings.seed)
    network = new_network(record.architecture, record.settings.pretrained and not start and not resuming)
    if start:
        weights, old_names = start.weights(), [land.name for land in start.record.classes]
        # Classes that keep their name keep their row of the head. New ones start fresh.
        for name, fresh in network.decoder.head.state_dict(prefix="decoder.head.").items():
            rows = zip(record.classes, fresh, strict=True)
            weights[name] = torch.stack(
                [weights[name][old_names.index(c.name)] if c.name in old_names else row for c, row in rows]
            )
        network.load_state_dict(weights)
    network.mean.copy_(torch.tensor(record.imagery.mean))
    network.std.copy_(torch.tensor(record.imagery.std))
    return network
