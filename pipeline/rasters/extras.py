"""Further rasters whose bands the network reads beside the image's: heights, near-infrared and the like."""

import re
from functools import lru_cache
from pathlib import PurePosixPath

import numpy as np
from rasterio.enums import Resampling

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.overlay import Overlay
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.rasters.imagery import Imagery
from priorsam.pipeline.rasters.raster import Raster

CELL, REACH = 32, 8  # the ground is the lowest surface under a square of 2 * REACH + 1 cells
BLOCK = 1024
_HEIGHT = re.compile(r"(?i)(?<![a-z])(n?dsm|dem|dtm|chm|n?dom|mn[sht]|agl|elev\w*|heights?)(?![a-z])")
_SPECTRAL = re.compile(r"(?i)(?<![a-z])(n?ir|swir|nd[a-z]i|b\d+|band|infrared|thermal|intensity|sar|v[vh])(?![a-z])")


def looks_like_height(location: str) -> bool:
    """By the name of the file or its folder, or else as one signed band of more than a ratio's range."""
    imagery, path = Imagery(Raster(location), nodata=False), PurePosixPath(location)
    for name in (path.stem, path.parent.name):
        if _HEIGHT.search(name) or _SPECTRAL.search(name):
            return len(imagery.tags) == 1 and bool(_HEIGHT.search(name))
    return len(imagery.tags) == 1 and imagery.dtype.kind != "u" and np.abs(imagery.sample([1])).max(initial=0) > 1.5


class ExtraLayer:
    def __init__(self, location: str, under: Imagery, is_height: bool) -> None:
        self.imagery, self.shape, self.is_height = Imagery(Raster(location), nodata=False), under.grid.shape, is_height
        self.bands, self.label = list(self.imagery.tags), self.imagery.raster.label
        self.overlay = Overlay(self.imagery.grid, under.raster.grid, under.grid)
        scales = np.divide(self.imagery.grid.shape, under.raster.grid.shape)
        if self.overlay.misses or not (self.overlay.warped or abs(scales[0] / scales[1] - 1) < 0.02):
            raise PriorsamError(
                f"{self.label} does not lie on {under.raster.label}. Check that the two belong together."
            )
        if is_height and len(self.bands) > 1:
            raise PriorsamError(f"{self.label} has {len(self.bands)} bands, and a height has one. Check `heights`.")

    def read(self, window: Window) -> np.ndarray:
        """(bands, height, width) float32, and NaN in voids. A height is log(1 + its height above the ground nearby)."""
        values = self._values(window)
        return np.log1p(np.maximum(values - self._ground(window), 0)) if self.is_height else values

    def _values(self, window: Window) -> np.ndarray:
        def read(part: Window) -> np.ndarray:
            pixels, valid = self.imagery.read(part, self.bands)
            return np.where(valid, pixels.astype(np.float32), np.nan)

        if not self.overlay.warped and self.imagery.grid.shape == self.shape:
            return read(window)
        out = np.full((len(self.bands), *window.shape), np.nan, np.float32)
        self.overlay.warp(out, window, read, Resampling.bilinear)
        return out

    def _ground(self, window: Window) -> np.ndarray:
        """An opening of the cells' minima, which follows slopes and passes under what stands on them."""
        from scipy import ndimage

        cells = Tiling(self.shape, CELL)
        around = cells.touched(window).grown(2 * REACH + 1).clipped(cells.shape)
        lowest = np.empty(around.shape, np.float32)
        for tile, own in Tiling(cells.shape, BLOCK // CELL).under(around):
            part = own.intersection(around)
            lowest[part.within(around)] = _minima(self, *tile)[part.within(own)]
        eroded = ndimage.minimum_filter(lowest, 2 * REACH + 1, mode="nearest")
        opened = ndimage.maximum_filter(np.where(np.isinf(eroded), -np.inf, eroded), 2 * REACH + 1, mode="nearest")
        rows, columns = (
            (np.arange(run.start, run.stop) + 0.5) / CELL - 0.5 - first
            for run, first in zip(window.slices, around[:2], strict=True)
        )
        return ndimage.map_coordinates(
            np.nan_to_num(opened, neginf=0), np.meshgrid(rows, columns, indexing="ij"), order=1, mode="nearest"
        )


@lru_cache(maxsize=4096)
def _minima(layer: ExtraLayer, row: int, column: int) -> np.ndarray:
    [values] = layer._values(Tiling(layer.shape, BLOCK).window(row, column))
    values = np.pad(
        np.nan_to_num(values, nan=np.inf), [(0, -side % CELL) for side in values.shape], constant_values=np.inf
    )
    return values.reshape(-1, CELL, values.shape[1] // CELL, CELL).min((1, 3))
