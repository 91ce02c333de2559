"""The one reader of imagery: pixels and where they are valid, whatever the file's type, mask or resolution."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import shapely
from PIL import Image

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.scenes.raster import MAX_SIDE, Raster
from priorsam.pipeline.scenes.shapes import burn, tiles_under
from priorsam.pipeline.scenes.tiles import Tiling, Window, coarse_parts

RGB = ("red", "green", "blue")
SPECK = 64  # pixels. A smaller island of pure black or white is a shadow or a glint, whatever the nodata tag says
SAMPLE_TILE, SAMPLE_TILES = 256, 64
SAME_RESOLUTION = 0.01  # a smaller change of scale only blurs


class Imagery:
    """A raster as the models see it. Windows are on `grid`: the file's own, or that of `resolution` metres a pixel."""

    def __init__(self, raster: Raster, resolution: float | None = None) -> None:
        self.raster, self.grid = raster, raster.grid
        self.dtype = raster.dtype if raster.palette is None else np.dtype(np.uint8)
        if resolution is None:
            return
        if (size := raster.grid.pixel_size) is None:
            raise PriorsamError(
                f"{raster.label} has no georeference, so it cannot be resampled to {resolution} m. "
                "Georeference it, or take `resolution` out of the manifest."
            )
        if any(abs(metres / resolution - 1) > SAME_RESOLUTION for metres in size):
            height, width = (
                max(1, round(n * metres / resolution)) for n, metres in zip(self.grid.shape, size, strict=True)
            )
            if max(height, width) > MAX_SIDE:
                raise PriorsamError(
                    f"At {resolution} m, {raster.label} would pass the limit of {MAX_SIDE:,} px a side."
                )
            self.grid = raster.grid.resized((height, width))

    @cached_property
    def alpha(self) -> int | None:
        """The band that is transparency. Near-infrared may be tagged alpha, but only alpha is mostly one value."""
        if "alpha" not in self.raster.tags:
            return None
        band = len(self.raster.tags) - self.raster.tags[::-1].index("alpha")
        samples = (self.raster.read(window, [band]) for window in Imagery(self.raster)._scattered_windows())
        visible = list(islice((values[values > 0] for values in samples if values.any()), 8))
        if not visible:
            return band
        values = np.concatenate(visible)
        return band if np.mean(values == values.max()) > 0.5 else None

    @property
    def tags(self) -> dict[int, str]:
        """The colour tag of each band that holds data, by its number from 1."""
        if self.raster.palette is not None:
            return dict(enumerate(RGB, 1))
        tags = enumerate(self.raster.tags, 1)
        return {band: tag if tag in RGB else "other" for band, tag in tags if band != self.alpha}

    @property
    def has_gaps(self) -> bool:
        """False if the header shows that every pixel is valid."""
        raster = self.raster
        see_through = raster.palette is not None or self.alpha is not None
        return see_through or raster.has_mask or raster.is_mosaic or raster.nodata is not None or self.dtype.kind == "f"

    def read(self, window: Window, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """(bands, height, width) pixels, which are 0 where they are not valid, and (height, width) validity."""
        if self.grid is self.raster.grid:
            return self._read_native(window, bands)
        scales = np.divide(self.raster.grid.shape, self.grid.shape).tolist()
        pixels, valid = np.empty((len(bands), *window.shape), self.dtype), np.empty(window.shape, bool)
        for part in coarse_parts(window, max(scales)):
            pixels[:, *part.within(window)], valid[part.within(window)] = self._resample(part, bands, *scales)
        return pixels, valid

    def _resample(
        self, window: Window, bands: Sequence[int], y_scale: float, x_scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        top, left, height, width = (
            window.top * y_scale,
            window.left * x_scale,
            window.height * y_scale,
            window.width * x_scale,
        )
        reach = math.ceil(2 * max(y_scale, x_scale, 1)) + 1  # of the cubic kernel, so that windows agree
        source = Window(int(top), int(left), math.ceil(height), math.ceil(width)).grown(reach)
        source = source.clipped(self.raster.grid.shape)
        top, left = top - source.top, left - source.left
        box = (left, top, min(left + width, source.width), min(top + height, source.height))

        def resample(plane: np.ndarray) -> np.ndarray:
            image = Image.fromarray(plane.astype(np.float32))
            return np.asarray(image.resize((window.width, window.height), Image.Resampling.BICUBIC, box))

        pixels, valid = self._read_native(source, bands)
        share = resample(valid)
        valid = share > 0.5
        resampled = np.zeros((len(bands), *window.shape), np.float32)
        for plane, out in zip(pixels, resampled, strict=True):
            np.divide(resample(plane), share, out=out, where=valid)
        if self.dtype.kind != "f":
            resampled = resampled.round().clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return resampled.astype(self.dtype), valid

    def valid(self, window: Window) -> np.ndarray:
        return self.read(window, [])[1] if self.has_gaps else np.ones(window.shape, bool)

    def possible_tiles(self, size: int) -> np.ndarray:
        """Tiles that may hold imagery, from the header alone."""
        tiling, pieces = Tiling(self.grid.shape, size), self.raster.pieces()
        if pieces is None:
            return np.ones(tiling.shape, bool)
        scale = np.divide(self.grid.shape, self.raster.grid.shape)[::-1]
        return tiles_under(shapely.transform(pieces.geometries, lambda xy: xy * scale), tiling)

    def sample(self, bands: Sequence[int]) -> np.ndarray:
        """(bands, n) valid pixels from all over the scene, the same on every call."""
        reads = (self.read(window, bands) for window in self._scattered_windows())
        found = islice((pixels[:, valid][:, ::3] for pixels, valid in reads if valid.any()), SAMPLE_TILES)
        return np.concatenate([np.empty((len(bands), 0), self.dtype), *found], axis=1)

    def _scattered_windows(self) -> Iterator[Window]:
        tiling = Tiling(self.grid.shape, SAMPLE_TILE)
        tiles = np.flatnonzero(self.possible_tiles(SAMPLE_TILE))
        # A stride near the golden section visits every tile once, evenly spread from the start.
        stride = next(
            step for step in range(int(len(tiles) * 0.618), len(tiles) + 2) if math.gcd(step, len(tiles)) == 1
        )
        for i in range(len(tiles)):
            yield tiling.window(*divmod(int(tiles[i * stride % len(tiles)]), tiling.shape[1]))

    def _read_native(self, window: Window, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        raster = self.raster
        pixels = raster.read(window)
        valid = raster.read_mask(window) if raster.has_mask else np.ones(window.shape, bool)
        if raster.nodata is not None:
            valid &= ~self._nodata(pixels, window, raster.nodata)
        if self.alpha is not None:
            valid &= pixels[self.alpha - 1] > 0
        if self.dtype.kind == "f":
            valid &= np.isfinite(pixels).all(0)
        if raster.palette is not None:
            pixels = np.moveaxis(raster.palette[pixels[0]], 2, 0)
            valid &= pixels[3] > 0
        if (pieces := raster.pieces()) is not None:
            valid &= burn(pieces, window) > 0
        pixels = pixels[[band - 1 for band in bands]]
        return pixels if valid.all() else np.where(valid, pixels, 0), valid

    def _nodata(self, pixels: np.ndarray, window: Window, nodata: float) -> np.ndarray:
        data = [band - 1 for band in self.tags] if self.raster.palette is None else [0]
        saturated = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 0
        if nodata not in (0, saturated) or self.raster.palette is not None:
            # No sensor gives a value like -9999, so one band of it spoils the pixel.
            return (pixels[data] == nodata).any(0)
        missing = (pixels[data] == nodata).all(0)
        if not missing.any() or (missing.all() and missing.size > SPECK):
            return missing

        from scipy import ndimage

        # An island of at most SPECK pixels cannot reach across this margin, so every window judges it alike.
        wide = window.grown(SPECK).clipped(self.raster.grid.shape)
        islands, _ = ndimage.label((self.raster.read(wide)[data] == nodata).all(0), np.ones((3, 3)))
        is_hole = np.bincount(islands.ravel()) > SPECK
        is_hole[np.concatenate([islands[0], islands[-1], islands[:, 0], islands[:, -1]])] = True
        return missing & is_hole[islands[window.within(wide)]]
