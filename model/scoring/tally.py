"""Maps against a manifest's labels. `evaluate` and `score` both count here."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from priorsam.flags import Names
from priorsam.model.scoring import metrics
from priorsam.model.scoring.figures import Extremes
from priorsam.model.scoring.objects import ObjectCounter, ObjectScores
from priorsam.pipeline.basics.progress import Progress, log, track
from priorsam.pipeline.basics.tables import Part, Picture, Shown, Table, percent
from priorsam.pipeline.errors import PriorsamError, attempt_all, raise_all
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.labels.points import Points, on_imagery
from priorsam.pipeline.labels.reading import BLOCK, Labels, count_classes, open_labels, stray_labels
from priorsam.pipeline.manifests.manifest import IGNORE, LandClass, Manifest, name_key, numbers_of
from priorsam.pipeline.scenes.scene import Scene

ReadMap = Callable[[Window], np.ndarray]


@dataclass(frozen=True)
class Evaluation(metrics.Scores, Shown):
    manifest: str
    split: str
    labels: str
    """`label`, `eval_label`, or both. BF1 always uses `label`."""
    tta: bool | None
    priors: bool | None
    """These two are None for finished maps."""
    confusion: list[list[int]]
    """Rows are true classes and columns predicted ones, in the order of `classes`."""
    scenes: dict[str, float]
    """Each image's overall accuracy, over all its areas in the split."""
    unmapped: int
    """Labelled pixels to which the maps give no class. They count as wrong."""
    objects: dict[str, ObjectScores]
    weights: str | None = field(default=None, compare=False)
    """The identity of the run's."""
    report: str | None = field(default=None, compare=False)

    def parts(self) -> list[Part]:
        how = (
            ""
            if self.tta is None
            else f", {'with' if self.priors else 'no'} priors, {'with' if self.tta else 'no'} TTA"
        )
        rows = [
            (
                name if each.scored else f"{name} (not in the means)",
                *map(percent, (each.iou, each.f1, each.users_accuracy, each.producers_accuracy)),
                f"{each.pixels:,}",
            )
            for name, each in self.classes.items()
        ]
        objects = [
            (name, each.true, each.predicted, each.matched, *map(percent, (each.precision, each.recall, each.f1)))
            for name, each in self.objects.items()
        ]
        title = f"{self.manifest}, {self.split} split, scored on `{self.labels}`{how}"
        header = "class", "true", "predicted", "matched", "precision", "recall", "F1"
        return [
            Table(title, ("class", "IoU", "F1", "user's accuracy", "producer's accuracy", "pixels"), rows),
            f"mIoU {percent(self.miou)}   mF1 {percent(self.mf1)}   OA {percent(self.oa)}   BF1 {percent(self.bf1)}",
            *(
                [f"{self.unmapped:,} labelled pixels have no class in the maps, and count as wrong."]
                if self.unmapped
                else []
            ),
            *([Table("Whole objects, matched at an IoU of 0.5", header, objects)] if objects else []),
            *([f"Report: {self.report}"] if self.report else []),
        ]

    def pictures(self) -> list[Picture]:
        return [Picture.read(path) for path in sorted(Path(self.report).parent.glob("*.png"))] if self.report else []


