"""Where a raster's pixels lie on the ground."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import rasterio.warp
from affine import Affine
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.transform import from_gcps

from priorsam.pipeline.scenes.tiles import Shape, Window

GEOCENTRIC = "EPSG:4978"
IDENTITY = Affine.identity()


@dataclass(frozen=True)
class Grid:
    shape: Shape
    transform: Affine = IDENTITY
    wkt: str | None = None
    gcps: tuple[tuple[float, ...], ...] = ()  # row, column, x, y, z. They stand in for a transform

    @classmethod
    def of(cls, dataset: DatasetReader) -> "Grid":
        points, points_crs = dataset.gcps
        if points and dataset.transform.is_identity:
            gcps = tuple((point.row, point.col, point.x, point.y, point.z) for point in points)
            return cls(dataset.shape, IDENTITY, points_crs.to_wkt() if points_crs else None, gcps)
        return cls(dataset.shape, dataset.transform, dataset.crs.to_wkt() if dataset.crs else None)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Grid":
        return cls(
            tuple(values["shape"]), Affine(*values["transform"]), values["crs"], tuple(map(tuple, values["gcps"]))
        )

    def to_json(self) -> dict[str, Any]:
        return {"shape": self.shape, "transform": self.transform[:6], "crs": self.wkt, "gcps": self.gcps}

    @property
    def crs(self) -> CRS | None:
        return CRS.from_wkt(self.wkt) if self.wkt else None

    @property
    def affine(self) -> Affine:
        """The transform, or the best fit to the control points."""
        return from_gcps(self.profile["gcps"]) if self.gcps else self.transform

    @property
    def is_georeferenced(self) -> bool:
        """True if the transform places the pixels on the Earth."""
        crs = self.crs
        return crs is not None and (crs.is_projected or crs.is_geographic) and not self.transform.is_identity

    @property
    def profile(self) -> dict[str, Any]:
        """Arguments for `rasterio.open` that put a new file on this grid."""
        size = {"height": self.shape[0], "width": self.shape[1]}
        if self.gcps:
            return {**size, "crs": self.crs or CRS(), "gcps": [GroundControlPoint(*point) for point in self.gcps]}
        return {**size, "crs": self.crs, "transform": None if self.transform.is_identity else self.transform}

    @cached_property
    def pixel_size(self) -> tuple[float, float] | None:
        """A central pixel's height and width in metres on the ground, which map units often are not."""
        if not self.is_georeferenced:
            return None
        y, x = self.shape[0] / 2, self.shape[1] / 2
        xs, ys = zip(*(self.transform @ point for point in ((x, y), (x, y + 1), (x + 1, y))), strict=True)
        try:
            centre, below, beside = np.array(rasterio.warp.transform(self.crs, GEOCENTRIC, xs, ys, [0, 0, 0])).T
        except CPLE_BaseError:
            return None
        return float(np.linalg.norm(below - centre)), float(np.linalg.norm(beside - centre))

    def matches(self, other: "Grid") -> bool:
        """True if the pixels coincide, to a hundredth of one."""
        corners = [(0, 0), (self.shape[1], 0), (0, self.shape[0])]
        moved = [~other.transform @ self.transform @ corner for corner in corners]
        return self.shape == other.shape and self.crs == other.crs and np.allclose(moved, corners, rtol=0, atol=0.01)

    def resized(self, shape: Shape) -> "Grid":
        """The same ground in another number of pixels."""
        if shape == self.shape:
            return self
        y_scale, x_scale = self.shape[0] / shape[0], self.shape[1] / shape[1]
        return replace(self, shape=shape, transform=self.transform @ Affine.scale(x_scale, y_scale))

    def window_transform(self, window: Window) -> Affine:
        return self.transform @ Affine.translation(window.left, window.top)
