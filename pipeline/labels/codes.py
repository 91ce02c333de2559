"""A label raster before any manifest gives it meaning."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.manifests.manifest import value_key
from priorsam.pipeline.rasters.raster import Raster

TRANSPARENT = -(2**31)
FLAT_LEVELS = 6  # that JPEG leaves in a patch of one colour


class Mark(NamedTuple):
    """What a label pixel holds. Greys and palette entries have both a colour and a value."""

    colour: str | None
    value: str | None


@dataclass
class Census:
    pixels: Counter[float] = field(default_factory=Counter)
    solid: Counter[float] = field(default_factory=Counter)
    """Of those, the pixels whose eight neighbours are like them."""
    transparent: int = 0


class LabelRaster:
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

    def colours(self, codes: np.ndarray) -> np.ndarray:
        """(..., 3) for the codes of an 8-bit file."""
        codes = np.maximum(codes, 0).astype(np.int32)
        if self.raster.palette is not None:
            return self.raster.palette[codes, :3].astype(np.int16)
        return (
            (codes if self.in_colour else codes * 0x010101)[..., None] >> np.array([16, 8, 0], np.int32) & 255
        ).astype(np.int16)

    def is_empty(self, code: float) -> bool:
        """True for the nodata tag's value, and for a palette's transparent entries."""
        raster = self.raster
        is_clear = raster.palette is not None and not raster.palette[int(code), 3]
        return is_clear or (raster.nodata is not None and self.mark(code).value == value_key(raster.nodata))

    def census(self) -> Census:
        from scipy import ndimage

        census = Census()
        for window in Tiling(self.raster.grid.shape, 1024).windows():
            codes = self.codes(window)
            planes, levels = (self.colours(codes), FLAT_LEVELS) if self.raster.is_lossy else (codes[..., None], 0)
            spread = ndimage.maximum_filter(planes, (3, 3, 1)).astype(float) - ndimage.minimum_filter(planes, (3, 3, 1))
            for counts, chosen in ((census.pixels, codes), (census.solid, codes[spread.max(2) <= levels])):
                counts.update(dict(zip(*(part.tolist() for part in np.unique_counts(chosen)), strict=True)))
        census.transparent = census.pixels.pop(TRANSPARENT, 0)
        del census.solid[TRANSPARENT]
        return census
