"""A second raster laid on a scene's grid: its labels, or an extra layer."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import rasterio.warp
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import Resampling

from priorsam.pipeline.geometry.grid import Grid, is_on_earth
from priorsam.pipeline.geometry.shapes import onto_grid
from priorsam.pipeline.geometry.tiles import Window, coarse_parts

_ANY_CRS = CRS.from_wkt('LOCAL_CS["shared",UNIT["metre",1]]')


class Overlay:
    """Placed by the two transforms where both have one. Otherwise the two rasters are one picture."""

    def __init__(self, source: Grid, native: Grid, target: Grid) -> None:
        """`native` is the image's own grid, and `target` that of the scene, which may be resampled."""
        self.source, self.target = source, target
        have_transforms = all(grid.is_placed and not grid.transform.is_identity for grid in (source, native))
        self.warped = have_transforms and not source.matches(native)
        # A program may give a mask any transform. With no CRS, one that misses the image says nothing.
        if self.misses and not (source.crs and native.crs) and source.shape == native.shape:
            self.warped = False

    @property
    def misses(self) -> bool:
        return self.warped and 0 in self._under(Window(0, 0, *self.target.shape), margin=0).shape

    def warp(
        self, out: np.ndarray, window: Window, read: Callable[[Window], np.ndarray], resampling: Resampling
    ) -> None:
        """Write `window` into `out`, which is full of the value that `read` uses for nodata."""
        source, target, nodata = self.source, self.target, out.flat[0]
        if not self.warped:
            source, target = (
                Grid(source.shape, Affine.scale(*np.divide(target.shape, source.shape)[::-1])),
                Grid(target.shape),
            )
        on_earth = is_on_earth(source.crs) and is_on_earth(target.crs)
        for part in coarse_parts(window, self.scale):
            if 0 not in (under := self._under(part, margin=2 + math.ceil(self.scale))).shape:
                piece, away = out[..., *part.within(window)].copy(), Affine.translation(*[0 if self.warped else 7] * 2)
                rasterio.warp.reproject(
                    read(under),
                    piece,
                    src_transform=away @ source.window_transform(under),  # rasterio takes an identity for none
                    src_crs=source.crs if on_earth else _ANY_CRS,
                    dst_transform=away @ target.window_transform(part),
                    dst_crs=target.crs if on_earth else _ANY_CRS,
                    src_nodata=nodata,
                    dst_nodata=nodata,
                    resampling=resampling,
                )
                out[..., *part.within(window)] = piece

    @cached_property
    def scale(self) -> float:
        """Twice the source's pixels to one of the scene's, a side: decoding takes more memory than reading."""
        centre = Window(self.target.shape[0] // 2, self.target.shape[1] // 2, 1, 1)
        return 2 * math.sqrt(self._on_source(shapely.box(*centre.bounds)).area)

    def _under(self, window: Window, margin: int) -> Window:
        x0, y0, x1, y1 = self._on_source(shapely.segmentize(shapely.box(*window.bounds), max(window.shape) / 8)).bounds
        top, left = math.floor(y0), math.floor(x0)
        return Window(top, left, math.ceil(y1) - top, math.ceil(x1) - left).grown(margin).clipped(self.source.shape)

    def _on_source(self, shape: shapely.Geometry) -> shapely.Geometry:
        source = self.source if self.warped else Grid(self.source.shape)
        return onto_grid(np.array([shape]), self.target, source)[0]
