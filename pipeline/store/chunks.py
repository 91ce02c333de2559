"""Reading and writing the chunks of our own Zarr arrays.

zarr writes their metadata, and the tests read them back with it. But its own path to a chunk takes three times as long
as the codec, which would starve a GPU of crops and a cluster of tiles.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numcodecs import Zstd

from priorsam.pipeline.basics import files
from priorsam.pipeline.geometry.tiles import Tiling, Window

_CODEC = Zstd(level=1, checksum=True)
_FOR_FEATURES = Zstd(level=-1, checksum=True)  # entropy coding saves 7% of them, and makes reading ten times slower


class DamagedChunk(Exception):
    pass


@dataclass(frozen=True)
class ChunkedArray:
    """Shaped (y, x), or (bands, y, x) with all bands in each chunk."""

    location: str
    tiling: Tiling
    fill: np.generic  # also gives the type
    bands: tuple[int, ...] = ()
    written: np.ndarray | None = field(default=None, compare=False)
    """The tiles known to have a chunk. One of those that is gone is damage, and not empty ground."""

    def zarr_options(self) -> dict[str, Any]:
        """The arguments of `zarr.create_array` that describe these chunks."""
        return {
            "shape": (*self.bands, *self.tiling.scene_shape),
            "chunks": self._chunk_shape,
            "dtype": self.fill.dtype,
            "fill_value": self.fill,
            "compressors": {"name": "zstd", "configuration": {"level": self._codec.level, "checksum": True}},
        }

    def chunk(self, row: int, column: int) -> str:
        return f"{self.location}/c/{'0/' * len(self.bands)}{row}/{column}"

    def read(self, window: Window) -> np.ndarray:
        """Chunks that were never written read as `fill`."""
        out = np.full((*self.bands, *window.shape), self.fill)
        for tile, own in self.tiling.under(window):
            try:
                chunk = np.frombuffer(self._codec.decode(files.read_bytes(self.chunk(*tile))), out.dtype).reshape(
                    self._chunk_shape
                )
            except FileNotFoundError as error:
                if self.written is not None and self.written[tile]:
                    raise DamagedChunk(self.chunk(*tile)) from error
                continue
            except (RuntimeError, ValueError) as error:
                raise DamagedChunk(self.chunk(*tile)) from error
            part = own.intersection(window)
            out[..., *part.within(window)] = chunk[..., *part.within(own)]
        return out

    def write(self, window: Window, values: np.ndarray) -> int:
        """The window must be made of whole tiles. Returns the bytes stored."""
        stored = 0
        for tile, own in self.tiling.under(window):
            chunk = np.full(self._chunk_shape, self.fill)
            chunk[..., : own.height, : own.width] = values[..., *own.within(window)]
            files.write_bytes(self.chunk(*tile), encoded := self._codec.encode(chunk))
            stored += len(encoded)
        return stored

    @property
    def _codec(self) -> Zstd:
        return _FOR_FEATURES if self.fill.dtype == np.float16 else _CODEC

    @property
    def _chunk_shape(self) -> tuple[int, ...]:
        return *self.bands, self.tiling.size, self.tiling.size
