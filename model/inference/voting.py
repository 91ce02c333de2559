"""Voting in whole objects: each pixel also hears the mean probabilities of the object that it lies in.

An object lies in one of SAM's tiles, so only a row of tiles has to wait for its last window.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from priorsam.pipeline.geometry.tiles import Tiling, Window

Blend = tuple[Window, np.ndarray]
"""(classes, height, width) probabilities, which are 0 where no window saw the ground."""


def object_sums(probabilities: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """(classes, count), by id."""
    return np.array([np.bincount(ids.ravel(), plane.ravel(), count) for plane in probabilities])


def object_votes(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each object's mean probabilities, and the class that it mostly is. Id 0 is no object, and has no say."""
    means = (sums / np.maximum(sums.sum(0), 1e-30)).astype(np.float32)
    means[:, 0] = 0
    return means, means.argmax(0)


def voted(
    blends: Iterator[Blend], tiling: Tiling, ids_of: Callable[[Window], np.ndarray], trust: Sequence[float]
) -> Iterator[Blend]:
    """`blends` run down panels of whole tiles. `ids_of` numbers a tile's objects, with 0 where there is no imagery."""
    for (left, row), pieces in groupby(
        _cut_at_tiles(blends, tiling.size), lambda blend: (blend[0].left, blend[0].top // tiling.size)
    ):
        band = None
        for window, probabilities in pieces:
            if band is None:
                band = Window(row * tiling.size, left, tiling.size, window.width).clipped(tiling.scene_shape)
                gathered = np.zeros((len(probabilities), *band.shape), np.float32)
            gathered[:, *window.within(band)] = probabilities
        assert band is not None
        for _, tile in tiling.under(band):
            if (own := gathered[:, *tile.within(band)]).any():
                means, leading = object_votes(object_sums(own, ids := ids_of(tile), ids.max() + 1))
                yield tile, own + (means * np.asarray(trust, np.float32)[leading])[:, ids]


def _cut_at_tiles(blends: Iterator[Blend], size: int) -> Iterator[Blend]:
    for window, probabilities in blends:
        for top in range(window.top // size * size, window.bottom, size):
            part = window.intersection(Window(top, window.left, size, window.width))
            yield part, probabilities[:, *part.within(window)]
