"""Scoring a run on whole scenes, through the path that writes maps."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from priorsam.model.inference.maps import write_drafts
from priorsam.model.inference.predictor import MapOptions, Predictor
from priorsam.model.scoring import metrics
from priorsam.model.scoring.figures import WorstScenes, draw_confusion
from priorsam.pipeline.errors import PriorsamError, attempt_all, raise_all
from priorsam.pipeline.files import Location
from priorsam.pipeline.labels.reading import BLOCK, Labels, count_classes, open_labels, stray_labels
from priorsam.pipeline.outputs.output import Origin
from priorsam.pipeline.outputs.pictures import claim_picture
from priorsam.pipeline.progress import Progress, silent, track
from priorsam.pipeline.scenes.ground import require_unseen
from priorsam.pipeline.scenes.manifest import IGNORE, LandClass, Manifest
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import open_manifest
from priorsam.pipeline.scenes.tiles import Tiling

FIGURES = ("confusion.png", "worst.png")


@dataclass(frozen=True)
class Evaluation(metrics.Scores):
    manifest: str
    split: str
    labels: str
    """`label`, `eval_label`, or both. BF1 always uses `label`."""
    tta: bool
    priors: bool
    confusion: list[list[int]]
    """Rows are true classes and columns predicted ones, in the order of `classes`."""
    scenes: dict[str, float]
    """Each image's overall accuracy, over all its areas in the split."""


def evaluate(
    run: Location,
    manifest: Location,
    *,
    split: str = "test",
    root: Location | None = None,
    options: MapOptions | None = None,
    pictures: Location | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """One confusion matrix over a split. The folder `pictures` gets a figure of it, and one of the worst scenes."""
    predictor = Predictor(run, options)
    source, contents = open_manifest(manifest, root)
    if not (scenes := source.labelled(split)):
        raise PriorsamError(f"{source.label} has no {split} scenes. Choose a --split that it has.")
    classes, renumber = _match_classes(predictor.record.classes, contents, source.label)
    origin = Origin([run, manifest], (predictor.weights.identity, [scene.fingerprint for scene in scenes]), split)
    figures = [claim_picture(Path(pictures, name), origin, overwrite) for name in FIGURES] if pictures else []
    matched = predictor.match(scenes, progress)
    natives = [scene.native for scene in matched]
    require_unseen(natives, predictor.record.seen, run)
    labels = attempt_all(
        lambda scene: _checked_labels(scene, contents), track(natives, "Reading labels", len(scenes), progress)
    )
    raise_all(stray_labels(each for pair in labels for each in pair))

    confusion, edges = np.zeros((len(classes),) * 2, np.int64), np.zeros((2, 2), np.int64)
    by_scene: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, np.int64))  # right pixels, and all
    worst = WorstScenes(classes)
    work = zip(matched, predictor.priors(matched, progress), labels, strict=True)
    for scene, priors, (full, scored) in track(work, "Scoring scenes", len(scenes), progress):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            draft, _ = write_drafts(
                predictor.strips(scene, priors, progress), scene.native.imagery.grid, classes, Path(folder)
            )
            predicted = Raster(draft.path.as_posix())
            matrix, counts = _compare(scene.native, predicted, full, scored, renumber, len(classes))
            confusion, edges = confusion + matrix, edges + counts
            if matrix.any():
                by_scene[scene.native.name] += matrix.trace(), matrix.sum()
                if figures:
                    worst.offer(matrix.trace() / matrix.sum(), scene.native, predicted, scored, renumber)
    if not confusion.any():
        raise PriorsamError(f"{source.label} has no labelled pixel in its {split} split. Run `priorsam data check`.")

    if figures:
        draw_confusion(figures[0], confusion, classes)
        worst.draw(figures[1])
    return Evaluation(
        **vars(metrics.scores_from(confusion, classes, edges)),
        manifest=contents.name or source.label,
        split=split,
        labels=" and ".join(sorted({"eval_label" if scene.eval_label else "label" for scene in scenes})),
        tta=predictor.options.tta,
        priors=bool(predictor.record.priors) and predictor.options.use_priors,
        confusion=confusion.tolist(),
        scenes={name: float(right / pixels) for name, (right, pixels) in by_scene.items()},
    )


def _match_classes(trained: Sequence[LandClass], manifest: Manifest, label: str) -> tuple[list[LandClass], np.ndarray]:
    """The run's classes, scored as the manifest says, and a table from the manifest's numbers to theirs."""
    names, scored = [land.name for land in trained], {land.name: land.scored for land in manifest.classes}
    if unknown := [name for name in scored if name not in names]:
        raise PriorsamError(
            f"{label} has the class '{unknown[0]}', but the run knows only {', '.join(names)}. Name them alike."
        )
    renumber = np.full(256, IGNORE, np.uint8)
    renumber[: len(scored)] = [names.index(name) for name in scored]
    return [land.model_copy(update={"scored": scored.get(land.name, False)}) for land in trained], renumber


def _checked_labels(scene: Scene, manifest: Manifest) -> tuple[Labels, Labels]:
    """Read through once, so that a fault shows before any model loads."""
    full = open_labels(scene, manifest)
    scored = open_labels(scene, manifest, scene.eval_label) if scene.eval_label else full
    for labels in {full, scored}:
        count_classes(scene, labels)
    return full, scored


def _compare(
    scene: Scene, predicted: Raster, full: Labels, scored: Labels, renumber: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    shape = predicted.grid.shape
    confusion, edges = np.zeros((classes, classes), np.int64), np.zeros((2, 2), np.int64)
    for window in Tiling(shape, BLOCK).windows(scene.tiles(BLOCK)):
        wide = window.grown(metrics.MARGIN).clipped(shape)
        core, map_part, truth = window.within(wide), predicted.read(wide)[0], renumber[full.read(wide)]
        edges += metrics.boundary_counts(truth, map_part, core)
        confusion += metrics.confusion_matrix(
            truth[core] if scored is full else renumber[scored.read(window)], map_part[core], classes
        )
    return confusion, edges
