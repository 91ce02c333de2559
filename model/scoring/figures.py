"""The pictures of an evaluation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.manifests.manifest import LandClass
from priorsam.pipeline.outputs.output import Output
from priorsam.pipeline.outputs.pictures import (
    class_palette,
    emboldened,
    literal,
    save_figure,
    save_panels,
    window_picture,
)
from priorsam.pipeline.scenes.scene import Scene

SHOWN = 3  # blocks at each end
MAX_ANNOTATED = 20  # classes


def draw_confusion(output: Output, confusion: np.ndarray, classes: Sequence[LandClass]) -> None:
    from matplotlib.figure import Figure

    shares, names = confusion / np.maximum(confusion.sum(1, keepdims=True), 1), [literal(land.name) for land in classes]
    side = 3 + 0.45 * min(len(classes), 40)
    figure = Figure((side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true", title="Per cent of each true class")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    for (row, column), share in np.ndenumerate(shares) if len(classes) <= MAX_ANNOTATED else ():
        axes.text(
            column, row, f"{100 * share:.0f}", ha="center", va="center", color="white" if share > 0.5 else "black"
        )
    save_figure(output, figure)


class _Block(NamedTuple):
    accuracy: float
    labelled: int
    scene: Scene
    window: Window
    predicted: np.ndarray
    truth: np.ndarray


class Extremes:
    """Keeps the most and the least accurate blocks as they go by. A sliver, or one class alone, shows little."""

    def __init__(self, classes: Sequence[LandClass], sparse: bool) -> None:
        self.classes, self.sparse, self.kept = classes, sparse, {"best": list[_Block](), "worst": list[_Block]()}

    def offer(
        self, confusion: np.ndarray, scene: Scene, window: Window, predicted: np.ndarray, truth: np.ndarray
    ) -> None:
        if not (labelled := int(confusion.sum())):
            return
        block = _Block(confusion.trace() / labelled, labelled, scene, window, predicted, truth)
        is_plain = confusion.sum(1).max() > 0.95 * labelled
        for (end, kept), sign in zip(self.kept.items(), (-1, 1), strict=True):
            if not (end == "best" and is_plain and len(kept) == SHOWN):
                kept.append(block)
            most = max(each.labelled for each in kept)
            self.kept[end] = sorted(kept, key=lambda b: (b.labelled < most / 10, sign * b.accuracy))[:SHOWN]

    def draw(self, output: Output, end: str) -> None:
        palette, panels = class_palette(self.classes), []
        for accuracy, _, scene, window, predicted, truth in self.kept[end]:
            place = "" if window.shape == scene.imagery.grid.shape else f", x {window.left}, y {window.top}"
            panels += [
                (scene.name + place, window_picture(scene, window)),
                (f"map, {100 * accuracy:.1f}% right", palette[predicted]),
                ("truth", palette[emboldened(truth) if self.sparse else truth]),
            ]
        save_panels(output, panels, 3, self.classes)
