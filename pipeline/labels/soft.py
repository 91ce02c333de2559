"""Masks whose edges were blended by JPEG, a soft brush or smooth resizing. Colours are (n, 3) arrays."""

from itertools import combinations

import numpy as np

APART = 32  # levels. Closer colours cannot be told from each other's noise
MIN_BLENDS = 3  # fewer odd values are more likely thin classes
REACH = 3  # pixels over which an edge is blended


def are_blends(strays: np.ndarray, pixels: np.ndarray, painted: np.ndarray, lossy: bool) -> bool:
    """Whether nearly all the `pixels` of these colours lie between two that were `painted`."""
    strays, painted = strays.astype(float), painted.astype(float)
    pairs = [(a, b) for a, b in combinations(painted, 2) if np.abs(a - b).max() >= APART]
    if not pairs or (lossy and len(pairs) < len(painted) * (len(painted) - 1) // 2):
        return False
    distance = np.full(len(strays), np.inf)
    for a, b in pairs:
        along = ((strays - a) @ (b - a) / np.square(b - a).sum()).clip(0, 1)
        distance = np.minimum(distance, np.abs(strays - a - along[:, None] * (b - a)).max(1))
    return bool(pixels[distance <= (2 * APART if lossy else 4)].sum() >= 0.9 * pixels.sum())


def snap(colours: np.ndarray, painted: np.ndarray, lossy: bool) -> np.ndarray:
    """For each pixel of (height, width, 3) `colours`, the nearest of the `painted` colours that lie around it.

    Otherwise the blend of two classes would be taken for a third.
    """
    from scipy import ndimage

    best, chosen = np.full(colours.shape[:2], np.inf, np.float32), np.zeros(colours.shape[:2], np.intp)
    for i, colour in enumerate(painted):
        distance = np.linalg.norm((colours - colour).astype(np.float32), axis=2)
        is_there = ndimage.minimum_filter(distance <= (APART if lossy else 0), 2)
        cost = distance + 1000 * ~ndimage.maximum_filter(is_there, 2 * REACH + 1)
        chosen[cost < best], best = i, np.minimum(cost, best)
    return chosen
