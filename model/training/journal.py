"""What a run writes with a checkpoint: the best weights, metrics, curves and sample predictions."""

import csv
import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.data import default_collate

from priorsam.model.run import WEIGHTS, Run
from priorsam.model.training.checkpoint import History
from priorsam.model.training.crops import Crop, ValidationCrops
from priorsam.pipeline.basics.files import write_bytes
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.outputs.output import CHANGED, Origin, Output
from priorsam.pipeline.outputs.pictures import claim_picture, class_palette, object_picture, save_figure, save_panels
from priorsam.pipeline.scenes.bands import to_rgb

SAMPLES = 3


class Journal:
    """Refuses at once to continue a run whose files hold a user's edits."""

    def __init__(self, run: Run, history: History, overwrite: bool) -> None:
        self.run, self.metrics = run, run.folder / "metrics.csv"
        self.curves, self.samples = (
            claim_picture(run.folder / name, Origin(), overwrite) for name in ("curves.png", "samples.png")
        )
        self.written = _contents(self.metrics)
        self.logged = max(self.written.count(b"\n") - 2, 0)
        if not overwrite and self.written not in (_table(history.rows[:n]) for n in range(len(history.rows) + 1)):
            raise _changed(self.metrics)
        if (path := run.folder / WEIGHTS).exists():
            identity = run.weights().identity
            history.weights = history.weights or [identity]  # release 0.1.0 kept none
            if identity not in history.weights and not overwrite:
                raise _changed(path)

    def write_best(self, weights: bytes, panels: list[tuple[str, np.ndarray]]) -> None:
        write_bytes(str(self.run.folder / WEIGHTS), weights, durable=True)
        with _unless_edited():
            if panels:
                save_panels(self.samples, panels, 4, self.run.record.classes)

    def write_metrics(self, rows: list[dict[str, float]]) -> None:
        """Written whole from the history, so a resumed run has no repeated or missing rows."""
        with _unless_edited():
            if _contents(self.metrics) not in (b"", self.written):
                raise _changed(self.metrics)
            write_bytes(str(self.metrics), table := _table(rows))
            self.written = table
        for row in rows[self.logged :]:
            _write_events(self.run.folder / "tensorboard", row)
        self.logged = len(rows)
        with _unless_edited():
            _draw_curves(self.curves, rows)


@contextmanager
def _unless_edited() -> Iterator[None]:
    """A file that is edited during training stays as it is, and is no reason to stop."""
    try:
        yield
    except PriorsamError as error:
        log.warning("%s", error)


def _changed(path: Path) -> PriorsamError:
    return PriorsamError(f"{path} {CHANGED}, or replace it with --overwrite.")


def _contents(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _table(rows: list[dict[str, float]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([*rows[:1], *(row.values() for row in rows)])
    return text.getvalue().encode()


def _write_events(folder: Path, row: dict[str, float]) -> None:
    """A whole file for each validation. TensorBoard's own writer fails in a thread, and leaves half a record."""
    values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "step"]
    event = Event(wall_time=time.time(), step=(step := int(row["step"])), summary=Summary(value=values))
    RecordWriter(records := io.BytesIO()).write(event.SerializeToString())
    write_bytes(str(folder / f"events.out.tfevents.step.{step:09}"), records.getvalue())


def _draw_curves(output: Output, rows: list[dict[str, float]]) -> None:
    figure = Figure((9, 3.5), layout="constrained")
    for axes, names in zip(figure.subplots(1, 2), (("cross_entropy", "val_loss"), ("val_miou", "val_oa")), strict=True):
        for name in names:
            axes.plot([row["step"] for row in rows], [row[name] for row in rows], marker=".", label=name)
        axes.set_xlabel("step")
        axes.legend()
    save_figure(output, figure)


def sample_panels(
    run: Run, crops: ValidationCrops, logits_of: Callable[[Crop], Tensor]
) -> list[tuple[str, np.ndarray]]:
    labelled = np.array([cell.labelled for cell in crops.cells])
    fuller = np.flatnonzero(labelled >= np.median(labelled))
    batch = default_collate([crops[i] for i in fuller[np.unique(np.linspace(0, len(fuller) - 1, SAMPLES, dtype=int))]])
    imagery, palette = run.record.imagery, class_palette(run.record.classes)
    shown = [0, 1, 2] if len(imagery.bands) >= 3 else [0, 0, 0]
    spread = [[imagery.mean[band] + sign * 2 * imagery.std[band] for sign in (-1, 1)] for band in shown]
    panels = []
    for image, label, sgo, predicted in zip(*batch[:3], logits_of(batch).argmax(1).cpu(), strict=True):
        panels += [
            (
                "image",
                to_rgb(image[shown].numpy(), np.ones(label.shape, bool), None if imagery.dtype == "uint8" else spread),
            ),
            ("SGO", object_picture(sgo.numpy())),
            ("prediction", palette[predicted.numpy()]),
            ("truth", palette[label.numpy()]),
        ]
    return panels
