"""One round of training on sparse labels. The round before it stays in the run's folder."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from priorsam.model.network.vit import VitEncoder
from priorsam.model.run import RECORD, WEIGHTS, Click, ClickRecord, Run, RunRecord, TokenRecord, Weights
from priorsam.model.training.clicks.advice import advice, checked_record
from priorsam.model.training.clicks.evidence import Gatherer
from priorsam.model.training.clicks.fitting import Classifier
from priorsam.model.training.clicks.folds import folds_of
from priorsam.model.training.clicks.samples import Sample, read_samples
from priorsam.model.training.data import CheckedScenes, check_scenes, priors_for
from priorsam.model.training.staging import moments_of
from priorsam.model.training.starting import Request, TrainReport, initial_network, new_record, only_writer
from priorsam.pipeline.basics.devices import choose_precision, describe_device
from priorsam.pipeline.basics.files import digest, replacing, write_bytes
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.basics.tables import Part
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Window

ROUNDS = "rounds"
SAMPLED_SCENES, SAMPLED_WINDOWS = 32, 128  # for the bands' statistics


@dataclass(frozen=True)
class ClickReport(TrainReport):
    """The figures of validation are those of cross-validation."""

    fit: ClickRecord

    def parts(self) -> list[Part]:
        return advice(self.folder, self.fit)


def train_round(request: Request, device: torch.device) -> ClickReport:
    settings, folder, progress = request.settings, request.folder, request.progress
    before = request.existing.record if request.existing and (folder / WEIGHTS).exists() else None
    if before and not before.fit:
        raise PriorsamError(f"{folder} was not trained on sparse labels. Choose another --out.")
    checked = check_scenes(request.source, request.manifest, progress)
    samples = read_samples(checked.scenes, request.manifest, request.source.label, progress)
    priors, prior_record = priors_for(request.source, checked.scenes, request.priors, settings, progress)
    precision = choose_precision(request.precision, device)
    record = new_record(
        settings,
        request.manifest.classes,
        checked.imagery(request.manifest, _moments(checked)),
        [
            checked.grounds[i].model_copy(update={"split": "train"})
            for i in sorted({sample.scene for sample in samples})
        ],
        request.start,
        linear=True,
        priors=prior_record,
        precision=precision,
        data={
            "labels": digest(samples),
            "imagery": digest((s.key, s.area_identity, s.extras_identity) for s in checked.scenes),
        },
        smooths=settings.smoothing,
        clicks=_clicks(samples, checked, request, before),
    )
    with only_writer(folder, request.existing):
        network = initial_network(record, request.start, pretrained=True)
        encoder = network.encoder
        assert isinstance(encoder, VitEncoder)
        request.cache.mkdir(parents=True, exist_ok=True)
        tokens = TokenRecord(prefix=(request.cache / encoder.identity()).as_posix(), channels=encoder.width)
        record = record.model_copy(update={"tokens": tokens})
        if before and before.fit and _is_whole(before, request) and _inputs(before) == _inputs(record):
            log.info("The labels are those of round %d, so the run stays as it is.", before.fit.round)
            return _report(request, before.fit)

        log.info("Training on %s.", describe_device(device, precision))
        evidence = Gatherer(network.to(device), record, checked, priors).gather(samples, progress)
        classifier = Classifier(network.cpu().requires_grad_(False), evidence, samples, bool(request.start))
        fit = classifier.cross_validate(folds_of(samples, evidence.objects, settings.seed), settings.voting)
        classifier.fit(fit.regularisation)
        weights, number = Weights.of(network), before.fit.round + 1 if before and before.fit else 1
        checks = checked_record(fit, samples, record.classes, number, weights.identity)
        if before:
            _keep_round(request, number - 1)
        run = Run(
            folder,
            record.model_copy(update={"fit": checks, "trust": (fit.trust,) * len(record.classes) if priors else ()}),
        )
        if not before:
            run.save_record()  # so that the folder is a run, whenever this is stopped
        write_bytes(str(folder / WEIGHTS), weights.contents, durable=True)
        run.save_record()
    return _report(request, checks)


def _report(request: Request, fit: ClickRecord) -> ClickReport:
    return ClickReport(0, 0, fit.miou, fit.loss, request.folder, fit)


def _inputs(record: RunRecord) -> object:
    return record.model_dump(exclude={"fit", "trust", "versions"})


def _is_whole(before: RunRecord, request: Request) -> bool:
    return before.fit is not None and Weights((request.folder / WEIGHTS).read_bytes()).identity == before.fit.weights


def _moments(checked: CheckedScenes) -> np.ndarray:
    """From a sample that does not depend on the labels, so that the tokens of one round serve the next."""
    chosen = list(zip(checked.scenes, checked.bands, strict=True))[:: -(-len(checked.scenes) // SAMPLED_SCENES)]
    moments = 0 * moments_of(*chosen[0][0].inputs(Window(0, 0, 1, 1), chosen[0][1]))
    for scene, bands in chosen:
        reads = (scene.inputs(window, bands) for window in scene.imagery.scattered_windows())
        for pixels, valid in islice((read for read in reads if read[1].any()), SAMPLED_WINDOWS // len(chosen)):
            moments += moments_of(pixels[:, ::3, ::3], valid[::3, ::3])
    return moments


def _clicks(
    samples: Sequence[Sample], checked: CheckedScenes, request: Request, before: RunRecord | None
) -> dict[str, list[Click]]:
    """A click that the last round did not have, or had as another class, is a correction."""
    old = {
        (key, *click[:2], before.classes[click.land].name): click.corrects
        for key, own in (before.clicks.items() if before else ())
        for click in own
        if before
    }
    clicks = defaultdict(list)
    for scene, row, column, land, *_ in (sample for sample in samples if sample.is_click):
        place = checked.scenes[scene].key, int(row), int(column)
        clicks[place[0]].append(
            Click(*place[1:], land, old.get((*place, request.manifest.classes[land].name), bool(before)))
        )
    return clicks


def _keep_round(request: Request, number: int) -> None:
    """As a run of its own. The record comes last, and shows the copy to be whole."""
    kept = request.folder / ROUNDS / str(number)
    for name in (WEIGHTS, RECORD) if not (kept / RECORD).exists() else ():
        with replacing(kept / name, durable=True) as partial:
            shutil.copyfile(request.folder / name, partial)
    log.info("Round %d is kept as %s.", number, kept)
