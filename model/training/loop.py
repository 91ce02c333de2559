"""The step loop."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.run import Run, Weights
from priorsam.model.scoring.metrics import scores_from
from priorsam.model.settings import TrainSettings
from priorsam.model.training import losses
from priorsam.model.training.checkpoint import History, Parts, load_checkpoint, save_checkpoint, snapshot
from priorsam.model.training.crops import PARTS, Crop, on_device
from priorsam.model.training.data import TrainingData
from priorsam.model.training.features import with_features
from priorsam.model.training.journal import Journal, sample_panels
from priorsam.model.training.loading import Loader
from priorsam.model.training.optimizer import make_optimizer, set_rate
from priorsam.model.training.team import Team
from priorsam.model.training.trust import learn_trust, smoothing_harms
from priorsam.pipeline.basics.devices import autocast, seed
from priorsam.pipeline.basics.progress import Progress, log
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.manifest import IGNORE

MIN_STEPS = 20  # between validations, since a tiny epoch would use up the patience before anything is learnt
CHECKPOINT_SECONDS = 300
LOSS_NAMES = ("cross_entropy", "object_loss", "boundary_loss")


class Trainer:
    def __init__(
        self, run: Run, network: PriorSamDBNet, data: TrainingData, team: Team, precision: str, compiled: bool
    ) -> None:
        self.run, self.data, self.team, self.settings = run, data, team, run.record.settings
        self.network = network.to(team.device)
        self.stepper: Any = team.wrap(self.network)
        if compiled:
            self.stepper.compile()
        self.autocast, self.scaler = (
            autocast(team.device, precision),
            torch.GradScaler(team.device.type, enabled=precision == "fp16"),
        )
        self.optimizer = make_optimizer(self.network, self.settings)
        self.class_weights = _class_weights(data.class_pixels, self.settings.class_balance).to(team.device)
        self.loader = Loader(self.settings.batch_size // (team.size * self.settings.accumulate), team.device)
        self.parts: Parts = {"network": self.network, "optimizer": self.optimizer, "scaler": self.scaler}
        self.best: bytes | None = None  # weights that have yet to be written
        self.panels: list[tuple[str, np.ndarray]] = []

        crops = len(data.training) * (PARTS**2 if run.record.architecture.frozen else 1)
        self.epoch_steps = crops / self.settings.batch_size
        self.steps = self._length(self.settings)

    def _length(self, settings: TrainSettings) -> int:
        return settings.steps or max(1, round(settings.epochs * self.epoch_steps))

    def resume(self, before: TrainSettings) -> History:
        """Load the checkpoint of a run that so far had the settings `before`."""
        history, self.best = load_checkpoint(self.run.folder, self.parts)
        if self.best is None and history.rows and history.rows[history.best]["step"] == history.step:
            self.best = Weights.of(self.network).contents
        if self.steps != (history.length or self._length(before)):
            if self.steps <= history.step:
                raise PriorsamError(
                    f"{self.run.folder} has taken {history.step} steps, so it cannot end at {self.steps}. "
                    "Give more steps or epochs, or another --out."
                )
            history.patient_from = max(len(history.rows) - 1, 0)
        history.length = self.steps
        return history

    def has_ended(self, history: History) -> bool:
        waited = len(history.rows) - max(history.best, history.patient_from)
        return history.step >= self.steps or waited > self.settings.patience

    def fit(self, history: History, journal: Journal | None, progress: Progress) -> None:
        """Only the leader has a journal."""
        if self.run.record.architecture.frozen:
            self.data = with_features(self.data, self.network, self.autocast, str(self.run.record.precision), progress)
        if journal and history.rows:  # in case the run died between its checkpoint and these files
            _publish(journal, history.rows, self.best, [])
        batches, self.best = self.loader.batches(self.data.training, self._crop_numbers(history.step)), None
        validate_every, save_every = (max(round(n), MIN_STEPS) for n in (self.epoch_steps, self.steps / 10))
        progress("Training", history.step, self.steps)
        with ThreadPoolExecutor(1) as writer:
            saving, saved = writer.submit(lambda: None), time.monotonic()
            while not self.has_ended(history):
                history.pending_losses.append(self._step(history.step, batches))
                history.step += 1
                if history.step % validate_every == 0 or history.step == self.steps:
                    self._review(history)
                is_due = history.step % save_every == 0 or time.monotonic() - saved > CHECKPOINT_SECONDS
                if journal and (is_due or self.has_ended(history)):
                    saving.result()
                    saving, saved = writer.submit(self._saver(history, journal)), time.monotonic()
                progress("Training", history.step, self.steps)
            saving.result()
        if history.step < self.steps:
            log.info("Stopped early: no better in %d validations.", self.settings.patience)
        if journal and (self._votes or self.settings.smoothing):
            self._learn_trust()

    @property
    def _votes(self) -> bool:
        return self.settings.voting and self.network.priors is not None

    def _learn_trust(self) -> None:
        self.network.load_state_dict(self.run.weights().tensors())
        evidence = self.data.validation, self._logits, self.data.classes
        trust = learn_trust(*evidence) if self._votes else ()
        smooths = self.settings.smoothing and not smoothing_harms(*evidence, trust, self.network)
        if (trust, smooths) != (self.run.record.trust, self.run.record.smooths):
            self.run.record = self.run.record.model_copy(update={"trust": trust, "smooths": smooths})
            self.run.save_record()
        if trust:
            weights = (f"{land.name} {weight:g}" for land, weight in zip(self.data.classes, trust, strict=True))
            log.info("The weight of an object's vote: %s.", ", ".join(weights))
        if self.settings.smoothing and not smooths:
            log.info("Maps will not be smoothed, since the validation labels do not follow the image's edges.")

    def _step(self, step: int, batches: Iterator[Crop]) -> list[float]:
        settings = self.settings
        seed(int(np.random.SeedSequence([settings.seed, step, self.team.rank]).generate_state(1)[0]), self.team.device)
        set_rate(self.optimizer, settings, step, self.steps)
        self.network.train()
        self.optimizer.zero_grad()
        sums = torch.zeros(len(LOSS_NAMES), device=self.team.device)
        for remaining in reversed(range(settings.accumulate)):
            with self.stepper.no_sync() if remaining and self.team.size > 1 else nullcontext():
                terms = self._losses(on_device(next(batches), self.team.device)) / settings.accumulate
                loss = terms[0] + settings.object_loss * terms[1] + settings.boundary_loss * terms[2]
                self.scaler.scale(loss).backward()
            sums += terms.detach()

        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), settings.clip or float("inf"))
        *means, norm = (self.team.total(torch.cat([sums, norm[None]])) / self.team.size).tolist()
        # In fp16 a gradient overflows now and then. The scaler then skips the step, and scales the next one less.
        self._require_finite(means if self.scaler.is_enabled() else [*means, norm], step + 1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return means

    def _losses(self, crop: Crop) -> Tensor:
        shown = torch.rand(len(crop.image), 1, 1, device=crop.image.device) >= self.settings.prior_dropout
        with self.autocast:
            logits = self.stepper(crop.image, crop.sgo * shown, crop.sgb & shown, *crop[4:])
        entropy = losses.cross_entropy(logits, crop.label, self.class_weights)
        weights = self.settings.object_loss, self.settings.boundary_loss
        if self.network.priors is None or not any(weights):
            return F.pad(entropy[None], (0, 2))
        arguments = logits.softmax(1), crop.sgo, crop.sgb
        return torch.stack([entropy, losses.object_loss(*arguments), losses.boundary_loss(*arguments)])

    def _review(self, history: History) -> None:
        """Validate, and note whether the weights are the best so far."""
        row = {"step": history.step, "epoch": history.step / self.epoch_steps}
        row |= dict(zip(LOSS_NAMES, np.mean(history.pending_losses, axis=0).tolist(), strict=True)) | self.validate()
        self._require_finite([row["val_loss"]], history.step)
        history.rows.append(row)
        history.pending_losses = []
        column, sign = {"miou": ("val_miou", 1), "loss": ("val_loss", -1), "last": ("step", 1)}[self.settings.select]
        history.best = int(np.argmax([sign * row[column] for row in history.rows]))
        if self.team.leads:
            if improved := history.best == len(history.rows) - 1:
                self.best, self.panels = (
                    Weights.of(self.network).contents,
                    sample_panels(self.run, self.data.validation, self._logits),
                )
            figures = "loss {cross_entropy:.3f}, validation loss {val_loss:.3f}, mIoU {val_miou:.3f}".format(**row)
            log.info(
                "Step %d of %d: %s%s", history.step, self.steps, figures, " (best)" * (improved and column != "step")
            )

    def _saver(self, history: History, journal: Journal) -> Callable[[], None]:
        """Takes its copies now, and writes them when it is called."""
        best, self.best, panels = self.best, None, self.panels
        if best:
            history.weights = [*history.weights[-1:], Weights(best).identity]
        is_current = bool(history.rows) and history.rows[history.best]["step"] == history.step
        state = snapshot(self.parts, history, None if is_current else best)

        def save() -> None:
            save_checkpoint(self.run.folder, state)
            _publish(journal, state["history"]["rows"], best, panels)

        return save

    def validate(self) -> dict[str, float]:
        """Each crop is scored by one process. None is repeated to even out the shares."""
        self.team.share_statistics(self.network)
        classes, device = len(self.data.classes), self.team.device
        confusion, entropy = torch.zeros(classes**2, dtype=torch.long, device=device), torch.zeros((), device=device)
        share = range(self.team.rank, len(self.data.validation), self.team.size)
        for crop in self.loader.batches(self.data.validation, share):
            crop = on_device(crop, device)
            logits = self._logits(crop)
            entropy += F.cross_entropy(logits, crop.label, ignore_index=IGNORE, reduction="sum")
            confusion += (crop.label * classes + logits.argmax(1))[crop.label != IGNORE].bincount(minlength=classes**2)
        matrix = self.team.total(confusion).view(classes, classes).cpu().numpy()
        scores = scores_from(matrix, self.data.classes)
        return {
            "val_loss": self.team.total(entropy).item() / int(matrix.sum()),
            "val_miou": scores.miou,
            "val_oa": scores.oa,
        }

    @torch.no_grad()
    def _logits(self, crop: Crop) -> Tensor:
        crop = on_device(crop, self.team.device)
        with self.autocast:
            return self.network.eval()(crop.image, crop.sgo, crop.sgb, *crop[4:])

    def _crop_numbers(self, first_step: int) -> range:
        size = self.settings.batch_size
        return range(first_step * size + self.team.rank, self.steps * size, self.team.size)

    def _require_finite(self, figures: list[float], step: int) -> None:
        if not np.isfinite(figures).all():
            raise PriorsamError(
                f"The loss is not finite at step {step}. {self.run.folder} keeps its last good checkpoint. "
                "Train a new run with a lower --learning-rate."
            )


def _publish(
    journal: Journal, rows: list[dict[str, float]], best: bytes | None, panels: list[tuple[str, np.ndarray]]
) -> None:
    """Doing so twice is harmless."""
    if best:
        journal.write_best(best, panels)
    if rows:
        journal.write_metrics(rows)


def _class_weights(pixels: np.ndarray, balance: float) -> Tensor:
    """They average 1 over the pixels. Classes rarer than 1% get no more weight than that."""
    shares = pixels / pixels.sum()
    weights = np.maximum(shares, 0.01) ** -balance
    return torch.tensor(weights / (weights @ shares), dtype=torch.float32)
