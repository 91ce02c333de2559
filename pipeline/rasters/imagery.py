"""The one reader of imagery: pixels and where they are valid, whatever the file's type, mask or resolution."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Literal

import numpy as np
import shapely
from PIL import Image

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.shapes import burn, tiles_under
from priorsam.pipeline.geometry.tiles import Tiling, Window, coarse_parts
from priorsam.pipeline.rasters.fill import COLLAR_SHARE, FRINGE_LEVELS, SPECK, cannot_be_data, collar, filled
from priorsam.pipeline.rasters.raster import MAX_SIDE, Raster

RGB = ("red", "green", "blue")
SAMPLE_TILE, SAMPLE_TILES = 256, 64
SAME_RESOLUTION = 0.01  # a smaller change of scale only blurs


class Imagery:
    """A raster as the models see it. Windows are on `grid`: the file's own, or that of `resolution` metres a pixel."""

    def __init__(
        self,
        raster: Raster,
        resolution: float | None = None,
        nodata: tuple[float, ...] | Literal[False] | None = None,
        alpha_if_unsure: Callable[[Raster], bool] = lambda raster: True,
    ) -> None:
        self.raster, self.grid, self.nodata = raster, raster.grid, nodata
        self.alpha: int | None = None
        """The band that is transparency."""
        if "alpha" in raster.tags and (alpha_if_unsure(raster) if (sure := is_alpha(raster)) is None else sure):
            self.alpha = _last_alpha(raster)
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
    def collar(self) -> tuple[float, float] | None:
        """Black or white in a corner that the file does not mark as empty, and its share of the edge."""
        raster = self.raster
        if raster.palette is not None or raster.has_mask or not (found := collar(raster, list(self.tags))):
            return None
        # Black under transparency is marked, and a picture in one colour has no collar.
        tiling = Tiling(raster.grid.shape, SAMPLE_TILE)
        corners = [tiling.view(row, column) for row in (0, tiling.shape[0] - 1) for column in (0, tiling.shape[1] - 1)]
        reads = map(self._read_marked, chain(corners, islice(_scattered(raster), SAMPLE_TILES)))
        seen = np.zeros(2, bool)
        for pixels, valid in reads:
            distance = np.abs(pixels[[band - 1 for band in self.tags]][:, valid] - float(found[0])).max(0, initial=0)
            seen |= (distance == 0).sum() > SPECK, (distance > FRINGE_LEVELS * raster.is_lossy).any()
            if seen.all():
                return found
        return None

    @cached_property
    def fill(self) -> tuple[float, ...] | None:
        """The colour, one value for each data band, of fill that the file does not tag."""
        given, bands = self.nodata, len(self.tags)
        if given is None:
            given = (self.collar[0],) if self.collar and self.collar[1] >= COLLAR_SHARE else False
        if given is False:
            return None
        if len(given) not in (1, bands):
            raise PriorsamError(
                f"`nodata` has {len(given)} values, and {self.raster.label} has {bands} bands. Give one, or one a band."
            )
        return tuple(map(float, given)) * (bands // len(given))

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
        is_tagged = any(value is not None for value in raster.band_nodata)
        return (
            see_through or raster.has_mask or raster.is_mosaic or is_tagged or self.dtype.kind != "u" or bool(self.fill)
        )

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
        reads = (self.read(window, bands) for window in self.scattered_windows())
        found = islice((pixels[:, valid][:, ::3] for pixels, valid in reads if valid.any()), SAMPLE_TILES)
        return np.concatenate([np.empty((len(bands), 0), self.dtype), *found], axis=1)

    def scattered_windows(self) -> Iterator[Window]:
        return _spread(Tiling(self.grid.shape, SAMPLE_TILE), self.possible_tiles(SAMPLE_TILE))

    def _read_native(self, window: Window, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        pixels, valid = self._read_marked(window)
        if self.fill and self.raster.palette is None:
            by_band = dict(zip(self.tags, self.fill, strict=True))
            valid &= ~filled(self.raster, window, pixels, [by_band.get(i + 1) for i in range(len(pixels))])
        elif self.fill:
            valid &= (pixels[:3] != np.array(self.fill)[:, None, None]).any(0)
        pixels = pixels[[band - 1 for band in bands]]
        return pixels if valid.all() else np.where(valid, pixels, 0), valid

    def _read_marked(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """All bands, and where the file itself says that they are imagery."""
        raster = self.raster
        pixels = raster.read(window)
        valid = raster.read_mask(window) if raster.has_mask else np.ones(window.shape, bool)
        tagged = [None if band == self.alpha else value for band, value in enumerate(raster.band_nodata, 1)]
        valid &= ~(filled(raster, window, pixels, tagged) | cannot_be_data(pixels))
        if self.alpha is not None:
            valid &= pixels[self.alpha - 1] > 0
        if raster.palette is not None:
            pixels = np.moveaxis(raster.palette[pixels[0]], 2, 0)
            valid &= pixels[3] > 0
        if (pieces := raster.pieces()) is not None:
            valid &= burn(pieces, window) > 0
        return pixels, valid


def is_alpha(raster: Raster) -> bool | None:
    """Near-infrared may be tagged alpha, but only alpha is mostly one value. None for a band of one value alone."""
    band = _last_alpha(raster)
    visible, has_zeros = [], False
    for window in _scattered(raster):
        values = raster.read(window, [band])
        has_zeros |= not values.all()
        visible += [values[values > 0]] if values.any() else []
        if len(visible) == 8:
            break
    if not visible:
        return None
    values = np.concatenate(visible)
    return bool(np.mean(values == values.max()) > 0.5) and (has_zeros or None)


def _last_alpha(raster: Raster) -> int:
    return len(raster.tags) - raster.tags[::-1].index("alpha")


def _scattered(raster: Raster) -> Iterator[Window]:
    tiling, pieces = Tiling(raster.grid.shape, SAMPLE_TILE), raster.pieces()
    return _spread(tiling, np.ones(tiling.shape, bool) if pieces is None else tiles_under(pieces.geometries, tiling))


def _spread(tiling: Tiling, chosen: np.ndarray) -> Iterator[Window]:
    """A stride near the golden section visits every tile once, evenly spread from the start."""
    tiles = np.flatnonzero(chosen)
    stride = next(step for step in range(int(len(tiles) * 0.618), len(tiles) + 2) if math.gcd(step, len(tiles)) == 1)
    for i in range(len(tiles)):
        yield tiling.window(*divmod(int(tiles[i * stride % len(tiles)]), tiling.shape[1]))
