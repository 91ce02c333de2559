"""One raster file: its header and its raw pixels."""

import atexit
import os
import re
import threading
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from urllib.parse import urlsplit
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
import shapely
from rasterio._env import del_gdal_config, get_gdal_config, set_gdal_config
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.enums import MaskFlags
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from priorsam.pipeline.basics.files import exists, filesystem, is_remote, read_text, redact, write_bytes
from priorsam.pipeline.basics.guest import on_leaving
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.grid import Grid
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.rasters.rows import RowCache
from priorsam.pipeline.rasters.stacks import members, stack_xml

MAX_SIDE, MAX_BANDS = 2_000_000, 32
BLOCK_CACHE = 16 * 2**20  # GDAL's default is 5% of the machine's memory, in every process

_LOSSY = ("JPEG", "WEBP")


class Raster:
    """Cheap to pickle, and safe to use from any thread or process: each opens its own handle."""

    def __init__(self, location: str) -> None:
        self.location, self.label, self._token = location, redact(location), uuid.uuid4().int
        with self._open() as dataset:
            if not dataset.count or max(dataset.shape) > MAX_SIDE or dataset.count > MAX_BANDS:
                raise PriorsamError(
                    f"{self.label} is {dataset.width:,} x {dataset.height:,} px with {dataset.count} bands. "
                    f"The limits are {MAX_SIDE:,} px a side and 1 to {MAX_BANDS} bands. "
                    "Cut it down with gdal_translate."
                )
            if "complex" in dataset.dtypes[0] or len(set(dataset.dtypes)) > 1:
                raise PriorsamError(
                    f"{self.label} has bands of type {', '.join(dataset.dtypes)}. Convert to one real type."
                )
            self.is_stack = dataset.name.startswith("<VRT")
            self.prj = None if dataset.crs or dataset.transform.is_identity else _prj_beside(location)
            self.grid = Grid.of(dataset, self.prj)
            self.dtype = np.dtype(dataset.dtypes[0])
            self.tags: tuple[str, ...] = tuple(tag.name for tag in dataset.colorinterp)
            self.nodata: float | None = dataset.nodata
            colour = dataset.tags().get("NODATA_VALUES", "").split()
            self.band_nodata: tuple[float | None, ...] = (
                tuple(map(float, colour)) if len(colour) == dataset.count else dataset.nodatavals
            )
            self.is_lossy = dataset.driver in _LOSSY or dataset.tags(ns="IMAGE_STRUCTURE").get(
                "COMPRESSION", ""
            ).endswith(_LOSSY)
            self.has_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
            self.driver: str = dataset.driver
            self.is_mosaic = self.driver == "VRT" and not self.is_stack
            # See rows.py. Only a TIFF can start at any row.
            rows = min(dataset.height, 1024) if self.driver == "GTiff" else dataset.height
            in_rows = dataset.block_shapes[0][1] == dataset.width and self.driver != "VRT"
            self._by_rows = in_rows and rows * dataset.width * dataset.count * self.dtype.itemsize > BLOCK_CACHE // 2
            self.palette = _palette(dataset) if self.tags == ("palette",) else None

    @property
    def files(self) -> list[str]:
        """The file itself, then its sidecars and a mosaic's sources. For a stack, the files of its bands."""
        if self.is_stack:
            return members(self.location) or [self.location]
        with self._open() as dataset:
            return [_location(file) for file in dataset.files]

    @property
    def vrt(self) -> str:
        """Its description as GDAL writes it, with any class names and attribute table."""
        with self._open() as dataset, rasterio.MemoryFile(ext=".vrt") as memory:
            if self.is_mosaic:
                return dataset.tags(ns="xml:VRT")["xml:VRT"]
            rasterio.shutil.copy(dataset, memory.name, driver="VRT")
            return memory.read().decode(errors="replace")

    @property
    def exif_orientation(self) -> int:
        with self._open() as dataset:
            return int(dataset.tags().get("EXIF_Orientation", 1))

    def read(self, window: Window, bands: Sequence[int] | None = None) -> np.ndarray:
        with self._open() as dataset:
            if not self._by_rows:
                return dataset.read(bands, window=window.ranges)
            pixels = _rows(dataset).read(window.clipped(self.grid.shape))
            return pixels if bands is None else pixels[[band - 1 for band in bands]]

    def band(self, window: Window) -> np.ndarray:
        """The first."""
        return self.read(window, [1])[0]

    def blocks(self, size: int, nodata: int) -> Iterator[tuple[Window, np.ndarray]]:
        """The first band in reading order, without the blocks that are all `nodata`."""
        for window in Tiling(self.grid.shape, size).windows():
            if ((values := self.band(window)) != nodata).any():
                yield window, values

    def read_mask(self, window: Window) -> np.ndarray:
        with self._open() as dataset:
            return dataset.read_masks(1, window=window.ranges) > 0

    def check_whole(self) -> None:
        """A file that was cut short fails at its last pixel, so find that out before any long work."""
        with self._open() as dataset:
            dataset.read(window=Window(self.grid.shape[0] - 1, self.grid.shape[1] - 1, 1, 1).ranges)
        for file in self.files[1:] if self.is_mosaic else ():
            if not file.lower().endswith((".ovr", ".msk", ".xml")):
                Raster(file).check_whole()

    def pieces(self) -> shapely.STRtree | None:
        """For a mosaic, the pixel boxes of its sources. There is no imagery outside them."""
        return _pieces(self.location, self._token) if self.is_mosaic else None

    @contextmanager
    def _open(self) -> Iterator[DatasetReader]:
        try:
            yield _handle(self.location, self._token, os.getpid(), threading.get_ident())
        except (RasterioError, CPLE_BaseError) as error:
            if "No such file" in str(error):
                raise PriorsamError(f"{self.label} does not exist.") from None
            cause = redact(error.__cause__ or error).strip().splitlines()[0].rstrip(".")
            if is_remote(self.location):
                raise PriorsamError(
                    f"Cannot read {self.label} ({cause}). Check the file, and your access to it."
                ) from None
            raise PriorsamError(
                f"{self.label} is damaged, cut short or not a raster ({cause}). Copy it again."
            ) from None


