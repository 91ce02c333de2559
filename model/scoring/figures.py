"""The pictures of an evaluation."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from priorsam.pipeline.labels.reading import Labels
from priorsam.pipeline.outputs.output import Output
from priorsam.pipeline.outputs.pictures import class_palette, literal, save_figure, save_panels, scene_picture
from priorsam.pipeline.scenes.manifest import LandClass
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.scene import Scene

WORST = 4
MAX_ANNOTATED = 20  # classes


def draw_confusion(output: Output, confusion: np.ndarray, classes: Sequence[LandClass]) -> None:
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


class WorstScenes:
    """Keeps pictures of the least accurate scenes as they go by."""

    def __init__(self, classes: Sequence[LandClass]) -> None:
        self.classes, self.palette = classes, class_palette(classes)
        self.kept: list[tuple[float, list[tuple[str, np.ndarray]]]] = []

    def offer(self, accuracy: float, scene: Scene, predicted: Raster, labels: Labels, renumber: np.ndarray) -> None:
        if len(self.kept) == WORST and accuracy >= self.kept[-1][0]:
            return
        window, picture = scene_picture(scene)
        panels = [
            (scene.name, picture),
            (f"prediction, {100 * accuracy:.1f}% right", self.palette[predicted.read(window)[0]]),
            ("truth", self.palette[renumber[labels.read(window)]] * scene.valid(window)[..., None]),
        ]
        self.kept = sorted([*self.kept, (accuracy, panels)], key=lambda entry: entry[0])[:WORST]

    def draw(self, output: Output) -> None:
        save_panels(output, [panel for _, panels in self.kept for panel in panels], 3, self.classes)
