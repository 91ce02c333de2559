"""What training in steps and fitting clicks both begin with: the folder, the record and the first weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from priorsam.flags import Location
from priorsam.model.network.architecture import SPREAD_DEPTHS, Architecture
from priorsam.model.network.dbnet import HEADS, PriorSamDBNet
from priorsam.model.network.vit import VitEncoder
from priorsam.model.run import RECORD, ImageryRecord, Run, RunRecord, Weights
from priorsam.model.settings import TrainSettings
from priorsam.model.weights import new_network
from priorsam.pipeline.basics.devices import seed
from priorsam.pipeline.basics.files import absolute, is_free
from priorsam.pipeline.basics.progress import Progress, log
from priorsam.pipeline.basics.tables import Part, Picture, Shown
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.manifest import LandClass, Manifest, name_key
from priorsam.pipeline.scenes.ground import Ground
from priorsam.pipeline.scenes.source import Source

ARCHITECTURE_SETTINGS = {"backbone", "fusion", "ssp", "object_pooling", "object_edges", "width", "crop"}


@dataclass(frozen=True)
class TrainReport(Shown):
    steps: int
    best_step: int
    val_miou: float
    val_loss: float
    folder: Path = field(compare=False)

    def parts(self) -> list[Part]:
        return [f"{self.folder}: validation mIoU {self.val_miou:.3f} at step {self.best_step} of {self.steps}."]

    def pictures(self) -> list[Picture]:
        return list(map(Picture.read, sorted(self.folder.glob("*.png"))))


@dataclass(frozen=True)
class Start:
    """The run that `--init` names."""

    run: Run
    weights: Weights


@dataclass(frozen=True)
class Request:
    """What `train` was asked, once its settings are settled."""

    source: Source
    manifest: Manifest
    folder: Path
    existing: Run | None
    settings: TrainSettings
    priors: Location | None
    start: Start | None
    cache: Path
    precision: str
    progress: Progress


def existing_run(folder: Path) -> Run | None:
    if is_free(str(folder)):
        return None
    if not (folder / RECORD).exists():
        raise PriorsamError(f"{folder} exists and is not a run. Choose a new or empty folder.")
    return Run.open(folder)


@contextmanager
def only_writer(folder: Path, expected: Run | None) -> Iterator[None]:
    refusal = PriorsamError(f"Another process is training {folder}. Stop it, or choose another --out.")
    try:
        with FileLock(folder / ".lock", blocking=False):
            now = existing_run(folder)  # one may have come and gone while the data were staged
            if (now and now.record) != (expected and expected.record):
                raise refusal
            yield
    except Timeout as error:
        raise refusal from error


def new_record(
    settings: TrainSettings,
    classes: Sequence[LandClass],
    imagery: ImageryRecord,
    seen: Sequence[Ground],
    start: Start | None,
    *,
    linear: bool = False,
    **others: Any,
) -> RunRecord:
    layout, bands = settings.model_dump(include=ARCHITECTURE_SETTINGS), len(imagery.mean)
    if start and (theirs := start.run.record.architecture.bands) != bands:
        raise PriorsamError(f"{start.run.folder} reads {theirs} bands, not {bands}. Set `bands` in the manifest.")
    layout |= {"size": layout.pop("crop"), "colours": (0, 1, 2) if len(imagery.bands) >= 3 else (0, 0, 0)}
    frozen = settings.recipe == "frozen"
    if start:
        layout["depths"] = start.run.record.architecture.depths
    elif frozen and not linear:
        layout["depths"] = SPREAD_DEPTHS
    return RunRecord(
        settings=settings,
        architecture=Architecture(len(classes), bands, frozen=frozen, linear=linear, **layout),
        classes=tuple(classes),
        imagery=imagery,
        initial_weights=start.weights.identity if start else None,
        initial_run=absolute(start.run.folder) if start else None,
        seen=(*(start.run.record.seen if start else ()), *seen),
        versions={name: version(name) for name in ("priorsam", "torch", "timm")},
        **others,
    )


def initial_network(record: RunRecord, start: Start | None, pretrained: bool) -> PriorSamDBNet:
    seed(record.settings.seed, torch.device("cpu"))
    network = new_network(record.architecture, pretrained and record.settings.pretrained and not start)
    if start:
        _inherit(network, record, start)
    network.mean.copy_(torch.tensor(record.imagery.mean))
    network.std.copy_(torch.tensor(record.imagery.std))
    if isinstance(encoder := network.encoder, VitEncoder):
        mean, std = network.mean[encoder.colours], network.std[encoder.colours]
        is_bytes = record.imagery.dtype == "uint8"
        encoder.set_range(*(0 * mean, 0 * mean + 255) if is_bytes else (mean - 2 * std, mean + 2.5 * std))
    return network


def _inherit(network: PriorSamDBNet, record: RunRecord, start: Start) -> None:
    """Classes that keep their name keep their row of the head. New ones start fresh, as does what clicks never had."""
    old = {name_key(land.name): i for i, land in enumerate(start.run.record.classes)}
    rows = [old.get(name_key(land.name)) for land in record.classes]
    theirs, weights = start.weights.tensors(), network.state_dict()
    for name in weights.keys() & theirs.keys():
        if name.startswith(HEADS):
            fresh = weights[name] * (not record.architecture.linear)
            theirs[name] = torch.stack([fresh[new] if i is None else theirs[name][i] for new, i in enumerate(rows)])
        weights[name] = theirs[name]
    network.load_state_dict(weights)
    names = {
        "matches": [land.name for land, i in zip(record.classes, rows, strict=True) if i is not None],
        "starts fresh with": [land.name for land, i in zip(record.classes, rows, strict=True) if i is None],
        "drops": [land.name for i, land in enumerate(start.run.record.classes) if i not in rows],
    }
    said = [f"{verb} {', '.join(each) or 'no class'}" for verb, each in names.items() if each or verb == "matches"]
    log.info("--init %s %s.", start.run.folder, "; ".join(said))
