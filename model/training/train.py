"""Starting a run, or continuing one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from priorsam.flags import Device, Location, Precision
from priorsam.model.network.dbnet import Architecture, PriorSamDBNet
from priorsam.model.network.vit import VitEncoder
from priorsam.model.run import RECORD, WEIGHTS, Run, RunRecord, Weights
from priorsam.model.settings import TrainSettings, choose_settings
from priorsam.model.training.checkpoint import CHECKPOINT
from priorsam.model.training.continuing import block_keys, continued, require_same_settings
from priorsam.model.training.data import TrainingData, load_data
from priorsam.model.training.journal import Journal
from priorsam.model.training.loop import Trainer
from priorsam.model.training.team import join_team
from priorsam.model.weights import check_backbone, new_network
from priorsam.pipeline.basics.devices import choose_device, choose_precision, describe_device, keep_freed_memory
from priorsam.pipeline.basics.files import absolute, is_free, redact
from priorsam.pipeline.basics.progress import Progress, log, silent
from priorsam.pipeline.basics.settings import differences, read_toml
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.tile import release_sam
from priorsam.pipeline.scenes.ground import require_unseen

ARCHITECTURE_SETTINGS = {"backbone", "fusion", "ssp", "object_pooling", "object_edges", "width", "crop"}
HEADS = ("decoder.head.", "decoder.direct.")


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
    overwrite: bool = False,
    progress: Progress = silent,
    **settings: Any,
) -> TrainReport:
    """Train into the folder `out`, or continue the run that is there.

    `settings` are the fields of `TrainSettings`, and override those in the TOML file `config`. An existing run
    supplies whatever is left out. `init` is a run whose weights to start from.
    """
    folder = Path(out)
    existing = _existing_run(folder)
    # A run that failed before its first checkpoint holds nothing, so other settings may take its place.
    resumed = existing if (folder / CHECKPOINT).exists() else None
    if existing:
        init = init or (None if resumed else existing.record.initial_run)
        priors = priors or _local_store(existing.record)
    start = Run.open(init) if init else None
    initial = start.weights() if start else None
    inherited = start.record.settings.model_dump(include=ARCHITECTURE_SETTINGS) if start else {}
    stated = (read_toml(absolute(config)) if config else {}, config), (settings, "Training settings")
    chosen = choose_settings(inherited, existing.record.settings if existing else None, *stated)
    if different := differences(inherited, {key: getattr(chosen, key) for key in inherited}):
        raise PriorsamError(f"{init} has {different}. Starting from a run keeps its architecture.")
    check_backbone(chosen.backbone, chosen.pretrained and not start and not resumed)
    if resumed:
        require_same_settings(resumed, chosen)
    if priors and chosen.fusion == "none":
        log.info("With --fusion none, the priors in %s are not read.", redact(priors))

    with join_team(choose_device(device)) as team:
        if chosen.batch_size % (passes := team.size * chosen.accumulate):
            raise PriorsamError(
                f"A batch of {chosen.batch_size} does not divide into {passes} passes. Change --batch-size."
            )
        progress = progress if team.leads else silent
        keys = block_keys(resumed.record) if resumed else ()
        data = load_data(manifest, priors, chosen, root=root, cache=cache, block_keys=keys, progress=progress)
        if start and not resumed:
            require_unseen(data.scenes, start.record.seen, start.folder)
        before = resumed.record if resumed else None
        used = choose_precision(
            ((before and before.precision) or precision) if precision == "auto" else precision, team.device
        )
        record = _record(chosen, data, start, initial, used)
        run = Run(folder, continued(resumed, record, data) if resumed else record)

        with _only_writer(folder, existing) if team.leads else nullcontext():
            release_sam()
            keep_freed_memory()
            network = _initial_network(run.record, start, initial, resuming=resumed is not None)
            trainer = Trainer(run, network, data, team, used == "bf16", compiled)
            history = trainer.resume((before or record).settings)
            journal = Journal(run, history, overwrite) if team.leads else None
            if before and trainer.has_ended(history):
                if precision != "auto" and before.precision not in (None, used):
                    raise PriorsamError(
                        f"{folder} was trained with the precision {before.precision}. Choose another --out."
                    )
            elif team.leads:
                log.info("Training on %s.", describe_device(team.device, used))
                run.save_record()
            try:
                trainer.fit(history, journal, progress)
            except torch.OutOfMemoryError as error:
                raise PriorsamError(
                    "The GPU is out of memory. Run the command again with a higher --accumulate."
                ) from error
    best = history.rows[history.best]
    return TrainReport(history.step, int(best["step"]), best["val_miou"], best["val_loss"])


def _existing_run(folder: Path) -> Run | None:
    if is_free(str(folder)):
        return None
    if not (folder / RECORD).exists():
        raise PriorsamError(f"{folder} exists and is not a run. Choose a new or empty folder.")
    if (folder / WEIGHTS).exists() and not (folder / CHECKPOINT).exists():
        raise PriorsamError(f"{folder} has weights but no {CHECKPOINT}, so it cannot continue. Choose another --out.")
    return Run.open(folder)


def _local_store(record: RunRecord) -> str | None:
    """A run from elsewhere must not make us contact the hosts that it names."""
    return record.priors.store if record.priors and Path(record.priors.store).is_dir() else None


@contextmanager
def _only_writer(folder: Path, expected: Run | None) -> Iterator[None]:
    refusal = PriorsamError(f"Another process is training {folder}. Stop it, or choose another --out.")
    try:
        with FileLock(folder / ".lock", blocking=False):
            now = _existing_run(folder)  # one may have come and gone while the data were staged
            if (now and now.record) != (expected and expected.record):
                raise refusal
            yield
    except Timeout as error:
        raise refusal from error


def _record(
    settings: TrainSettings, data: TrainingData, start: Run | None, initial: Weights | None, precision: str
) -> RunRecord:
    layout, bands = settings.model_dump(include=ARCHITECTURE_SETTINGS), len(data.imagery.mean)
    if start and start.record.architecture.bands != bands:
        raise PriorsamError(
            f"{start.folder} reads {start.record.architecture.bands} bands, not {bands}. Set `bands` in the manifest."
        )
    colours = (0, 1, 2) if len(data.imagery.bands) >= 3 else (0, 0, 0)
    return RunRecord(
        settings=settings,
        architecture=Architecture(
            len(data.classes),
            bands,
            size=layout.pop("crop"),
            colours=colours,
            frozen=settings.recipe == "frozen",
            **layout,
        ),
        classes=data.classes,
        imagery=data.imagery,
        priors=data.priors,
        data=data.identities,
        initial_weights=initial.identity if initial else None,
        initial_run=absolute(start.folder) if start else None,
        precision=precision,
        block_keys=data.block_keys,
        seen=(*(start.record.seen if start else ()), *data.seen),
        versions={name: version(name) for name in ("priorsam", "torch", "timm")},
    )


def _initial_network(record: RunRecord, start: Run | None, initial: Weights | None, resuming: bool) -> PriorSamDBNet:
    torch.manual_seed(record.settings.seed)
    network = new_network(record.architecture, record.settings.pretrained and not start and not resuming)
    if start and initial:
        weights, old_names = initial.tensors(), [land.name for land in start.record.classes]
        # Classes that keep their name keep their row of the head. New ones start fresh.
        heads = {name: tensor for name, tensor in network.state_dict().items() if name.startswith(HEADS)}
        for name, fresh in heads.items():
            rows = zip(record.classes, fresh, strict=True)
            weights[name] = torch.stack(
                [weights[name][old_names.index(c.name)] if c.name in old_names else row for c, row in rows]
            )
        network.load_state_dict(weights)
    network.mean.copy_(torch.tensor(record.imagery.mean))
    network.std.copy_(torch.tensor(record.imagery.std))
    if isinstance(encoder := network.encoder, VitEncoder):
        mean, std = network.mean[encoder.colours], network.std[encoder.colours]
        is_bytes = record.imagery.dtype == "uint8"
        encoder.set_range(*(0 * mean, 0 * mean + 255) if is_bytes else (mean - 2 * std, mean + 2.5 * std))
    return network