class Tally:
    """The labels are read through once at the start, so that a fault in them shows before any model loads."""

    def __init__(
        self,
        scenes: Sequence[Scene],
        manifest: Manifest,
        label: str,
        mapped: Sequence[LandClass],
        objects: Names,
        progress: Progress,
    ) -> None:
        """`mapped` are the classes as the maps number them."""
        self.scenes, self.manifest, self.label = scenes, manifest, label
        self.classes, self.renumber = _matched(mapped, manifest, label)
        self.objects = numbers_of(objects, self.classes, "--objects")
        if self.objects and manifest.sparse:
            raise PriorsamError(f"{label} has sparse labels, which outline no objects. Leave out --objects.")
        self.labels = attempt_all(self._checked, track(scenes, "Reading labels", len(scenes), progress))
        raise_all(stray_labels(each for pair in self.labels for each in pair))
        self.points, notes = on_imagery(scenes, [scored.points for _, scored in self.labels], manifest.classes)
        for note in notes:
            log.warning("%s", note)
        self.extremes = Extremes(self.classes, manifest.sparse)

    def count(
        self, maps: Iterable[ReadMap], split: str, tta: bool | None = None, priors: bool | None = None
    ) -> Evaluation:
        """`maps` gives each scene's in turn."""
        count = len(self.classes)
        # The last column is for labelled pixels that have no class in the map.
        by_scene: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((count, count + 1), np.int64))
        edges, objects = np.zeros((2, 2), np.int64), np.zeros((len(self.objects), 3), np.int64)
        for read, scene, (full, scored), points in zip(maps, self.scenes, self.labels, self.points, strict=True):
            shape, counter = scene.imagery.grid.shape, ObjectCounter(self.objects)
            for window in Tiling(shape, BLOCK).windows(scene.tiles(BLOCK)):
                wide = window.grown(metrics.MARGIN).clipped(shape)
                core, valid = window.within(wide), scene.valid(wide)
                outlines = np.where(valid, self.renumber[full.read(wide)], IGNORE)
                truth = (
                    outlines[core]
                    if scored is full
                    else np.where(valid[core], self.renumber[scored.read(window)], IGNORE)
                )
                predicted = read(wide)
                by_scene[scene.name] += (
                    matrix := self._confusion(window, truth, predicted[core], scored.points, points)
                )
                self.extremes.offer(matrix, scene, window, predicted[core], truth)
                if not self.manifest.sparse:
                    edges += metrics.boundary_counts(outlines, predicted, core)
                if self.objects:
                    counter.add(window, outlines[core], predicted[core])
            objects += counter.counts() if self.objects else 0
        if not any(matrix.any() for matrix in by_scene.values()):
            raise PriorsamError(f"{self.label} has no labelled pixel in its {split} split. Run `priorsam data check`.")
        whole = np.sum(list(by_scene.values()), axis=0)
        return Evaluation(
            **vars(metrics.scores_from(whole[:, :-1], self.classes, edges, whole[:, -1])),
            manifest=self.manifest.name or self.label,
            split=split,
            labels=" and ".join(sorted({"eval_label" if scene.eval_label else "label" for scene in self.scenes})),
            tta=tta,
            priors=priors,
            confusion=whole[:, :-1].tolist(),
            scenes={name: float(matrix.trace() / matrix.sum()) for name, matrix in by_scene.items() if matrix.any()},
            unmapped=int(whole[:, -1].sum()),
            objects={
                self.classes[i].name: ObjectScores.of(*row)
                for i, row in zip(self.objects, objects.tolist(), strict=True)
            },
        )

    def _confusion(
        self, window: Window, truth: np.ndarray, predicted: np.ndarray, drawn: Points, counted: Points
    ) -> np.ndarray:
        """Points count one by one, since two may share a pixel, and one may lie on two scenes."""
        truth, count, (index, inside) = truth.copy(), len(self.classes), counted.within(window)
        truth[drawn.within(window)[0]] = IGNORE
        truth, predicted = (
            np.append(truth, self.renumber[counted.classes[inside]]),
            np.append(predicted, predicted[index]),
        )
        return metrics.confusion_matrix(truth, np.minimum(predicted, count), count + 1)[:count]

    def _checked(self, scene: Scene) -> tuple[Labels, Labels]:
        full = open_labels(scene, self.manifest)
        scored = open_labels(scene, self.manifest, scene.eval_label) if scene.eval_label else full
        for labels in {full, scored}:
            count_classes(scene, labels)
        return full, scored


def _matched(mapped: Sequence[LandClass], manifest: Manifest, label: str) -> tuple[list[LandClass], np.ndarray]:
    """The maps' classes, scored as the manifest says, and a table from the manifest's numbers to theirs."""
    numbers = {name_key(land.name): i for i, land in enumerate(mapped)} | {
        land.name: i for i, land in enumerate(mapped)
    }
    renumber, scored = np.full(256, IGNORE, np.uint8), set()
    for i, land in enumerate(manifest.classes):
        if (number := numbers.get(land.name, numbers.get(name_key(land.name)))) is None:
            known = ", ".join(each.name for each in mapped)
            raise PriorsamError(
                f"{label} has the class '{land.name}', but the maps have only {known}. Name them alike."
            )
        renumber[i] = number
        scored |= {number} if land.scored else set()
    return [land.model_copy(update={"scored": i in scored}) for i, land in enumerate(mapped)], renumber
