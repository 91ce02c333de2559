"""Writing rasters in flat memory. GDAL does not report every failed write, so each file is read back."""

import ctypes
import errno
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from priorsam.pipeline.geometry.grid import Grid
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.outputs.output import Output
from priorsam.pipeline.rasters.raster import open_dataset

BLOCK = 256
READ_BACK = 2**22  # pixels at a time


@contextmanager
def scratch_folder(near: Path) -> Iterator[Path]:
    """On the output's disk, since the system's temporary folder is often small or in memory."""
    near.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".priorsam-", dir=near, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class Draft:
    """A one-band GeoTIFF to fill, window by window and each pixel once, inside a `with` block.

    Blocks that are never written take no space and read as nodata. `output` is where `publish` puts it.
    """

    def __init__(
        self, path: Path, grid: Grid, dtype: str, nodata: int, output: Output | None, tags: Mapping[str, str] = {}
    ) -> None:
        self.path, self.output, self._name = path, output, output.path if output else path
        self._tags = {**tags, "PRIORSAM": str(output.stamp)} if output else {}
        self._written: list[tuple[Window, int]] = []
        layout = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "sparse_ok": True, "bigtiff": "yes"}
        layout |= {"compress": "zstd", "zstd_level": 1, "count": 1, "dtype": dtype, "nodata": nodata}
        with _whole(self._name):
            self.dataset = open_dataset(str(path), "w+", driver="GTiff", **grid.profile, **layout)
            self.dataset.update_tags(**self._tags)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        with _whole(self._name):
            self.dataset.close()
            if failure is None:
                with open_dataset(str(self.path)) as file:
                    _require(self._tags.items() <= file.tags().items())
                    _require(all(zlib.crc32(file.read(1, window=w.ranges)) == crc for w, crc in self._written))

    def write(self, window: Window, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, self.dataset.dtypes[0])
        self._written.append((window, zlib.crc32(values)))
        with _whole(self._name):
            self.dataset.write(values, 1, window=window.ranges)

    def publish(self, overviews: str = "mode") -> None:
        """Copy it to a cloud-optimised GeoTIFF or a PNG. Writing a COG directly would hold it all in memory."""
        if self.output is None or self.output.done:
            return
        options: dict[str, Any] = {"driver": "PNG", "write_metadata_as_text": True}
        if not (is_png := self._name.suffix.lower() == ".png"):
            options = {"driver": "COG", "compress": "deflate", "overview_resampling": overviews, "bigtiff": "if_safer"}
        with self.output.writing() as partial, _whole(self._name), rasterio.Env(GDAL_PAM_ENABLED=False):
            copy = self.path.with_suffix(".copy")  # in the scratch folder, with whatever a failed copy leaves
            rasterio.shutil.copy(self.path, copy, **options)
            with open_dataset(str(self.path)) as draft, open_dataset(str(copy)) as file:
                _require(file.tags().get("PRIORSAM") == self._tags["PRIORSAM"])
                _require(_checksum(file, is_png) == _checksum(draft, is_png))
                levels = len(file.overviews(1))
            for level in range(levels):
                with open_dataset(str(copy), overview_level=level) as file:
                    _checksum(file, is_png)
            _require(not is_png or copy.read_bytes().endswith(b"IEND\xaeB`\x82"))
            shutil.move(copy, partial)


class _NotWhole(Exception):
    pass


def _require(condition: bool) -> None:
    if not condition:
        raise _NotWhole


@contextmanager
def _whole(name: Path) -> Iterator[None]:
    _silence_libtiff()
    try:
        with rasterio.Env():  # GDAL's own messages go to the log
            yield
    except (_NotWhole, RasterioError, CPLE_BaseError, SystemError) as error:
        raise OSError(errno.ENOSPC, "it did not reach the disk whole", str(name)) from error


@cache
def _silence_libtiff() -> None:
    """It prints a line for each failed write, past both GDAL and Python."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(rasterio.shutil.__file__).TIFFSetErrorHandler(None)


def _checksum(file: rasterio.DatasetReader, by_rows: bool) -> int:
    """A PNG can only be read from the top."""
    height = max(1, READ_BACK // file.width) if by_rows else 2 * BLOCK
    checksum, width = 0, file.width if by_rows else READ_BACK // height
    for top in range(0, file.height, height):
        for left in range(0, file.width, width):
            window = Window(top, left, height, width).clipped(file.shape)
            checksum = zlib.crc32(file.read(1, window=window.ranges), checksum)
    return checksum
