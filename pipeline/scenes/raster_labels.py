"""Labels from a raster of colours, palette entries or ids."""

import math
from collections import Counter
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np
import rasterio.warp
import shapely

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.scenes.fingerprint import fingerprint
from priorsam.pipeline.scenes.manifest import IGNORE, Manifest, value_key
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.shapes import onto_grid
from priorsam.pipeline.scenes.tiles import Tiling, Window, coarse_parts, nearest

TRANSPARENT = -(2**31)


class Mark(NamedTuple):
    """What a label pixel holds. Greys and palette entries have both a colour and a value."""

    colour: str | None
    value: str | None


class LabelRaster:
    """A label file before any manifest gives it meaning."""

    def __init__(self, location: str) -> None:
        self.raster = raster = Raster(location)
        self.in_colour = len(raster.tags) >= 3
        if self.in_colour and (raster.dtype != np.uint8 or len(raster.tags) > 4):
            raise PriorsamError(
                f"{raster.label} has {len(raster.tags)} {raster.dtype} bands. Labels are one band or 8-bit RGB."
            )

    def codes(self, window: Window) -> np.ndarray:
        """One number a pixel: its value, its packed colour, or `TRANSPARENT`."""
        raster, bands = self.raster, self.raster.read(window)
        if self.in_colour:
            order = [2, 1, 0] if raster.tags[:3] == ("blue", "green", "red") else [0, 1, 2]
            red, green, blue = bands[order].astype(np.int32)
            codes = red << 16 | green << 8 | blue
        else:
            codes = np.nan_to_num(bands[0].astype(np.promote_types(raster.dtype, np.int32)), nan=TRANSPARENT)
        if len(bands) in (2, 4):
            codes[bands[-1] == 0] = TRANSPARENT
        if raster.has_mask:
            codes[~raster.read_mask(window)] = TRANSPARENT
        return codes

    def mark(self, code: float) -> Mark:
        if self.in_colour:
            return Mark(f"#{int(code):06x}", str(int(code) & 255) if code % 0x010101 == 0 else None)
        if self.raster.palette is not None:
            return Mark("#" + bytes(self.raster.palette[int(code), :3]).hex(), value_key(code))
        return Mark("#" + f"{int(code):02x}" * 3 if self.raster.dtype == np.uint8 else None, value_key(code))

    def census(self) -> Counter[float]:
        counts: Counter[float] = Counter()
        for window in Tiling(self.raster.grid.shape, 1024).windows():
            codes, numbers = np.unique(self.codes(window), return_counts=True)
            counts.update(dict(zip(codes.tolist(), numbers.tolist(), strict=True)))
        del counts[TRANSPARENT]
        return counts


