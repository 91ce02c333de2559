"""Patches: the pixels of one value that are joined by their sides, found block by block."""

from collections.abc import Callable, Iterator
from operator import itemgetter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from priorsam.pipeline.geometry.tiles import Window


def groups(count: int, pairs: np.ndarray) -> np.ndarray:
    """For `count` things of which the (n, 2) `pairs` belong together, each one's group, in order of appearance."""
    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return connected_components(links, directed=False)[1]


def patches_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's patch, and each patch's value. Runs along rows are joined, so many values cost no more than two."""
    starts = np.ones(values.shape, bool)
    starts[:, 1:] = values[:, 1:] != values[:, :-1]
    runs, run_values = starts.cumsum(dtype=np.int32).reshape(values.shape) - 1, values[starts]
    meet = (starts[1:] | starts[:-1]) & (values[1:] == values[:-1])
    patch = groups(len(run_values), np.column_stack([runs[1:][meet], runs[:-1][meet]]))
    return patch.take(runs), run_values[np.unique(patch, return_index=True)[1]]


def tally(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(n, 3): each distinct pair of ids, and how often it occurs."""
    keys, counts = np.unique_counts(first.astype(np.int64) << 32 | second)
    return np.column_stack([keys >> 32, keys & 0xFFFFFFFF, counts])


class Borders:
    """For blocks that come in reading order. Only the edges that await a neighbour are kept."""

    def __init__(self, edge_of: Callable[[np.ndarray], np.ndarray] = itemgetter(0)) -> None:
        self.edge_of, self.waiting = edge_of, dict[tuple[str, int, int], np.ndarray]()

    def facing(self, window: Window, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """This block's ids along its top and its left, each with those of the block on the other side."""
        self.waiting["above", window.bottom, window.left] = self.edge_of(ids[::-1]).copy()
        self.waiting["left", window.top, window.right] = self.edge_of(ids.T[::-1]).copy()
        for side, turned in (("above", ids), ("left", ids.T)):
            if (theirs := self.waiting.pop((side, window.top, window.left), None)) is not None:
                yield self.edge_of(turned), theirs


class Patches:
    """A raster's patches. A block holds parts of them, which are numbered on from those of the last block."""

    def __init__(self) -> None:
        self.count, self._borders = 0, Borders()
        self._values, self._contacts = [np.empty(0, np.uint8)], [np.empty((0, 3), np.int64)]

    def add(self, window: Window, values: np.ndarray) -> np.ndarray:
        """Each pixel's part."""
        parts, own = patches_of(values)
        parts += self.count
        self.count += len(own)
        self._values.append(own)
        self._contacts += [tally(*sides) for sides in self._borders.facing(window, parts)]
        return parts

    @property
    def contacts(self) -> np.ndarray:
        """(n, 3): parts that meet across the borders of blocks, and along how many pixels."""
        return np.concatenate(self._contacts)

    def whole(self) -> tuple[np.ndarray, np.ndarray]:
        """Each part's patch, and each patch's value."""
        values, pairs = np.concatenate(self._values), self.contacts[:, :2]
        patch = groups(self.count, pairs[values[pairs[:, 0]] == values[pairs[:, 1]]])
        return patch, values[np.unique(patch, return_index=True)[1]]
