"""Sparse labels as weighted pixels. A click is one. A scribble or a polygon is a few, worth a few clicks in all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from priorsam.pipeline.basics.progress import Progress, log, track
from priorsam.pipeline.errors import PriorsamError, attempt_all, raise_all
from priorsam.pipeline.geometry.patches import Patches
from priorsam.pipeline.geometry.shapes import tiles_under
from priorsam.pipeline.geometry.tiles import Tiling
from priorsam.pipeline.labels.points import Name, on_imagery
from priorsam.pipeline.labels.reading import BLOCK, Labels, open_labels, stray_labels
from priorsam.pipeline.labels.shapes import ShapeLabels
from priorsam.pipeline.manifests.manifest import IGNORE, Manifest
from priorsam.pipeline.scenes.scene import Scene

MAX_SAMPLES = 20_000
PER_SHAPE = 16  # pixels at most
MAX_WORTH = 3  # of one scribble or polygon, in clicks


class Sample(NamedTuple):
    scene: int
    row: float
    column: float
    land: int
    weight: float
    label: Name | tuple[str, int, int]
    """A click's name, or a shape's scene, by name and number, and its own number."""

    @property
    def is_click(self) -> bool:
        return len(self.label) == 4


def read_samples(scenes: Sequence[Scene], manifest: Manifest, label: str, progress: Progress) -> list[Sample]:
    labels = attempt_all(
        lambda scene: open_labels(scene, manifest), track(scenes, "Reading labels", len(scenes), progress)
    )
    raise_all(stray_labels(labels))
    points, notes = on_imagery(scenes, [each.points for each in labels], manifest.classes)
    for note in notes:
        log.warning("%s", note)
    clicks = [
        Sample(i, row, column, land, 1, name)
        for i, own in enumerate(points)
        for (row, column), land, name in zip(own.places.tolist(), own.classes.tolist(), own.names, strict=True)
    ]
    shapes = [shape for entry in enumerate(zip(scenes, labels, strict=True)) for shape in _shapes(entry[0], *entry[1])]
    if len(clicks) + len(shapes) > MAX_SAMPLES:
        raise PriorsamError(
            f"{label} has {len(clicks) + len(shapes):,} sparse labels, and the limit is {MAX_SAMPLES:,}. "
            "Keep fewer, or give --recipe full."
        )
    each = (MAX_SAMPLES - len(clicks)) // max(len(shapes), 1)
    samples = clicks + [
        one._replace(weight=one.weight / len(own)) for shape in shapes for own in [shape[:each]] for one in own
    ]
    _require_enough(samples, manifest, label)
    return samples


def _shapes(number: int, scene: Scene, labels: Labels) -> Iterator[list[Sample]]:
    """For each patch of labelled pixels that is no click, a random few of them, each with the whole patch's weight."""
    tiling, tiles = Tiling(scene.imagery.grid.shape, BLOCK), scene.possible_tiles(BLOCK)
    if isinstance(labels, ShapeLabels):
        tiles &= tiles_under(labels.tree.geometries, tiling)
    patches, drawn = Patches(), [np.empty((0, 5))]
    for window in tiling.windows(tiles):
        classes = labels.read(window)
        classes[labels.points.within(window)[0]] = IGNORE
        if (classes != IGNORE).any():
            parts = patches.add(window, classes := np.where(scene.valid(window), classes, IGNORE))
            pixels, parts = np.argwhere(classes != IGNORE), parts[classes != IGNORE]
            keys = np.random.default_rng(window).random(len(parts))
            order = np.argsort(parts + keys)  # a patch's least keys are a fair sample of it, however blocks cut it
            first = order[np.arange(len(order)) - np.searchsorted(parts[order], parts[order]) < PER_SHAPE]
            areas = np.bincount(parts)[parts[first]]
            drawn.append(np.column_stack([keys[first], parts[first], areas, pixels[first] + window[:2] + 0.5]))
    (patch, values), table = patches.whole(), np.concatenate(drawn)
    table = table[np.lexsort([table[:, 0], patch[table[:, 1].astype(int)]])]
    owners = patch[table[:, 1].astype(int)]
    for rows in np.split(table, np.flatnonzero(np.diff(owners)) + 1) if len(table) else ():
        area, own = sum(dict(rows[:, 1:3].tolist()).values()), int(patch[int(rows[0, 1])])
        count = int(np.clip(np.sqrt(area) / 2, 1, PER_SHAPE))
        worth = min(MAX_WORTH, np.sqrt(count))
        yield [
            Sample(number, row, column, int(values[own]), worth, (scene.name, number, own))
            for row, column in rows[:count, 3:].tolist()
        ]


def _require_enough(samples: Sequence[Sample], manifest: Manifest, label: str) -> None:
    counts = np.bincount([sample.land for sample in samples], minlength=len(manifest.classes))
    names = np.array([f"'{land.name}'" for land in manifest.classes])
    if np.count_nonzero(counts) < 2:
        found = f"only {names[counts.argmax()]}" if samples else "no class"
        raise PriorsamError(
            f"The labels of {label} give {found} on the imagery. A map needs two classes, so label another."
        )
    if lone := [names[each.land] for each in samples if counts[each.land] == 1 and each.is_click]:
        raise PriorsamError(
            f"{label} has only one click of {' and of '.join(lone)}, which cannot be checked against another. "
            "Add a few more, or correct its name."
        )
    if not counts.all():
        log.warning("No label has the class %s, so the run cannot learn to map it.", " or ".join(names[counts == 0]))
