"""Proposing splits that share no ground, and that each hold their part of it and of the classes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from priorsam.pipeline.basics.progress import Progress, log, track
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.shapes import burn, onto_grid, tiles_under
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.labels.reading import BLOCK, open_labels
from priorsam.pipeline.manifests.manifest import IGNORE, Manifest
from priorsam.pipeline.scenes.ground import ground_of, overlaps
from priorsam.pipeline.scenes.scene import Scene

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
MAX_WHOLE = 0.17  # a place with more of the labelled ground than this is cut in three
CELLS = 2**16  # about this many cover all the scenes


@dataclass(frozen=True)
class Share:
    scene: Scene
    split: str
    area: shapely.Geometry | None
    """In the scene's pixels. None for all of it."""


@dataclass(frozen=True)
class _Survey:
    """A scene's labelled pixels, by cell and class."""

    scene: Scene
    area: shapely.Geometry | None
    centres: np.ndarray
    counts: np.ndarray


def propose_splits(
    scenes: Sequence[Scene], areas: Sequence[shapely.Geometry | None], manifest: Manifest, progress: Progress
) -> Iterator[Share]:
    """Places are images that overlap each other. Large ones are cut into strips, and the rest are dealt out whole."""
    pixels = sum(math.prod(scene.imagery.grid.shape) for scene in scenes)
    cell = int(np.clip(2 ** round(math.log2(pixels / CELLS) / 2), 2, BLOCK))
    work = track(zip(scenes, areas, strict=True), "Weighing scenes", len(scenes), progress)
    faults: list[str] = []
    places = _places([_survey(scene, area, manifest, cell, faults) for scene, area in work])
    if faults:
        log.warning("%s `priorsam data check` lists all such faults.", faults[0])
    counts = np.array([sum(survey.counts.sum(0) for survey in place) for place in places])
    is_large = counts.sum(1) > MAX_WHOLE * counts.sum()
    present = np.zeros((len(SHARES), counts.shape[1]), bool)
    for i in np.flatnonzero(is_large).tolist():
        yield from _cut(places[i], present)
    wholes = sorted(np.flatnonzero(~is_large).tolist(), key=lambda i: places[i][0].scene.fingerprint)
    for i, split in zip(wholes, _deal(counts[wholes], present), strict=True):
        yield from (Share(survey.scene, list(SHARES)[split], survey.area) for survey in places[i])


def _survey(scene: Scene, area: shapely.Geometry | None, manifest: Manifest, cell: int, faults: list[str]) -> _Survey:
    tiling, classes = Tiling(scene.imagery.grid.shape, BLOCK), len(manifest.classes)
    tiles, tree = scene.imagery.possible_tiles(BLOCK), shapely.STRtree(shapely.get_parts(area))
    centres, counts = [np.empty((0, 2))], [np.empty((0, classes), np.int64)]
    try:
        labels = open_labels(
            replace(scene, aoi="all") if scene.label_field or manifest.background != IGNORE else scene, manifest
        )
        for window in tiling.windows(tiles if area is None else tiles & tiles_under(tree.geometries, tiling)):
            numbers = labels.read(window)
            counted = (numbers != IGNORE) & scene.valid(window) & (area is None or burn(tree, window) > 0)
            rows, columns = Tiling(window.shape, cell).shape
            owners = np.add.outer(np.arange(window.height) // cell * columns, np.arange(window.width) // cell)
            flat = np.bincount(owners[counted] * classes + numbers[counted], minlength=rows * columns * classes)
            used = np.flatnonzero((table := flat.reshape(-1, classes)).any(1))
            corners = np.column_stack(np.divmod(used, columns)[::-1]) * cell + window.bounds[:2]
            centres.append((corners + np.minimum(corners + cell, window.bounds[2:])) / 2)
            counts.append(table[used])
    except PriorsamError as error:  # one bad file among thousands must not keep a user from a manifest to mend
        faults.append(str(error))
    return _Survey(scene, area, np.concatenate(centres), np.concatenate(counts))


def _places(surveys: Sequence[_Survey]) -> list[list[_Survey]]:
    grounds = [ground_of(survey.scene) for survey in surveys]
    pairs = np.array(overlaps(grounds, grounds), int).reshape(-1, 2)
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(surveys),) * 2)
    places = defaultdict(list)
    for survey, number in zip(surveys, connected_components(graph, directed=False)[1], strict=True):
        places[number].append(survey)
    return list(places.values())


