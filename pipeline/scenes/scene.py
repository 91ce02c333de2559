"""One image, and the part of it that matters."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import shapely
from affine import Affine

from priorsam.pipeline.basics.files import digest
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.shapes import burn, tiles_under, transformed
from priorsam.pipeline.geometry.tiles import Shape, Tiling, Window, positions
from priorsam.pipeline.manifests.manifest import Nodata
from priorsam.pipeline.rasters.extras import ExtraLayer, looks_like_height
from priorsam.pipeline.rasters.fingerprint import file_hash, fingerprint, is_file_hash
from priorsam.pipeline.rasters.imagery import Imagery, is_alpha
from priorsam.pipeline.rasters.raster import Raster


@dataclass(frozen=True)
class Scene:
    name: str
    image: str
    split: str | None = None
    resolution: float | None = None
    aoi: str | tuple[float, float, float, float] | None = None  # a vector file, bounds, or "all"
    label: str | None = None
    eval_label: str | None = None
    label_field: str | None = None
    nodata: Nodata = None
    extra: tuple[str, ...] = ()
    heights: tuple[int, ...] | None = None
    """Which of `extra` are heights, counted from 1. None leaves it to their names and values."""
    part: tuple[Window, ...] | None = None
    """The only windows whose tiles matter, to a job that shares the scene with others."""
    alpha_by: tuple[str, ...] | bool = field(default=True, compare=False, repr=False)
    """Whether a band of one value that is tagged alpha is transparency, or the images whose majority says so."""
    sharing: Mapping[str, frozenset[str]] = field(default_factory=dict, compare=False, repr=False)
    """The images that use each label or area file, so that one pass over a large file serves them all."""

    def __getstate__(self) -> dict[str, object]:
        """A worker needs nothing of the other scenes."""
        return vars(self) | {"imagery": self.imagery, "area": self.area, "sharing": {}}

    @cached_property
    def imagery(self) -> Imagery:
        return Imagery(Raster(self.image), self.resolution, self.nodata, self._is_alpha)

    def _is_alpha(self, raster: Raster) -> bool:
        return self.alpha_by if isinstance(self.alpha_by, bool) else _alpha_vote(self.alpha_by, raster.tags)

    @cached_property
    def extras(self) -> list[ExtraLayer]:
        return [
            ExtraLayer(file, self.imagery, looks_like_height(file) if self.heights is None else i in self.heights)
            for i, file in enumerate(self.extra, 1)
        ]

    @property
    def extras_identity(self) -> list[tuple[str, bool]]:
        return [(fingerprint(layer.imagery.raster), layer.is_height) for layer in self.extras]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.imagery.raster)

    @property
    def filled_fingerprint(self) -> str:
        """Also changes with the fill, which is hidden from SAM and the network."""
        return f"{self.fingerprint}-{digest(fill)[:8]}" if (fill := self.imagery.fill) else self.fingerprint

    def known_as(self, recorded: Collection[str], own: str | None = None) -> str | None:
        """Which of the fingerprints in a store or a run is this image's."""
        if (own := own or self.fingerprint) in recorded:
            return own
        if not any(map(is_file_hash, recorded)):
            return None
        hashes = (file_hash(self.imagery.raster, without_overviews=without) for without in (False, True))
        return next((each for each in hashes if each in recorded), None)

    @property
    def content(self) -> tuple[str, Shape]:
        """Equal for scenes with the same pixels, whatever their names."""
        return self.filled_fingerprint, self.imagery.grid.shape

    @property
    def key(self) -> str:
        """`content`, as one word."""
        return digest(self.content)

    @cached_property
    def area(self) -> shapely.STRtree | None:
        """The area of interest as polygons in pixel coordinates, or None for the whole image."""
        if self.aoi is None or self.aoi == "all":
            return None
        grid = self.imagery.grid
        if isinstance(self.aoi, str):
            from priorsam.pipeline.vectors.features import polygons_on

            shapes = polygons_on(self.aoi, self.imagery, self.sharing.get(self.aoi))
        else:
            native = self.imagery.raster.grid
            to_pixels = (
                Affine.scale(*np.divide(grid.shape, native.shape)[::-1])
                if grid.transform.is_identity
                else ~grid.transform
            )
            shapes = transformed(np.array([shapely.box(*self.aoi)]), to_pixels)
        shapes = shapely.intersection(shapes, shapely.box(*Window(0, 0, *grid.shape).bounds))
        return shapely.STRtree(shapes[shapely.area(shapes) > 0])

    @property
    def area_identity(self) -> str | None:
        return None if self.area is None else digest(shapely.to_wkt(self.area.geometries, rounding_precision=2))

    def read(self, window: Window, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """As `Imagery.read`, but ground outside the area of interest is not valid either."""
        pixels, valid = self.imagery.read(window, bands)
        if self.area is None:
            return pixels, valid
        valid &= burn(self.area, window) > 0
        return np.where(valid, pixels, 0), valid

    def inputs(self, window: Window, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """As `read`, with the bands of the extra layers after `bands`. Those are NaN in their voids."""
        pixels, valid = self.read(window, bands)
        if not self.extra:
            return pixels, valid
        return np.concatenate([pixels, *(layer.read(window) for layer in self.extras)], dtype=np.float32), valid

    def valid(self, window: Window) -> np.ndarray:
        valid = self.imagery.valid(window)
        return valid if self.area is None else valid & (burn(self.area, window) > 0)

    def possible_tiles(self, size: int) -> np.ndarray:
        """The tiles that may hold a valid pixel, found without reading any."""
        tiling, tiles = Tiling(self.imagery.grid.shape, size), self.imagery.possible_tiles(size)
        if self.part is not None:
            wanted = np.zeros_like(tiles)
            for window in self.part:
                wanted[tiling.touched(window).slices] = True
            tiles &= wanted
        return tiles if self.area is None else tiles & tiles_under(self.area.geometries, tiling)

    def tiles(self, size: int, known: np.ndarray | None = None) -> np.ndarray:
        """The tiles that hold any valid pixel. Those `known` to hold imagery are not read again."""
        tiling, tiles = Tiling(self.imagery.grid.shape, size), self.possible_tiles(size)
        if self.area is not None:
            for tile in positions(tiles):
                tiles[tile] = burn(self.area, tiling.window(*tile)).any()
        if self.imagery.has_gaps:
            for tile in positions(tiles if known is None else tiles & ~known):
                tiles[tile] = self.valid(tiling.window(*tile)).any()
        return tiles


@lru_cache(maxsize=4)
def _alpha_vote(images: tuple[str, ...], tags: tuple[str, ...]) -> bool:
    votes = []
    for image in images:
        with suppress(PriorsamError):  # reported where that scene is read
            if (raster := Raster(image)).tags == tags:
                votes.append(is_alpha(raster))
    return votes.count(True) >= votes.count(False)
