"""Dividing labelled ground between training and validation, in cells the size of a crop."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from priorsam.model.training.staging import StagedScene
from priorsam.pipeline.basics.files import digest
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.grid import Grid
from priorsam.pipeline.geometry.shapes import onto_grid
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.scenes.ground import Ground, overlaps

HELD_OUT = 0.125
MAX_WITHHELD = 1 / 3  # with the cells of overlapping frames that only touch held-out ground
MIN_BLOCKS = 32  # blocks are as large as still gives this many, since neighbouring ground is alike

Place = tuple[int, int, int]
"""A cell's scene, row and column."""
Twins = Callable[[Place], dict[Place, float]]
"""The cells of other scenes on a cell's ground, with the share of each that it covers."""


class Cell(NamedTuple):
    scene: int
    row: int
    column: int
    labelled: int


def cells_of(staged: Sequence[StagedScene], scenes: Sequence[int]) -> list[Cell]:
    return [Cell(scene, *cell) for scene in scenes for cell in staged[scene].cells.tolist()]


def twins_among(grids: Sequence[Grid], grounds: Sequence[Ground], size: int) -> Twins:
    others = defaultdict(list)
    for i, j in overlaps(grounds, grounds):
        if i != j:
            others[i].append(j)

    def twins(place: Place) -> dict[Place, float]:
        found, (scene, *tile) = {}, place
        outline = shapely.segmentize(shapely.box(*Tiling(grids[scene].shape, size).window(*tile).bounds), size / 4)
        for other in others[scene]:
            there = shapely.make_valid(onto_grid(np.array([outline]), grids[scene], grids[other])[0])
            left, top, right, bottom = np.floor(there.bounds).astype(int).tolist()
            under = Window(top, left, bottom - top + 1, right - left + 1).clipped(grids[other].shape)
            for theirs, window in Tiling(grids[other].shape, size).under(under):
                box = shapely.box(*window.bounds)
                if box.buffer(-0.25).intersects(there):  # cells that share an edge share no ground
                    found[other, *theirs] = (box & there).area / box.area
        return found

    return twins


def hold_out(cells: list[Cell], keys: Sequence[str], twins: Twins) -> tuple[list[Cell], list[Cell], set[Place]]:
    """Training cells, validation cells, and every place that no training crop may touch."""
    validation, withheld = _take(cells, keys, HELD_OUT, "validation", twins)
    training = [cell for cell in cells if cell[:3] not in withheld]
    if not training:
        raise PriorsamError(
            "The labelled ground fits in one crop, so none can be held out. Add scenes, or a `val` split."
        )
    # Another flight's cell validates too, unless part of its ground is trained on.
    trained = {cell[:3] for cell in training}
    fit = {place for place in withheld if place in validation or trained.isdisjoint(twins(place))}
    return training, [cell for cell in cells if cell[:3] in fit], withheld.union(*map(twins, fit))


def keep_fraction(cells: list[Cell], keys: Sequence[str], fraction: float) -> list[Cell]:
    """A smaller fraction's ground lies within a larger one's."""
    if fraction == 1:
        return cells
    kept, _ = _take(cells, keys, fraction, "fraction", lambda place: {})
    return [cell for cell in cells if cell[:3] in kept]


def _take(
    cells: list[Cell], keys: Sequence[str], share: float, purpose: str, twins: Twins
) -> tuple[set[Place], set[Place]]:
    """Whole blocks whose ground holds `share` of the labelled pixels, and the same with their twins.

    Each scene's key decides, and no seed.
    """
    for side in (4, 2, 1):
        blocks = defaultdict(list)
        for cell in cells:
            blocks[digest([purpose, keys[cell.scene], cell.row // side, cell.column // side])].append(cell[:3])
        if len(blocks) >= MIN_BLOCKS:
            break
    labelled = defaultdict(int, {cell[:3]: cell.labelled for cell in cells})
    total, taken, covered, pixels, lost = sum(labelled.values()), set[Place](), dict[Place, float](), 0.0, 0
    for _, block in sorted(blocks.items()):
        more = dict.fromkeys(block, 1.0)
        for place in (place for place in block if covered.get(place, 0) < 0.99):
            for twin, part in twins(place).items():
                more[twin] = min(1, more.get(twin, covered.get(twin, 0)) + part)
        gained = sum(labelled[place] * (part - covered.get(place, 0)) for place, part in more.items())
        lost += sum(labelled[place] for place in more if place not in covered)
        if taken and (
            pixels + gained / 2 >= share * total or lost - pixels - gained > (MAX_WITHHELD - HELD_OUT) * total
        ):
            break
        pixels += gained
        covered |= more
        taken.update(block)
    return taken, set(covered)
