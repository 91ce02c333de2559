"""Pixels that only fill a raster where it has no imagery."""

from collections.abc import Sequence

import numpy as np

from priorsam.pipeline.geometry.tiles import Window, parts
from priorsam.pipeline.rasters.raster import Raster

SPECK = 64  # pixels. A smaller island of pure black or white is a shadow or a glint, whatever the nodata tag says
FRINGE, FRINGE_LEVELS, NOISE_LEVELS = 16, 40, 3  # how far and how much JPEG smears a collar's edge, and its middle
COLLAR_SHARE = 0.2  # of the raster's edge
_NEVER_DATA = (-9999, -32767, -32768, -99999, -999999, -(2**31), 1 - 2**31)

Colour = Sequence[float | None]
"""A value for each of a raster's bands. None for a band that has no part in it."""


def cannot_be_data(pixels: np.ndarray) -> np.ndarray:
    """No sensor gives these, tagged or not, so one band of them spoils the pixel."""
    if pixels.dtype.kind == "u" or (float(pixels.min()) > max(_NEVER_DATA) and float(pixels.max()) < 1e30):
        return np.zeros(pixels.shape[1:], bool)
    return (np.isin(pixels, _NEVER_DATA) | ~(np.abs(pixels.astype(float)) < 1e30)).any(0)


def filled(raster: Raster, window: Window, pixels: np.ndarray, colour: Colour) -> np.ndarray:
    """Where `pixels`, which were read from `window`, are fill of this colour."""
    bands = [band for band, value in enumerate(colour) if value is not None and not np.isnan(value)]
    if not bands:
        return np.zeros(window.shape, bool)
    values = np.array([colour[band] for band in bands], float)[:, None, None]

    def within(levels: float, read: np.ndarray) -> np.ndarray:
        if raster.dtype.kind == "f":  # a tag is often typed with fewer digits than the pixels have
            return np.isclose(read[bands], values, rtol=1e-5, atol=0)
        return (read[bands] >= values - levels) & (read[bands] <= values + levels)

    is_plain = np.isin(values, (0, white(raster.dtype))).all()
    if raster.palette is not None or not (is_plain or raster.dtype == np.uint8):
        return within(0, pixels).any(0)
    lossy = raster.is_lossy and raster.dtype == np.uint8
    missing = within(FRINGE_LEVELS * lossy, pixels).all(0)
    if not missing.any() or (not lossy and missing.all() and missing.size > SPECK):
        return missing

    from scipy import ndimage

    # An island of at most SPECK pixels cannot reach across this margin, so every window judges it alike.
    wide = window.grown(SPECK + FRINGE * lossy).clipped(raster.grid.shape)
    pixels = raster.read(wide)
    islands, _ = ndimage.label(within(NOISE_LEVELS * lossy, pixels).all(0), np.ones((3, 3)))
    is_hole = np.bincount(islands.ravel()) > SPECK
    is_hole[np.concatenate([islands[0], islands[-1], islands[:, 0], islands[:, -1]])] = True
    is_hole[0] = False
    holes = is_hole[islands]
    if lossy:
        holes = ndimage.binary_dilation(holes, iterations=FRINGE, mask=within(FRINGE_LEVELS, pixels).all(0))
    return holes[window.within(wide)]


def white(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max if dtype.kind == "u" else 0


def collar(raster: Raster, bands: Sequence[int]) -> tuple[float, float] | None:
    """Black or white that takes a corner of the raster, and its share of the edge."""
    (height, width), levels = raster.grid.shape, NOISE_LEVELS * raster.is_lossy

    def matches(window: Window, value: float) -> np.ndarray:
        return (np.abs(raster.read(window, bands).astype(float) - value) <= levels).all(0).ravel()

    corners = [Window(top, left, 1, 1) for top in (0, height - 1) for left in (0, width - 1)]
    for value in dict.fromkeys((0, white(raster.dtype))):
        if any(matches(corner, value)[0] for corner in corners):
            sides = (
                Window(0, 0, 1, width),
                Window(0, 0, height, 1),
                Window(0, width - 1, height, 1),
                Window(height - 1, 0, 1, width),
            )
            pieces = sorted(piece for side in sides for piece in parts(side, 1024))
            return value, float(np.concatenate([matches(piece, value) for piece in pieces]).mean())
    return None
