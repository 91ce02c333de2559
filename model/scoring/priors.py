"""How well priors fit a user's labels."""

from dataclasses import dataclass

import numpy as np

from priorsam.flags import Location
from priorsam.model.scoring.metrics import MARGIN, near, share
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.progress import Progress, as_callback, silent, track
from priorsam.pipeline.basics.tables import Part, Shown, Table, percent
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.labels.reading import open_labels
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.priors.painting import boundaries
from priorsam.pipeline.scenes.source import open_manifest
from priorsam.pipeline.store.lookup import require_priors


@dataclass(frozen=True)
class Fit:
    coverage: float | None
    """The share of the class's pixels that lie in an object."""
    purity: float | None
    """Of those, the share in an object that is mostly this class."""
    boundary_recall: float | None
    """The share of the class's boundary within 3 px of one of SAM's."""


@dataclass(frozen=True)
class PriorFit(Shown):
    overall: Fit
    classes: dict[str, Fit]

    def parts(self) -> list[Part]:
        named = [*self.classes.items(), ("all", self.overall)]
        rows = [(name, *map(percent, (fit.coverage, fit.purity, fit.boundary_recall))) for name, fit in named]
        return [Table("Priors against the training labels", ("class", "coverage", "purity", "boundary recall"), rows)]


@command
def score_priors(
    manifest: Location, priors: Location, *, root: Location | None = None, progress: Progress | bool = silent
) -> PriorFit:
    """Over the training split, so that choosing prior settings by it tells nothing about the test."""
    (source, contents), progress = open_manifest(manifest, root), as_callback(progress)
    if not (scenes := source.labelled("train")):
        raise PriorsamError(f'{source.label} has no scenes with split = "train".')
    _, stored = require_priors(source, scenes, priors, progress)
    counts = np.zeros((5, len(contents.classes)), np.int64)
    for scene, each in track(zip(scenes, stored, strict=True), "Scoring priors", len(scenes), progress):
        labels = open_labels(scene, contents)
        for window in each.tiling.windows(scene.tiles(each.tiling.size)):
            wide = window.grown(MARGIN).clipped(each.tiling.scene_shape)
            truth = np.where(scene.valid(wide), labels.read(wide), IGNORE)
            counts += _count(
                truth, each.read_ids(window), each.read_layer("sgb", wide) == 1, window.within(wide), counts.shape[1]
            )
    return PriorFit(
        _fit(counts.sum(1)), {land.name: _fit(column) for land, column in zip(contents.classes, counts.T, strict=True)}
    )


def _count(truth: np.ndarray, ids: np.ndarray, sgb: np.ndarray, core: tuple[slice, slice], classes: int) -> np.ndarray:
    """By class: pixels, those in objects, those in objects of their own class, boundary pixels, and those found."""
    edges, found, truth = boundaries(truth, truth != IGNORE)[core], near(sgb)[core], truth[core]
    labelled = truth != IGNORE
    table = np.bincount(ids[labelled] * classes + truth[labelled], minlength=(ids.max() + 1) * classes).reshape(
        -1, classes
    )
    pure = np.bincount(table[1:].argmax(1), table[1:].max(1), classes).astype(np.int64)
    by_class = (np.bincount(truth[chosen], minlength=classes) for chosen in (edges, edges & found))
    return np.array([table.sum(0), table[1:].sum(0), pure, *by_class])


def _fit(counts: np.ndarray) -> Fit:
    pixels, covered, pure, edges, found = counts.tolist()
    return Fit(share(covered, pixels), share(pure, covered), share(found, edges))
