"""Dividing labelled ground between training and validation, in cells the size of a crop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from priorsam.model.training.staging import StagedScene
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import digest

HELD_OUT = 0.125
MIN_BLOCKS = 32  # blocks are as large as still gives this many, since neighbouring ground is alike


class Cell(NamedTuple):
    scene: int
    row: int
    column: int
    labelled: int


def cells_of(staged: Sequence[StagedScene], scenes: Sequence[int]) -> list[Cell]:
    return [Cell(scene, *cell) for scene in scenes for cell in staged[scene].cells.tolist()]


def hold_out(cells: list[Cell], staged: Sequence[StagedScene]) -> tuple[list[Cell], list[Cell]]:
    """Training and validation cells, for a manifest with no `val` split."""
    validation, training = _take(cells, staged, HELD_OUT, "validation")
    if not training:
        raise PriorsamError(
            "The labelled ground fits in one crop, so none can be held out. Add scenes, or a `val` split."
        )
    return training, validation


def keep_fraction(cells: list[Cell], staged: Sequence[StagedScene], fraction: float) -> list[Cell]:
    """A smaller fraction's ground lies within a larger one's."""
    return cells if fraction == 1 else _take(cells, staged, fraction, "fraction")[0]


def _take(
    cells: list[Cell], staged: Sequence[StagedScene], share: float, purpose: str
) -> tuple[list[Cell], list[Cell]]:
    """Whole blocks that hold `share` of the labelled pixels, and the rest. The imagery decides, and no seed."""
    for side in (4, 2, 1):
        keys = [
            digest([purpose, staged[cell.scene].fingerprint, cell.row // side, cell.column // side]) for cell in cells
        ]
        blocks, block_of = np.unique(keys, return_inverse=True)
        if len(blocks) >= MIN_BLOCKS:
            break
    running = np.bincount(block_of, [cell.labelled for cell in cells]).cumsum()
    last = np.abs(running - share * running[-1]).argmin()
    taken = [cell for cell, block in zip(cells, block_of, strict=True) if block <= last]
    return taken, [cell for cell, block in zip(cells, block_of, strict=True) if block > last]
