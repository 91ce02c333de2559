"""Which bands a model reads, whatever order a file keeps them in, and how they become 8-bit colour."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.rasters.imagery import RGB, Imagery
from priorsam.pipeline.scenes.scene import Scene

Tags = Mapping[int, str]
Stretch = list[list[float]] | None
STRETCH_PERCENTILES = (2, 98)


def default_order(tags: Tags) -> list[int]:
    """Red, green and blue if they are tagged, then the other bands in the file's order."""
    by_tag = {tag: band for band, tag in reversed(list(tags.items()))}
    colours = [by_tag[colour] for colour in RGB] if _has_colours(tags) else []
    return colours + [band for band in tags if band not in colours]


def sam_bands(imagery: Imagery, chosen: Sequence[int] | None) -> tuple[int, ...]:
    """The three bands that SAM sees. With fewer than three, it sees the first in grey."""
    if chosen:
        return tuple(existing(imagery, chosen))
    order = default_order(imagery.tags)
    return tuple(order[:3] if len(order) >= 3 else order[:1] * 3)


def existing(imagery: Imagery, bands: Sequence[int]) -> list[int]:
    for band in bands:
        if band not in imagery.tags:
            cause = f"band {band} is transparency" if band == imagery.alpha else f"there is no band {band}"
            raise PriorsamError(f"{imagery.raster.label}: {cause}. Choose bands from {list(imagery.tags)}.")
    return list(bands)


def network_bands(scenes: Sequence[Scene], chosen: Sequence[int], dtype: str | None = None) -> list[list[int]]:
    """For each training scene, the bands that match those `chosen` of the first, or all of its bands."""
    first = scenes[0].imagery
    bands = existing(first, chosen) if chosen else default_order(first.tags)
    dtype = dtype or usual_dtype([scene.imagery for scene in scenes])
    for scene in scenes:
        require_like(scene.imagery, dtype)
        require_extras(scene, [len(layer.bands) for layer in scenes[0].extras])
    return [matching(scene.imagery, first.tags, bands) for scene in scenes]


def usual_dtype(images: Sequence[Imagery]) -> str:
    """So that the odd scene is named, even if it comes first."""
    return max(counts := Counter(image.dtype.name for image in images), key=counts.__getitem__, default="uint8")


def require_extras(scene: Scene, counts: Sequence[int]) -> None:
    """`counts` are the bands of each extra layer of the training imagery."""
    if (ours := [len(layer.bands) for layer in scene.extras]) != list(counts):
        raise PriorsamError(
            f"{scene.imagery.raster.label} has {len(ours)} extra layers with {sum(ours)} bands, but the training "
            f"imagery has {len(counts)} with {sum(counts)}. Give the same in the same order, with --extra or `extra`."
        )


def require_like(imagery: Imagery, dtype: str) -> None:
    if (imagery.dtype == np.uint8) != (dtype == "uint8"):
        raise PriorsamError(
            f"{imagery.raster.label} has {imagery.dtype} pixels, but the training imagery has {dtype}. "
            "Export it with the same type and range of values."
        )


def matching(imagery: Imagery, tags: Tags, bands: Sequence[int]) -> list[int]:
    """The bands of `imagery` that hold what `bands` hold in a file tagged `tags`."""
    if imagery.tags == tags:
        return list(bands)
    theirs, ours = default_order(tags), default_order(imagery.tags)
    places = [theirs.index(band) for band in bands]
    if _has_colours(tags) and _has_colours(imagery.tags):
        comparable = max(places) < len(ours)
    else:  # positions are all there is to go by, so they must not be in doubt
        comparable = len(ours) == len(theirs) and ours == sorted(ours) and theirs == sorted(theirs)
    if not comparable:
        raise PriorsamError(
            f"{imagery.raster.label} has the bands ({', '.join(imagery.tags.values())}), but the model needs those of "
            f"its training imagery ({', '.join(tags.values())}). Give imagery with those bands, tagged alike."
        )
    return [ours[place] for place in places]


def scene_stretch(imagery: Imagery, bands: Sequence[int]) -> Stretch:
    """Each band's black and white points. One pair for the scene, or a tile of water would be stretched into noise."""
    if imagery.dtype == np.uint8:
        return None
    sample = imagery.sample(bands).astype(np.float64)
    return np.percentile(sample, STRETCH_PERCENTILES, axis=1).T.tolist() if sample.size else [[0, 1]] * len(bands)


def to_rgb(pixels: np.ndarray, valid: np.ndarray, stretch: Stretch) -> np.ndarray:
    """Three bands as a (height, width, 3) uint8 picture, black where there is no imagery."""
    picture = np.stack(list(pixels), axis=2)
    if stretch is not None:
        low, high = np.array(stretch).T
        picture = ((picture - low) * (255 / np.where(high > low, high - low, 1))).round().clip(0, 255) * valid[
            ..., None
        ]
    return np.ascontiguousarray(picture, np.uint8)


def _has_colours(tags: Tags) -> bool:
    return set(RGB) <= set(tags.values())
