"""What a run writes for people to read: metrics, curves and sample predictions."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.tensorboard import SummaryWriter

from priorsam.model.run import Run
from priorsam.model.training.crops import Crop, ValidationCrops
from priorsam.pipeline.files import replacing
from priorsam.pipeline.pictures import class_palette, object_picture, save_figure, save_panels
from priorsam.pipeline.scenes.bands import to_rgb

SAMPLES = 3


def write_journal(folder: Path, rows: list[dict[str, float]]) -> None:
    """Written whole from the history, so a resumed run has no repeated or missing rows."""
    with replacing(folder / "metrics.csv") as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)

    step = int(rows[-1]["step"])
    with SummaryWriter(str(folder / "tensorboard"), purge_step=step) as board:
        for name in rows[-1].keys() - {"step"}:
            board.add_scalar(name, rows[-1][name], step)

    figure = Figure((9, 3.5), layout="constrained")
    for axes, names in zip(figure.subplots(1, 2), (("cross_entropy", "val_loss"), ("val_miou", "val_oa")), strict=True):
        for name in names:
            axes.plot([row["step"] for row in rows], [row[name] for row in rows], marker=".", label=name)
        axes.set_xlabel("step")
        axes.legend()
    save_figure(folder / "curves.png", figure)


def draw_samples(run: Run, crops: ValidationCrops, logits_of: Callable[[Crop], Tensor]) -> None:
    labelled = np.array([cell.labelled for cell in crops.cells])
    fuller = np.flatnonzero(labelled >= np.median(labelled))
    batch = default_collate([crops[i] for i in fuller[np.unique(np.linspace(0, len(fuller) - 1, SAMPLES, dtype=int))]])
    imagery, palette = run.record.imagery, class_palette(run.record.classes)
    shown = [0, 1, 2] if len(imagery.bands) >= 3 else [0, 0, 0]
    spread = [[imagery.mean[band] + sign * 2 * imagery.std[band] for sign in (-1, 1)] for band in shown]
    panels = []
    for image, label, sgo, _, predicted in zip(*batch, logits_of(batch).argmax(1).cpu(), strict=True):
        panels += [
            (
                "image",
                to_rgb(image[shown].numpy(), np.ones(label.shape, bool), None if imagery.dtype == "uint8" else spread),
            ),
            ("SGO", object_picture(sgo.numpy())),
            ("prediction", palette[predicted.numpy()]),
            ("truth", palette[label.numpy()]),
        ]
    save_panels(run.folder / "samples.png", panels, 4, run.record.classes)
