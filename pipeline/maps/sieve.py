"""Merging small patches into their neighbours.

A first pass notes each patch's area and what the small ones touch, and a second repaints them. So the result does not
depend on the blocks, and only those notes grow with the map.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array

from priorsam.pipeline.geometry.patches import Patches, groups, patches_of, tally
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.rasters.raster import Raster

BLOCK = 1024


def sieved(raster: Raster, min_area: float) -> Iterator[tuple[Window, np.ndarray]]:
    """The blocks of a map in which no patch is under `min_area` square metres, unless nodata surrounds it."""
    patches, areas, contacts = Patches(), [np.empty(0)], []
    for window, classes in raster.blocks(BLOCK, IGNORE):
        first, parts = patches.count, patches.add(window, classes)
        areas.append(np.bincount(parts.ravel() - first, raster.grid.ground_areas(window).ravel()))
        for a, b in ((parts[1:], parts[:-1]), (parts[:, 1:], parts[:, :-1])):
            met = tally(a[differ := a != b], b[differ])
            contacts.append(met[(areas[-1][met[:, :2] - first] < min_area).any(1)].astype(np.int32))
    patch, values = patches.whole()
    met = np.concatenate([patches.contacts, *contacts])
    merged = _merged(values, np.bincount(patch, np.concatenate(areas)), patch[met[:, :2]], met[:, 2], min_area)[patch]
    for window, classes in raster.blocks(BLOCK, IGNORE):
        parts, own = patches_of(classes)
        yield window, merged.take(parts)
        merged = merged[len(own) :]


def _merged(values: np.ndarray, areas: np.ndarray, pairs: np.ndarray, lengths: np.ndarray, least: float) -> np.ndarray:
    """Outward from the large patches, each small one takes the settled class that it has the longest border with."""
    values, settled = values.copy(), areas >= least
    pairs, lengths = np.concatenate([pairs, pairs[:, ::-1]]), np.tile(lengths, 2)
    waiting = (values[pairs] != IGNORE).all(1) & (pairs[:, 0] != pairs[:, 1])
    while (waiting := waiting & ~settled[pairs[:, 0]]).any():
        pairs, lengths, waiting = pairs[waiting], lengths[waiting], waiting[waiting]
        if (reached := settled[pairs[:, 1]]).any():
            small, rows = np.unique(pairs[reached, 0], return_inverse=True)
            values[small] = coo_array((lengths[reached], (rows, values[pairs[reached, 1]]))).tocsr().argmax(1)
        else:  # islands of imagery with no large patch start from their largest
            by_area = np.argsort(-areas, kind="stable")
            small = by_area[np.unique(groups(len(values), pairs)[by_area], return_index=True)[1]]
        settled[small] = True
    return values
