"""Where a raster's pixels lie on the ground."""

import os
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import rasterio.warp
from affine import Affine
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.io import DatasetReader
from rasterio.rpc import RPC
from rasterio.transform import GCPTransformer, RPCTransformer

from priorsam.pipeline.geometry.tiles import Shape, Window

GEOCENTRIC = "EPSG:4978"
IDENTITY = Affine.identity()
LATTICE = 17


_parsed = lru_cache(maxsize=64)(CRS.from_wkt)


def _drop_foreign_proj() -> None:
    """PostGIS, QGIS and conda point these at the database of their own PROJ, which ours may be unable to read."""
    if {"PROJ_DATA", "PROJ_LIB"} & os.environ.keys():
        try:
            with rasterio.Env():
                CRS.from_epsg(4978)
        except CRSError:
            if ours := rasterio.env.PROJDataFinder().search():
                rasterio.env.set_proj_data_search_path(ours)


_drop_foreign_proj()


def is_on_earth(crs: CRS | None) -> bool:
    return crs is not None and (crs.is_projected or crs.is_geographic)


def _geocentric(points: np.ndarray, crs: CRS | None) -> np.ndarray:
    """NaN for points in space, such as the corners of a whole-disc image."""
    try:
        placed = np.transpose(rasterio.warp.transform(crs, GEOCENTRIC, *points.T, np.zeros(len(points))))
    except CPLE_BaseError:
        halves = np.array_split(points, 2)
        return (
            np.concatenate([_geocentric(half, crs) for half in halves]) if len(points) > 1 else np.full((1, 3), np.nan)
        )
    return np.where(np.isfinite(placed), placed, np.nan)