def _deal(counts: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Each place's split. The rarest classes go first to train and to val, and the rest to whichever lags most."""
    splits, sizes = np.full(len(counts), -1), counts.sum(1)
    wanted, held = np.array(list(SHARES.values())) * max(sizes.sum(), 1), np.zeros(len(SHARES))

    def give(place: int, split: int) -> None:
        splits[place] = split
        held[split] += sizes[place]
        present[split] |= counts[place] > 0

    for split, land in product(range(len(SHARES)), np.count_nonzero(counts, axis=0).argsort(kind="stable")):
        free = np.flatnonzero(
            (splits < 0) & (counts[:, land] > 0) & (split < 2 or held[split] + sizes / 2 <= wanted[split])
        )
        if len(free) and not present[split, land]:
            give(int(free[((counts[free] > 0) & ~present[split]).sum(1).argmax()]), split)
    for place in np.flatnonzero(splits < 0).tolist():
        give(place, int(((held + sizes[place] / 2) / wanted - 1e-9 * np.arange(len(SHARES))).argmin()))
    return splits


def _cut(place: Sequence[_Survey], present: np.ndarray) -> Iterator[Share]:
    """Three strips, drawn once for all the images of one place. Their direction and order spread the classes best."""
    frame, grids = place[0].scene.imagery.grid, [survey.scene.imagery.grid for survey in place]
    images = [shapely.box(*Window(0, 0, *grid.shape).bounds) for grid in grids]
    on_frame = [
        onto_grid(
            np.array([shapely.multipoints(survey.centres), shapely.segmentize(image, image.length / 32)]), grid, frame
        )
        for survey, image, grid in zip(place, images, grids, strict=True)
    ]
    points = shapely.get_coordinates([centres for centres, _ in on_frame])
    counts = np.concatenate([survey.counts for survey in place])
    bounds = shapely.total_bounds([outline for _, outline in on_frame]).reshape(2, 2) + np.array([[-2], [2]])

    def strips(axis: int, order: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Where the strips part, and the classes in each split."""
        positions, inverse = np.unique(points[:, axis], return_inverse=True)
        weights = np.bincount(inverse, counts.sum(1))
        shares = np.cumsum([list(SHARES.values())[split] for split in order[:-1]])
        cuts = np.interp(shares * weights.sum(), weights.cumsum() - weights / 2, positions).round()
        strip = np.searchsorted(cuts, points[:, axis])
        return cuts, np.array([counts[strip == order.index(split)].any(0) for split in range(len(SHARES))])

    axes = np.argsort(-np.ptp(points, axis=0), kind="stable").tolist()
    options = list(product(axes, permutations(range(len(SHARES)))))
    axis, order = max(options, key=lambda option: (present | strips(*option)[1]).sum(1) @ [4, 2, 1])
    cuts, found = strips(axis, order)
    present |= found
    edges = [bounds[0, axis], *cuts, bounds[1, axis]]
    for (i, split), (survey, image, grid, (_, outline)) in product(
        enumerate(order), zip(place, images, grids, on_frame, strict=True)
    ):
        strip = bounds.copy()
        strip[:, axis] = edges[i : i + 2]
        if (box := shapely.box(*strip.ravel())).covers(outline):
            yield Share(survey.scene, list(SHARES)[split], survey.area)
        elif box.intersects(outline):
            near = box & outline.envelope.buffer(2, join_style="mitre")
            [there] = onto_grid(np.array([shapely.segmentize(near, near.length / 32)]), frame, grid)
            if (area := there & (image if survey.area is None else survey.area)).area >= 1:
                yield Share(survey.scene, list(SHARES)[split], area.simplify(1e-6))
