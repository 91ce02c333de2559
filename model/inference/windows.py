"""Sliding windows over a scene of any size, blended so that no seam shows.

The scene is swept in panels of bounded width, one row of windows at a time, so memory does not grow with it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from priorsam.model.inference.voting import Blend
from priorsam.pipeline.scenes.manifest import IGNORE
from priorsam.pipeline.scenes.tiles import Shape, Window

PANEL = 4096
MAX_GATHERED = 2**25  # probabilities that wait to vote, unless one tile has more


@dataclass(frozen=True)
class Strip:
    """A finished part of a map."""

    window: Window
    classes: np.ndarray
    confidence: np.ndarray  # the winning class's probability, in per cent


def origins(length: int, size: int, overlap: int) -> list[int]:
    """The last window is moved inward to end at the scene's edge."""
    return [*range(0, length - size, size - overlap), max(length - size, 0)]


def sweep(
    shape: Shape,
    size: int,
    overlap: int,
    classes: int,
    has_imagery: Callable[[Window], bool],
    predict: Callable[[list[Window]], Iterator[tuple[Window, np.ndarray]]],
    advance: Callable[[int], None],
    tile: int = 1,
) -> Iterator[Blend]:
    """`predict` takes a row of windows, and yields (classes, size, size) probabilities for those it finds imagery in.

    `advance` hears of each stretch of pixels passed. Panels are whole multiples of `tile`.
    """
    # A window's say fades to nothing at its edge, where it sees the least context.
    ramp = np.minimum(np.arange(size) + 0.5, np.arange(size)[::-1] + 0.5).clip(max=overlap).astype(np.float32) ** 2
    taper = ramp[:, None] * ramp
    tops, all_lefts = (origins(length, size, overlap) for length in shape)
    panel = tile * max(1, min(PANEL, MAX_GATHERED // (classes * tile)) // tile)
    for start in range(0, shape[1], panel):
        end = min(start + panel, shape[1])
        lefts = [left for left in all_lefts if start - size < left < end]
        sums, filled_to = np.zeros((classes, size, lefts[-1] + size - lefts[0]), np.float32), 0
        for top, next_top in zip(tops, [*tops[1:], shape[0]], strict=True):
            row = [Window(top, left, size, size).clipped(shape) for left in lefts]
            if has_imagery(Window(top, lefts[0], size, sums.shape[2])):
                for window, probabilities in predict(list(filter(has_imagery, row))):
                    sums[:, :, window.left - lefts[0] : window.left - lefts[0] + size] += probabilities * taper
                    filled_to = window.bottom
            rows = next_top - top
            if filled_to > top:
                done = sums[:, :rows, start - lefts[0] : end - lefts[0]]
                yield Window(top, start, rows, end - start), done / np.maximum(done.sum(0), 1e-30)
                sums[:, : size - rows], sums[:, size - rows :] = sums[:, rows:], 0
            advance(rows * (end - start))


def finish(window: Window, sums: np.ndarray) -> Strip:
    total = sums.sum(0)
    seen = total > 0
    confidence = np.rint(100 * sums.max(0) / np.where(seen, total, 1))
    return Strip(window, np.where(seen, sums.argmax(0), IGNORE).astype(np.uint8), confidence.astype(np.uint8))