class RasterLabels:
    def __init__(self, location: str, scene: Scene, manifest: Manifest) -> None:
        self.file, self.grid = LabelRaster(location), scene.imagery.grid
        self.label, self.fingerprint = self.file.raster.label, fingerprint(self.file.raster)
        self.known = dict.fromkeys(map(value_key, manifest.ignore), IGNORE)
        for i, land in enumerate(manifest.classes):
            self.known |= dict.fromkeys([*map(value_key, land.value), *filter(None, [land.color])], i)

        image, ours = scene.imagery.raster, self.file.raster.grid
        self.warped = image.grid.is_georeferenced and ours.is_georeferenced and not ours.matches(image.grid)
        orientation, (height, width) = image.exif_orientation, image.grid.shape
        # Only a quarter turn of an oblong shows whether the labels were drawn on the stored pixels.
        if orientation > 1 and not (orientation > 4 and height != width and ours.shape == (height, width)):
            raise PriorsamError(
                f"{image.label} has an EXIF rotation, and {self.label} may have been drawn on the turned picture. "
                "Rotate the photo's pixels if it was, and remove the tag."
            )
        if not self.warped and ours.shape != image.grid.shape:
            raise PriorsamError(
                f"{self.label} is {ours.shape[1]} x {ours.shape[0]} px but {image.label} is {width} x {height} px. "
                "Make them one size, or georeference both."
            )

    @property
    def misses_image(self) -> bool:
        return self.warped and 0 in self._under(Window(0, 0, *self.grid.shape), margin=0).shape

    def read(self, window: Window) -> np.ndarray:
        if not self.warped and self.file.raster.grid.shape == self.grid.shape:
            return self._decode(window)
        out = np.empty(window.shape, np.uint8)
        for part in coarse_parts(window, self._scale):
            out[part.within(window)] = self._warp(part) if self.warped else self._pick(part)
        return out

    @cached_property
    def _scale(self) -> float:
        """The labels' pixels to one of the scene's. Decoding takes more memory than imagery, so it counts double."""
        if not self.warped:
            return 2 * self.file.raster.grid.shape[0] / self.grid.shape[0]
        centre = Window(self.grid.shape[0] // 2, self.grid.shape[1] // 2, 1, 1)
        [pixel] = onto_grid(np.array([shapely.box(*centre.bounds)]), self.grid, self.file.raster.grid)
        return 2 * math.sqrt(pixel.area)

    def _pick(self, window: Window) -> np.ndarray:
        source, pick = nearest(window, self.grid.shape, self.file.raster.grid.shape)
        return self._decode(source)[pick]

    def _warp(self, window: Window) -> np.ndarray:
        """Decoded first, so that the file's nodata tag cannot swallow a class."""
        out, source, ours = (
            np.full(window.shape, IGNORE, np.uint8),
            self._under(window, margin=2),
            self.file.raster.grid,
        )
        if 0 not in source.shape:
            rasterio.warp.reproject(
                self._decode(source),
                out,
                src_transform=ours.window_transform(source),
                src_crs=ours.crs,
                dst_transform=self.grid.window_transform(window),
                dst_crs=self.grid.crs,
                dst_nodata=IGNORE,
                src_nodata=IGNORE,
            )
        return out

    def _under(self, window: Window, margin: int) -> Window:
        ours = self.file.raster.grid
        outline = np.array([shapely.segmentize(shapely.box(*window.bounds), max(window.shape) / 8)])
        x0, y0, x1, y1 = shapely.total_bounds(onto_grid(outline, self.grid, ours))
        top, left = math.floor(y0), math.floor(x0)
        return Window(top, left, math.ceil(y1) - top, math.ceil(x1) - left).grown(margin).clipped(ours.shape)

    def _decode(self, window: Window) -> np.ndarray:
        codes = self.file.codes(window)
        present = np.unique(codes)
        classes = [self._class_of(code) for code in present.tolist()]
        if None in classes:
            self._refuse_unknown()
        return np.array(classes, np.uint8)[np.searchsorted(present, codes)]

    def _class_of(self, code: float) -> int | None:
        if code == TRANSPARENT:
            return IGNORE
        mark, raster = self.file.mark(code), self.file.raster
        by_colour, by_value = self.known.get(mark.colour or ""), self.known.get(mark.value or "")
        if raster.palette is not None and None not in (by_colour, by_value) and by_colour != by_value:
            raise PriorsamError(
                f"{self.label} has the palette entry {mark.value} in {mark.colour}, and the manifest gives those two "
                "different meanings. Make the classes' `value` and `color` agree with the palette."
            )
        # A nodata tag counts only for a value that is no class: many files tag their class 0.
        untagged = IGNORE if raster.nodata is not None and mark.value == value_key(raster.nodata) else None
        choices = (by_colour, by_value) if self.file.in_colour else (by_value, by_colour)
        return next((choice for choice in choices if choice is not None), untagged)

    def _refuse_unknown(self) -> NoReturn:
        counts, pixels = self.file.census(), math.prod(self.file.raster.grid.shape)
        unknown = [
            (self.file.mark(code), count) for code, count in counts.most_common() if self._class_of(code) is None
        ]
        shows_colour = self.file.in_colour or self.file.raster.palette is not None
        listed = [
            f"{mark.colour if shows_colour else mark.value} ({100 * count / pixels:.2g}% of pixels)"
            for mark, count in unknown[:3]
        ]
        more = (
            f" and {len(unknown) - 3:,} more, as JPEG or smooth resizing would leave"
            if unknown[10:]
            else " and more"
            if unknown[3:]
            else ""
        )
        raise PriorsamError(
            f"{self.label} has labels that the manifest does not know: {', '.join(listed)}{more}. "
            "Add each to a class or to `ignore`."
        )