def open_dataset(location: str, mode: str = "r", **profile: object) -> DatasetReader:
    """`rasterio.open`, for files that may well have no georeference."""
    if "GDAL_CACHEMAX" not in os.environ:
        _configure("GDAL_CACHEMAX", BLOCK_CACHE)
    if not is_remote(location):  # asking for each sidecar beats listing a folder of thousands of scenes
        _configure("GDAL_DISABLE_READDIR_ON_OPEN", True)
    if location.startswith("s3://"):
        _use_fsspecs_endpoint(location)
    # Not catch_warnings, which is unsafe in threads.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
    return rasterio.open(location, mode, **profile)


def _configure(key: str, value: object) -> None:
    """Not in a `rasterio.Env`: GDAL reads these long after a file was opened."""
    if (before := get_gdal_config(key)) != value:
        on_leaving(lambda: del_gdal_config(key) if before is None else set_gdal_config(key, before))
        set_gdal_config(key, value)


def write_geotiff(location: str, bands: np.ndarray, **profile: object) -> None:
    """Encoded in memory and written by Python, which unlike GDAL reports every failed write."""
    size = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.MemoryFile() as memory:
        with open_dataset(memory.name, "w", driver="GTiff", dtype=bands.dtype, **size, **profile) as dataset:
            dataset.write(bands)
        write_bytes(location, memory.read())


def _use_fsspecs_endpoint(location: str) -> None:
    """GDAL does not read AWS's own setting for it, and would send a private server's requests to Amazon."""
    endpoint = urlsplit(filesystem(location)[0].s3.meta.endpoint_url)
    if not endpoint.netloc.endswith(".amazonaws.com"):
        options = {
            "AWS_S3_ENDPOINT": endpoint.netloc,
            "AWS_HTTPS": endpoint.scheme == "https",
            "AWS_VIRTUAL_HOSTING": False,
        }
        for key, value in options.items():
            _configure(key, value)


@lru_cache(maxsize=16)
def _handle(location: str, token: int, process: int, thread: int) -> DatasetReader:
    """Kept open so that a PNG or a striped file is not decoded again for each window."""
    if not (files := members(location)):
        if (dataset := open_dataset(location)).count or not dataset.subdatasets:
            return dataset
        with dataset:
            files = [name for key, name in dataset.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")]
    with ExitStack() as stack:
        bands = [stack.enter_context(open_dataset(file)) for file in files]
        if not members(location):  # a data cube also holds small tables, such as the bounds of its cells
            bands = [band for band in bands if min(band.shape) > 2] or bands
        return open_dataset(stack_xml(location, bands))


def _prj_beside(location: str) -> CRS | None:
    """A GIS writes one beside a picture with a world file. GDAL does not read it."""
    for file in (location.rpartition(".")[0] + suffix for suffix in (".prj", ".PRJ")):
        if exists(file):
            with suppress(CRSError), rasterio.Env():
                return CRS.from_user_input(read_text(file).strip())
            raise PriorsamError(f"{redact(file)} does not hold a CRS. Export it again, or delete it.")
    return None


@lru_cache(maxsize=4)
def _rows(dataset: DatasetReader) -> RowCache:
    def decode(window: Window) -> np.ndarray:
        return dataset.read(window=window.ranges)

    return RowCache(decode, dataset.count, dataset.shape, np.dtype(dataset.dtypes[0]), dataset.driver != "GTiff")


@atexit.register
def _close_handles() -> None:
    """A dataset that is freed after rasterio itself prints an error."""
    _rows.cache_clear()
    _handle.cache_clear()


@lru_cache(maxsize=16)
def _pieces(location: str, token: int) -> shapely.STRtree | None:
    with open_dataset(location) as dataset:
        tree = ElementTree.fromstring(dataset.tags(ns="xml:VRT")["xml:VRT"])
    targets = [source.find("DstRect") for source in tree.iterfind("VRTRasterBand//SourceFilename/..")]
    boxes = {
        tuple(float(t.attrib[key]) for key in ("xOff", "yOff", "xSize", "ySize")) for t in targets if t is not None
    }
    if not boxes or None in targets:
        return None
    return shapely.STRtree([shapely.box(x, y, x + width, y + height) for x, y, width, height in boxes])


def _palette(dataset: DatasetReader) -> np.ndarray:
    """(entries, 4) RGBA."""
    table = np.zeros((np.iinfo(dataset.dtypes[0]).max + 1, 4), np.uint8)
    for index, colour in dataset.colormap(1).items():
        table[index] = colour
    return table


def _location(gdal_path: str) -> str:
    return re.sub(r"^/vsi(s3|gs|az)/", r"\1://", gdal_path.removeprefix("/vsicurl/"))
