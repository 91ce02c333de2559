"""Labels from a raster of colours, palette entries or ids, or from a mask for each class."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np
from rasterio.enums import Resampling

from priorsam.pipeline.basics.files import digest, redact
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.overlay import Overlay
from priorsam.pipeline.geometry.tiles import Window, coarse_parts, nearest
from priorsam.pipeline.labels import soft
from priorsam.pipeline.labels.codes import TRANSPARENT, Census, LabelRaster
from priorsam.pipeline.labels.points import Points
from priorsam.pipeline.manifests.manifest import IGNORE, Manifest, value_key
from priorsam.pipeline.rasters.fingerprint import fingerprint
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.scenes.scene import Scene


class Laid(Overlay):
    """A label file on a scene. It is decoded before it is warped, so that its nodata tag cannot swallow a class."""

    def __init__(self, file: Raster, scene: Scene) -> None:
        image = scene.imagery.raster
        super().__init__(file.grid, image.grid, scene.imagery.grid)
        orientation, (height, width), shape = image.exif_orientation, image.grid.shape, file.grid.shape
        if file.location == image.location:
            raise PriorsamError(f"{image.label} is given as its own labels. Give the file that holds its classes.")
        # Only a quarter turn of an oblong shows whether the labels were drawn on the stored pixels.
        if orientation > 1 and not (orientation > 4 and height != width and shape == (height, width)):
            raise PriorsamError(
                f"{image.label} has an EXIF rotation, and {file.label} may have been drawn on the turned picture. "
                "Rotate the photo's pixels if it was, and remove the tag."
            )
        if not self.warped and shape != image.grid.shape:
            raise PriorsamError(
                f"{file.label} is {shape[1]} x {shape[0]} px but {image.label} is {width} x {height} px. "
                "Make them one size, or georeference both."
            )

    def read(self, window: Window, decode: Callable[[Window], np.ndarray]) -> np.ndarray:
        if not self.warped and self.source.shape == self.target.shape:
            return decode(window)
        out = np.full(window.shape, IGNORE, np.uint8)
        if self.warped:
            self.warp(out, window, decode, Resampling.nearest)
        for part in () if self.warped else coarse_parts(window, self.scale):
            source, pick = nearest(part, self.target.shape, self.source.shape)
            out[part.within(window)] = decode(source)[pick]
        return out


class RasterLabels:
    left_out: Mapping[str, set[object]] = {}
    points = Points()

    def __init__(self, location: str, scene: Scene, manifest: Manifest) -> None:
        self.file, self.soft_edges = LabelRaster(location), manifest.soft_edges
        self.label, self.fingerprint = self.file.raster.label, fingerprint(self.file.raster)
        self.laid = Laid(self.file.raster, scene)
        self.misses_image = self.laid.misses
        self.known = dict.fromkeys(map(value_key, manifest.ignore), IGNORE)
        for i, land in enumerate(manifest.classes):
            self.known |= dict.fromkeys([*map(value_key, land.value), *filter(None, [land.color])], i)
        # A background class with no value or colour of its own takes the pixels that hold nothing.
        self.empty = IGNORE if manifest.background in self.known.values() else manifest.background

    def read(self, window: Window) -> np.ndarray:
        return self.laid.read(window, self._decode)

    def _decode(self, window: Window) -> np.ndarray:
        codes = self.file.codes(window)
        present = np.unique(codes)
        classes = np.array([-1 if (found := self._class_of(code)) is None else found for code in present.tolist()])
        decoded = classes.astype(np.int16)[np.searchsorted(present, codes)]
        if classes.min() < 0:
            painted, numbers = self._painted
            wide = window.grown(soft.REACH + 2).clipped(self.file.raster.grid.shape)
            snapped = soft.snap(self.file.colours(self.file.codes(wide)), painted, self.file.raster.is_lossy)
            decoded = np.where(decoded < 0, numbers[snapped[window.within(wide)]], decoded)
        return decoded.astype(np.uint8)

    def _class_of(self, code: float) -> int | None:
        if code == TRANSPARENT:
            return self.empty
        mark, palette = self.file.mark(code), self.file.raster.palette
        by_colour, by_value = self.known.get(mark.colour or ""), self.known.get(mark.value or "")
        if palette is not None and None not in (by_colour, by_value) and by_colour != by_value:
            if (palette[:, :3] == palette[int(code), :3]).all(1).sum() == 1:
                raise PriorsamError(
                    f"{self.label} has the palette entry {mark.value} in {mark.colour}, and the manifest gives those "
                    "two different meanings. Make the classes' `value` and `color` agree with the palette."
                )
        elif palette is not None and self.file.is_empty(code) and code:
            by_colour = None  # an empty entry's colour is never shown, and may be any class's
        # A nodata tag counts only for a value that is no class: many files tag their class 0.
        choices = (by_colour, by_value) if self.file.in_colour else (by_value, by_colour)
        return next(
            (choice for choice in choices if choice is not None), self.empty if self.file.is_empty(code) else None
        )

    @cached_property
    def _painted(self) -> tuple[np.ndarray, np.ndarray]:
        """The manifest's colours and their classes, if the file's unknown values are only blends of them."""
        census, raster = self.file.census(), self.file.raster
        strays = np.array([code for code in census.pixels if self._class_of(code) is None])
        greys = {"#" + f"{int(key):02x}" * 3: i for key, i in self.known.items() if key.isdigit() and int(key) < 256}
        colours = {key: i for key, i in self.known.items() if key.startswith("#")}
        known = (colours or greys) if self.file.in_colour or raster.palette is not None else (greys or colours)
        painted = np.array([list(bytes.fromhex(key[1:])) for key in known], np.int16).reshape(-1, 3)
        if raster.dtype == np.uint8 and len(painted):
            ours, pixels = self.file.colours(strays), np.array([census.pixels[code] for code in strays.tolist()])
            solid = np.array([census.solid[code] for code in strays.tolist()])
            is_new = np.abs(ours[solid > 0, None] - painted).max(2).min(1) > (soft.APART if raster.is_lossy else 0)
            is_enough = self.soft_edges or raster.is_lossy or len(strays) >= soft.MIN_BLENDS
            if (
                is_enough
                and solid[solid > 0][is_new].sum() <= 0.02 * pixels.sum()
                and soft.are_blends(ours, pixels, painted, raster.is_lossy)
            ):
                return painted, np.array(list(known.values()))
        raise self._unknown(census)

    def _unknown(self, census: Census) -> PriorsamError:
        pixels = math.prod(self.file.raster.grid.shape)
        unknown = [
            (self.file.mark(code), count) for code, count in census.pixels.most_common() if self._class_of(code) is None
        ]
        shows_colour = self.file.in_colour or self.file.raster.palette is not None
        listed = [
            f"{mark.colour if shows_colour else mark.value} ({100 * count / pixels:.2g}% of pixels)"
            for mark, count in unknown[:3]
        ]
        more = f" and {len(unknown) - 3:,} more" if unknown[3:] else ""
        return PriorsamError(
            f"{self.label} has labels that the manifest does not know: {', '.join(listed)}{more}. "
            "Add each to a class or to `ignore`, or set `soft_edges = true` if they are blends of two classes."
        )


class ClassMasks:
    """A black and white mask for each class. Later classes lie on top, and one with no file is not on the image."""

    left_out: Mapping[str, set[object]] = {}
    points = Points()

    def __init__(self, location: str, scene: Scene, manifest: Manifest, files: Mapping[str, str]) -> None:
        self.label, self.background = redact(location), manifest.background
        self.masks = [
            (i, file := LabelRaster(files[land.layer]), Laid(file.raster, scene), _threshold(file))
            for i, land in enumerate(manifest.classes)
            if land.layer and land.layer in files
        ]
        self.fingerprint = digest((i, fingerprint(file.raster)) for i, file, *_ in self.masks)
        self.misses_image = all(laid.misses for _, _, laid, _ in self.masks)

    def read(self, window: Window) -> np.ndarray:
        out, covered = np.full(window.shape, self.background, np.uint8), np.zeros(window.shape, bool)
        for i, file, laid, threshold in self.masks:
            mask = laid.read(window, partial(_above, file, threshold))
            out[mask == 1], covered = i, covered | (mask != IGNORE)
        return np.where(covered, out, IGNORE)


def _brightness(file: LabelRaster, codes: np.ndarray) -> np.ndarray:
    return file.colours(codes).max(-1) if file.raster.dtype == np.uint8 else np.maximum(codes, 0)


def _threshold(file: LabelRaster) -> float:
    """Half way up if the mask's edges are soft. Otherwise any value is the class, as objects may be numbered."""
    census = file.census()
    top = _brightness(file, np.array([0, *census.pixels])).max()
    return max(top, 2 * soft.APART) / 2 if file.raster.is_lossy or (top == 255 and len(census.solid) <= 2) else 0


def _above(file: LabelRaster, threshold: float, window: Window) -> np.ndarray:
    return (_brightness(file, file.codes(window)) > threshold).view(np.uint8)
