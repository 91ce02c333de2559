"""One image, and the part of it that matters."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import shapely

from priorsam.pipeline.files import digest
from priorsam.pipeline.scenes.fingerprint import file_hash, fingerprint, is_file_hash
from priorsam.pipeline.scenes.imagery import Imagery
from priorsam.pipeline.scenes.raster import Raster
from priorsam.pipeline.scenes.shapes import burn, tiles_under, transformed
from priorsam.pipeline.scenes.tiles import Shape, Tiling, Window, positions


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
    sharing: Mapping[str, frozenset[str]] = field(default_factory=dict, compare=False, repr=False)
    """The images that use each label or area file, so that one pass over a large file serves them all."""

    @cached_property
    def imagery(self) -> Imagery:
        return Imagery(Raster(self.image), self.resolution)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.imagery.raster)

    def known_as(self, recorded: Collection[str]) -> str | None:
        """Which of the fingerprints in a store or a run is this image's."""
        if self.fingerprint in recorded:
            return self.fingerprint
        if not any(map(is_file_hash, recorded)):
            return None
        hashes = (file_hash(self.imagery.raster, without_overviews=without) for without in (False, True))
        return next((each for each in hashes if each in recorded), None)

    @property
    def content(self) -> tuple[str, Shape]:
        """Equal for scenes with the same pixels, whatever their names."""
        return self.fingerprint, self.imagery.grid.shape

    @cached_property
    def area(self) -> shapely.STRtree | None:
        """The area of interest as polygons in pixel coordinates, or None for the whole image."""
        if self.aoi is None or self.aoi == "all":
            return None
        grid = self.imagery.grid
        if isinstance(self.aoi, str):
            from priorsam.pipeline.scenes.vectors import polygons_on

            shapes = polygons_on(self.aoi, self.imagery, self.sharing.get(self.aoi))
        else:
            shapes = transformed(np.array([shapely.box(*self.aoi)]), ~grid.transform)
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

    def valid(self, window: Window) -> np.ndarray:
        valid = self.imagery.valid(window)
        return valid if self.area is None else valid & (burn(self.area, window) > 0)

    def tiles(self, size: int, known: np.ndarray | None = None) -> np.ndarray:
        """The tiles that hold any valid pixel. Those `known` to hold imagery are not read again."""
        tiling = Tiling(self.imagery.grid.shape, size)
        tiles = self.imagery.possible_tiles(size)
        if self.area is not None:
            tiles &= tiles_under(self.area.geometries, tiling)
            for tile in positions(tiles):
                tiles[tile] = burn(self.area, tiling.window(*tile)).any()
        if self.imagery.has_gaps:
            for tile in positions(tiles if known is None else tiles & ~known):
                tiles[tile] = self.valid(tiling.window(*tile)).any()
        return tiles