@dataclass(frozen=True)
class Grid:
    shape: Shape
    transform: Affine = IDENTITY
    wkt: str | None = None
    gcps: tuple[tuple[float, ...], ...] = ()  # row, column, x, y, z. They stand in for a transform
    rpcs: tuple[tuple[str, str], ...] = ()  # GDAL's metadata. These place a satellite scene that has neither

    @classmethod
    def of(cls, dataset: DatasetReader, crs: CRS | None = None) -> "Grid":
        """`crs` is for a file that has none of its own."""
        crs = dataset.crs or crs
        points, points_crs = dataset.gcps
        if points and dataset.transform.is_identity:
            gcps = tuple((point.row, point.col, point.x, point.y, point.z) for point in points)
            return cls(dataset.shape, IDENTITY, points_crs.to_wkt() if points_crs else None, gcps)
        rpcs = tuple(sorted(dataset.rpcs.to_gdal().items())) if dataset.rpcs else ()
        return cls(dataset.shape, dataset.transform, crs.to_wkt() if crs else None, (), rpcs)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Grid":
        gcps, rpcs = (tuple(map(tuple, values.get(key, ()))) for key in ("gcps", "rpcs"))
        return cls(tuple(values["shape"]), Affine(*values["transform"]), values["crs"], gcps, rpcs)

    def to_json(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "transform": self.transform[:6],
            "crs": self.wkt,
            "gcps": self.gcps,
            "rpcs": self.rpcs,
        }

    @property
    def crs(self) -> CRS | None:
        return _parsed(self.wkt) if self.wkt else None

    @property
    def is_georeferenced(self) -> bool:
        """True if the transform places the pixels on the Earth."""
        return is_on_earth(self.crs) and not self.transform.is_identity

    @property
    def profile(self) -> dict[str, Any]:
        """Arguments for `rasterio.open` that put a new file on this grid."""
        size: dict[str, Any] = {"height": self.shape[0], "width": self.shape[1]}
        if self.rpcs:
            size["rpcs"] = RPC.from_gdal(dict(self.rpcs))
        if self.gcps:
            return {**size, "crs": self.crs or CRS(), "gcps": [GroundControlPoint(*point) for point in self.gcps]}
        return {**size, "crs": self.crs, "transform": None if self.transform.is_identity else self.transform}

    @cached_property
    def pixel_size(self) -> tuple[float, float] | None:
        """A central pixel's height and width in metres on the ground, which map units often are not."""
        if not (self.is_placed and (crs := self.world_crs)) or (
            self.transform.is_identity and not (self.gcps or self.rpcs)
        ):
            return None
        points = self.to_world(np.array(self.shape[::-1]) / 2 + [[0, 0], [0, 1], [1, 0]])
        try:
            if is_on_earth(crs):
                centre, below, beside = np.array(rasterio.warp.transform(crs, GEOCENTRIC, *points.T, [0, 0, 0])).T
            else:
                centre, below, beside = points * crs.units_factor[1]
        except (CPLE_BaseError, CRSError):
            return None
        return float(np.linalg.norm(below - centre)), float(np.linalg.norm(beside - centre))

    def ground_areas(self, window: Window) -> np.ndarray:
        """Each pixel's square metres on the ellipsoid, or 1 where the pixel size is unknown."""
        if (size := self.pixel_size) is None or not is_on_earth(self.world_crs):
            return np.full(window.shape, size[0] * size[1] if size else 1.0)
        # Exact at a lattice of pixels, and interpolated between them.
        ys, xs = (np.linspace(run.start, run.stop - 1, min(LATTICE, run.stop - run.start)) for run in window.slices)
        corners = np.stack(np.meshgrid(xs, ys), 2) + np.array([[0, 0], [1, 1], [1, 0], [0, 1]])[:, None, None]
        a, b, c, d = _geocentric(self.to_world(corners.reshape(-1, 2)), self.world_crs).reshape(4, -1, 3)
        areas = np.nan_to_num(np.linalg.norm(np.cross(b - a, d - c), axis=1)).reshape(len(ys), len(xs)) / 2
        down, across = (
            np.array([np.interp(np.arange(run.start, run.stop), knots, one) for one in np.eye(len(knots))])
            for run, knots in zip(window.slices, (ys, xs), strict=True)
        )
        return down.T @ areas @ across

    @property
    def is_placed(self) -> bool:
        """True if the pixels have a place in some coordinates. Programs give plain pictures a grid of unit pixels."""
        a, b, c, d, e, f = self.transform[:6]
        is_plain = (a, b, d, abs(e)) == (1, 0, 0, 1) and abs(c) <= 1 and min(abs(f), abs(abs(f) - self.shape[0])) <= 1
        return len(self.gcps) >= 3 or bool(self.rpcs) or self.is_georeferenced or not is_plain

    @property
    def world_crs(self) -> CRS | None:
        """The CRS of `to_world`, however the pixels are placed."""
        return CRS.from_epsg(4326) if self._by_rpcs else self.crs

    def to_world(self, points: np.ndarray, *, inverse: bool = False) -> np.ndarray:
        """(n, 2) pixel coordinates as coordinates in `world_crs`, or the reverse."""
        if not (len(points) and (self._by_rpcs or len(self.gcps) >= 3)):
            return np.column_stack((~self.transform if inverse else self.transform) @ tuple(points.T))
        profile = self.profile
        height = profile["rpcs"].height_off if self._by_rpcs else 0
        with RPCTransformer(profile["rpcs"]) if self._by_rpcs else GCPTransformer(profile["gcps"]) as transformer:
            if inverse:
                return np.column_stack(transformer.rowcol(*points.T, height, op=np.positive)[::-1])
            return np.column_stack(transformer.xy(*points.T[::-1], height, offset="ul"))

    @property
    def _by_rpcs(self) -> bool:
        return bool(self.rpcs) and self.transform.is_identity

    def matches(self, other: "Grid") -> bool:
        """True if the pixels coincide, to a hundredth of one."""
        corners = [(0, 0), (self.shape[1], 0), (0, self.shape[0])]
        moved = [~other.transform @ self.transform @ corner for corner in corners]
        same_crs = self.crs == other.crs or not (self.crs and other.crs)
        return self.shape == other.shape and same_crs and np.allclose(moved, corners, rtol=0, atol=0.01)

    def resized(self, shape: Shape) -> "Grid":
        """The same ground in another number of pixels."""
        if shape == self.shape:
            return self
        y_scale, x_scale = self.shape[0] / shape[0], self.shape[1] / shape[1]
        if self.gcps:
            return replace(
                self,
                shape=shape,
                gcps=tuple((row / y_scale, column / x_scale, *place) for row, column, *place in self.gcps),
            )
        if self._by_rpcs:
            rpcs = dict(self.rpcs)
            for axis, scale in (("LINE", y_scale), ("SAMP", x_scale)):  # they count from the first pixel's centre
                rpcs[f"{axis}_OFF"] = repr((float(rpcs[f"{axis}_OFF"]) + 0.5) / scale - 0.5)
                rpcs[f"{axis}_SCALE"] = repr(float(rpcs[f"{axis}_SCALE"]) / scale)
            return replace(self, shape=shape, rpcs=tuple(rpcs.items()))
        return replace(self, shape=shape, transform=self.transform @ Affine.scale(x_scale, y_scale), rpcs=())

    @property
    def area_unit(self) -> str:
        """That of `ground_areas`, as it ends a column's name."""
        return "m2" if self.pixel_size else "px"

    def window_transform(self, window: Window) -> Affine:
        return self.transform @ Affine.translation(window.left, window.top)
