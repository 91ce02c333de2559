"""The range of each band's values, to tell imagery in other units from imagery of other ground."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from priorsam.pipeline.basics.settings import Settings
from priorsam.pipeline.scenes.scene import Scene

# Between seasons brightness may double or treble, and between units it changes sixteenfold or more. One band alone
# varies more: a lake is almost black in the infrared.
MAX_RATIO, MAX_BAND_RATIO = 8, 40
MAX_GAP = 3  # between two ranges of a band, in widths of the known one
LIGHT = 2  # times the darker range: the gap in a colour that the light alone can explain
LOWEST_TOP = 3  # metres. Flat training ground must not make every house look like another unit
WINDOWS = 16


class Levels(Settings):
    """For each band, over one scene or several."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    least: tuple[float, ...]
    """The smallest magnitude of any one scene."""

    @property
    def most(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def joined(self, other: "Levels") -> "Levels":
        ours, theirs = np.array(self.least), np.array(other.least)
        least = np.where(ours * theirs > 0, np.minimum(ours, theirs), ours + theirs)
        return Levels(
            low=tuple(np.minimum(self.low, other.low)),
            high=tuple(np.maximum(self.high, other.high)),
            least=tuple(least),
        )


def levels_of(scene: Scene, bands: Sequence[int]) -> Levels | None:
    """From the 2nd to the 98th percentile. None for 8-bit colour, which has no other units, and for no imagery."""
    if scene.imagery.dtype == np.uint8 and len(bands) <= 3 and not scene.extra:
        return None
    reads = (scene.inputs(window, bands) for window in scene.imagery.scattered_windows())
    if not (found := list(islice((pixels[:, valid][:, ::7] for pixels, valid in reads if valid.any()), WINDOWS))):
        return None
    sample = np.concatenate(found, axis=1).astype(float)
    ranges = np.array([np.percentile(v, (2, 98)) if len(v := band[~np.isnan(band)]) else (0, 0) for band in sample])
    heights = _heights(scene, len(bands))
    ranges[heights] = np.expm1(ranges[heights])
    return Levels(low=tuple(ranges[:, 0]), high=tuple(ranges[:, 1]), least=tuple(np.abs(ranges).max(1)))


def misfit(scene: Scene, bands: Sequence[int], ours: Levels, known: Levels, whose: str) -> str | None:
    """A fault, if the scene's values cannot be in the units of the `known` ones."""
    heights, own = _heights(scene, len(bands)), np.arange(len(ours.low)) < len(bands)
    is_bytes = own & (scene.imagery.dtype == np.uint8)
    first = np.arange(len(own)) < 3
    compared = (ours.most > 0) & ((known.most > 0) | heights) & ~(is_bytes & first)
    above = ours.most / np.where(heights, np.maximum(known.most, LOWEST_TOP), np.maximum(known.most, 1e-30))
    below = np.where(heights | is_bytes, 0, known.least / np.maximum(ours.most, 1e-30))
    width = np.maximum(np.subtract(known.high, known.low), 0.1 * known.most + LOWEST_TOP * heights)
    gap = np.maximum(np.subtract(ours.low, known.high), np.subtract(known.low, ours.high))
    gap -= LIGHT * np.minimum(ours.most, known.most) * (first & (len(bands) >= 3))
    off = compared & ((np.maximum(above, below) > MAX_BAND_RATIO) | (gap > MAX_GAP * width))
    if (together := compared & own & ~is_bytes).any() and max(
        np.median(above[together]), np.median(below[together])
    ) > MAX_RATIO:
        off |= together
    if not off.any():
        return None
    i = int(off.argmax())
    files = [(scene.imagery.raster.label, band) for band in bands] + [
        (e.label, band) for e in scene.extras for band in e.bands
    ]
    return (
        f"{files[i][0]} has values from {ours.low[i]:.4g} to {ours.high[i]:.4g} in band {files[i][1]}, but {whose} "
        f"from {known.low[i]:.4g} to {known.high[i]:.4g}. Scale it to the same units, or set `nodata` if that is fill."
    )


def common_levels(scenes: Sequence[Scene], bands: Sequence[Sequence[int]]) -> tuple[Levels | None, list[str]]:
    """The range of scenes that agree, and a fault for each that does not.

    It grows outward from the middle scene, so ground may differ widely as long as no gap parts it from the rest.
    """
    found = [
        (scene, own, levels) for scene, own in zip(scenes, bands, strict=True) if (levels := levels_of(scene, own))
    ]
    if not found:
        return None, []
    sizes = np.log(np.array([levels.most for *_, levels in found]) + 1e-9)
    waiting = [found[i] for i in np.abs(sizes - np.median(sizes, axis=0)).sum(1).argsort(kind="stable")]
    known = waiting[0][2]
    while True:
        odd, faults = [], []
        for entry in waiting:
            scene, own, levels = entry
            if fault := misfit(scene, own, levels, known, "the other scenes have values"):
                odd.append(entry)
                faults.append(fault)
            else:
                known = known.joined(levels)
        if len(odd) in (0, len(waiting)):
            return known, faults
        waiting = odd


def _heights(scene: Scene, bands: int) -> np.ndarray:
    return np.array([False] * bands + [layer.is_height for layer in scene.extras for _ in layer.bands])
