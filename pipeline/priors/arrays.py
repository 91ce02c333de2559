"""One scene's arrays in a prior store."""

import os
from functools import lru_cache
from typing import Any

import numpy as np
import zarr
from zarr.codecs import ZstdCodec
from zarr.storage import MemoryStore

from priorsam.pipeline import files
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.store import ARRAYS, SceneRecord
from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.tiles import Tiling, Window

MISSING: dict[str, np.unsignedinteger] = {"sgo": np.uint16(65535), "sgb": np.uint8(255)}
"""Fill values, so that no reader takes a missing tile for one with no objects."""

MAX_WINDOW_OBJECTS = 1024
"""Ids in a window are below this. A fixed bound keeps tensor shapes static."""


def create_arrays(store: str, record: SceneRecord) -> None:
    """Made in memory and copied, since zarr would refuse, or wipe, arrays that another job has just made."""
    grid = Grid.from_json(record.grid)
    keys: dict[str, Any] = {}
    group = zarr.create_group(MemoryStore(keys))
    a, b, c, d, e, f = grid.transform[:6]
    # Coordinates along one axis cannot describe a rotated grid. Readers then use GeoTransform.
    for axis, size, step, origin in () if b or d else (("y", grid.shape[0], e, f), ("x", grid.shape[1], a, c)):
        group.create_array(
            axis, data=origin + step * (np.arange(size) + 0.5), dimension_names=[axis], fill_value=np.nan
        )
    reference = {"GeoTransform": " ".join(map(repr, grid.transform.to_gdal()))}
    if grid.wkt and not grid.gcps:
        reference["crs_wkt"] = grid.wkt
    group.create_array("spatial_ref", shape=(), dtype="int32", attributes=dict(reference))
    for name, fill in MISSING.items():
        group.create_array(
            name,
            shape=grid.shape,
            chunks=(record.tile, record.tile),
            dtype=fill.dtype,
            fill_value=fill,
            compressors=ZstdCodec(level=1, checksum=True),
            dimension_names=["y", "x"],
            attributes={"grid_mapping": "spatial_ref", "coordinates": "spatial_ref"},
        )
    for name in ARRAYS:
        for key in sorted(key for key in keys if key.startswith(f"{name}/")):
            files.write_bytes(f"{store}/{record.name}/{key}", keys[key].to_bytes())


class ScenePriors:
    """Reads and writes one scene's SGO and SGB. Opens nothing until used, so it can be sent to another process."""

    def __init__(self, store: str, record: SceneRecord) -> None:
        self.store, self.name, self.tiling = store, record.name, record.tiling

    def has_tile(self, row: int, column: int) -> bool:
        return all(files.exists(f"{self.store}/{self.name}/{name}/c/{row}/{column}") for name in MISSING)

    def write(self, window: Window, sgo: np.ndarray, sgb: np.ndarray) -> None:
        self._array("sgo")[window.slices] = sgo
        self._array("sgb")[window.slices] = sgb

    def read_layer(self, name: str, window: Window) -> np.ndarray:
        """As stored, fill values included."""
        try:
            return self._array(name)[window.slices]
        except (RuntimeError, ValueError) as error:
            store = files.redact(self.store)
            raise PriorsamError(
                f"{store} has a damaged chunk in '{self.name}'. "
                "Run `priorsam priors status --verify` on it, then build again."
            ) from error

    def read_ids(self, window: Window) -> np.ndarray:
        """Objects numbered from 1 within the window, so that those of different tiles differ."""
        stored = self.read_layer("sgo", window)
        ids, count = np.zeros(window.shape, np.int32), 0
        tiles = self.tiling.touched(window)
        for row, column in np.ndindex(tiles.shape):
            part = self.tiling.window(tiles.top + row, tiles.left + column).intersection(window).within(window)
            if stored[part][0, 0] != MISSING["sgo"]:
                present = np.bincount(stored[part].ravel()) > 0
                present[0] = False
                ids[part] = ((present.cumsum() + count) * present).astype(np.int32).take(stored[part])
                count += int(present.sum())
        return ids

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """What the network takes: ids below `MAX_WINDOW_OBJECTS`, and boundaries. Unwritten tiles have neither."""
        return limit_objects(self.read_ids(window)), self.read_layer("sgb", window) == 1

    def _array(self, layer: str) -> Any:
        return _open_array(f"{self.store}/{self.name}/{layer}", self.tiling, os.getpid())


@lru_cache(maxsize=1024)
def _open_array(location: str, tiling: Tiling, process: int) -> Any:
    """Keyed by tiling, which is all of the metadata that can change, and by process, as S3 clients do not fork."""
    return zarr.open_array(location, mode="r+", zarr_format=3)


def limit_objects(ids: np.ndarray) -> np.ndarray:
    """Renumber from 1 if any id is past the bound. If there are still too many, the smallest objects go."""
    if ids.max(initial=0) < MAX_WINDOW_OBJECTS:
        return ids
    largest = 1 + np.argsort(-np.bincount(ids.ravel())[1:], kind="stable")[: MAX_WINDOW_OBJECTS - 1]
    renumbered = np.zeros(ids.max() + 1, np.int32)
    renumbered[largest] = np.arange(1, len(largest) + 1)
    return renumbered[ids]
