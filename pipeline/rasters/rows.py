"""Windows of a raster that is stored in whole rows: a PNG, a JPEG or a striped TIFF.

Each window decodes the full width. Where GDAL's cache cannot hold a row of windows, the next one decodes it all again,
and a PNG does so from the top of the file. So decoded rows wait in a temporary file, and memory stays flat.
"""

import tempfile
import weakref
from collections.abc import Callable

import numpy as np

from priorsam.pipeline.geometry.tiles import Shape, Window

STRIP_BYTES, KEPT_BYTES, KEPT_ROWS = 2**22, 2**30, 4096


class RowCache:
    def __init__(
        self, decode: Callable[[Window], np.ndarray], bands: int, shape: Shape, dtype: np.dtype, from_top: bool
    ) -> None:
        self.decode, self.bands, self.shape, self.dtype = decode, bands, shape, dtype
        self.row_bytes = bands * shape[1] * dtype.itemsize
        self.height = max(1, STRIP_BYTES // self.row_bytes)
        self.slots = -(-max(KEPT_ROWS, KEPT_BYTES // self.row_bytes) // self.height)
        self.held: dict[int, int] = {}  # each slot's strip
        self.from_top, self.next = from_top, 0
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def read(self, window: Window) -> np.ndarray:
        out = np.empty((window.height, window.width, self.bands), self.dtype)
        for row, pixels in enumerate(out, window.top):
            strip, within = divmod(row, self.height)
            if self.held.get(slot := strip % self.slots) != strip:
                # A decoder that starts from the top passes the rows before it anyway, and they may be asked for next.
                first = max(self.next, strip + 1 - self.slots) if self.from_top and strip > self.next else strip
                for passed in range(first, strip + 1):
                    self._load(passed)
            self.file.seek((slot * self.height + within) * self.row_bytes + window.left * pixels[0].nbytes)
            self.file.readinto(pixels.data)
        return np.ascontiguousarray(np.moveaxis(out, 2, 0))

    def _load(self, strip: int) -> None:
        pixels = self.decode(Window(strip * self.height, 0, self.height, self.shape[1]).clipped(self.shape))
        self.held.pop(slot := strip % self.slots, None)
        self.file.seek(slot * self.height * self.row_bytes)
        data = np.stack(list(pixels), axis=2).data.cast("B")
        while data:
            data = data[self.file.write(data) :]
        self.held[slot], self.next = strip, strip + 1
