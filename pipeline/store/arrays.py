"""One scene's arrays in a prior store."""

from typing import Any

import numpy as np

from priorsam.pipeline.basics import files
from priorsam.pipeline.errors import PriorsamError, Stopped
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.store.chunks import ChunkedArray, DamagedChunk
from priorsam.pipeline.store.store import ARRAYS, SceneRecord, read_record

MISSING: dict[str, np.unsignedinteger] = {"sgo": np.uint16(65535), "sgb": np.uint8(255)}
"""Fill values, so that no reader takes a missing tile for one with no objects."""

MAX_WINDOW_OBJECTS = 1024
"""Ids in a window are below this. A fixed bound keeps tensor shapes static."""


def create_arrays(store: str, record: SceneRecord) -> None:
    """Made in memory and copied, since zarr would refuse, or wipe, arrays that another job has just made."""
    import zarr  # here, so that reading a store starts quickly

    from priorsam.pipeline.geometry.grid import Grid

    grid = Grid.from_json(record.grid)
    keys: dict[str, Any] = {}
    group = zarr.create_group(keys)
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
    for name, layer in ScenePriors(store, record).layers.items():
        attributes: dict[str, Any] = {"grid_mapping": "spatial_ref", "coordinates": "spatial_ref"}
        group.create_array(name, dimension_names=["y", "x"], attributes=attributes, **layer.zarr_options())
    for name in ARRAYS:
        for key in sorted(key for key in keys if key.startswith(f"{name}/")):
            files.write_bytes(f"{store}/{record.name}/{key}", keys[key].to_bytes())


class ScenePriors:
    """Reads and writes one scene's SGO and SGB. Opens nothing until used, so it can be sent to another process."""

    def __init__(self, store: str, record: SceneRecord, done: np.ndarray | None = None) -> None:
        self.store, self.name, self.tiling = store, record.name, record.tiling
        self.edition, self.precision = record.edition, record.precision
        self.layers = {
            name: ChunkedArray(f"{store}/{record.name}/{name}", self.tiling, fill, written=done)
            for name, fill in MISSING.items()
        }

    def has_tile(self, row: int, column: int) -> bool:
        return all(files.exists(layer.chunk(row, column)) for layer in self.layers.values())

    def discard(self, row: int, column: int) -> None:
        for layer in self.layers.values():
            files.remove(layer.chunk(row, column))

    def write(self, window: Window, sgo: np.ndarray, sgb: np.ndarray) -> None:
        self.require_current()
        self.layers["sgo"].write(window, sgo)
        self.layers["sgb"].write(window, sgb)
        try:
            self.require_current()
        except Stopped:
            for tile, _ in self.tiling.under(window):
                self.discard(*tile)
            raise

    def require_current(self) -> None:
        """Asked after each read and write, so no lock has to be held for hours."""
        if (record := read_record(self.store, self.name)) is None or record.edition != self.edition:
            raise Stopped(
                f"Another command rebuilt or deleted '{self.name}' in {files.redact(self.store)} while it was in use. "
                "Run this one again."
            )

    def read_layer(self, name: str, window: Window) -> np.ndarray:
        """As stored, fill values included."""
        try:
            values = self.layers[name].read(window)
        except DamagedChunk as error:
            self.require_current()
            store = files.redact(self.store)
            raise PriorsamError(
                f"{store} has a damaged or missing chunk in '{self.name}'. "
                "Run `priorsam priors status --verify` on it, then build again."
            ) from error
        self.require_current()
        return values

    def read_ids(self, window: Window) -> np.ndarray:
        """Objects numbered from 1 within the window, so that those of different tiles differ."""
        stored = self.read_layer("sgo", window)
        ids, count = np.zeros(window.shape, np.int32), 0
        for _, tile in self.tiling.under(window):
            part = tile.intersection(window).within(window)
            if stored[part][0, 0] != MISSING["sgo"]:
                present = np.bincount(stored[part].ravel()) > 0
                present[0] = False
                ids[part] = ((present.cumsum() + count) * present).astype(np.int32).take(stored[part])
                count += int(present.sum())
        return ids

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """What the network takes: ids below `MAX_WINDOW_OBJECTS`, and boundaries. Unwritten tiles have neither."""
        return limit_objects(self.read_ids(window)), self.read_layer("sgb", window) == 1


def limit_objects(ids: np.ndarray) -> np.ndarray:
    """Renumber from 1 if any id is past the bound. If there are still too many, the smallest objects go."""
    if ids.max(initial=0) < MAX_WINDOW_OBJECTS:
        return ids
    largest = 1 + np.argsort(-np.bincount(ids.ravel())[1:], kind="stable")[: MAX_WINDOW_OBJECTS - 1]
    renumbered = np.zeros(ids.max() + 1, np.int32)
    renumbered[largest] = np.arange(1, len(largest) + 1)
    return renumbered[ids]
