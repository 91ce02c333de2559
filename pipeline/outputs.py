"""Files written for users. Each carries a stamp, so that priorsam replaces only its own and can skip finished ones."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio
import rasterio.shutil
from rasterio.io import DatasetWriter

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import digest, replacing
from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.raster import open_dataset

_MARK = "priorsam-output:"


def stamp(*made_from: object) -> str:
    """Text for a file's metadata. Every format we write stores that uncompressed."""
    return _MARK + digest(made_from)


def claim(path: Path, expected: str | None = None) -> bool:
    """Refuse a path that holds someone else's file. True if the file there has the `expected` stamp."""
    if not path.exists():
        return False
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            if (start := contents.find(_MARK.encode())) >= 0:
                return expected is not None and contents[start : start + len(expected)] == expected.encode()
    raise PriorsamError(f"{path} exists and priorsam did not write it. Choose another name, or move it away.")


def claim_all(paths: Iterable[Path], expected: str) -> bool:
    """Every path is checked, even after one that is not done, so that no foreign file among them is replaced."""
    return False not in [claim(path, expected) for path in paths]


@contextmanager
def scratch_folder(near: Path) -> Iterator[Path]:
    """On the output's disk, since the system's temporary folder is often small or in memory."""
    near.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".priorsam-", dir=near, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def create_draft(path: Path, grid: Grid, dtype: str, nodata: int, block: int = 256) -> DatasetWriter:
    """A one-band GeoTIFF to fill window by window. Blocks that are never written take no space and read as nodata."""
    layout = {"tiled": True, "blockxsize": block, "blockysize": block, "sparse_ok": True, "bigtiff": "yes"}
    compression = {"compress": "zstd", "zstd_level": 1}
    return open_dataset(
        str(path), "w+", driver="GTiff", count=1, dtype=dtype, nodata=nodata, **grid.profile, **layout, **compression
    )


def publish(
    draft: Path, path: Path, stamped: str, overviews: str = "mode", tags: Mapping[str, str] | None = None
) -> None:
    """Copy a draft to a cloud-optimised GeoTIFF or a PNG. Writing a COG directly would hold it all in memory."""
    with open_dataset(str(draft), "r+") as dataset:
        dataset.update_tags(PRIORSAM=stamped, **(tags or {}))
    options: dict[str, Any] = {
        "driver": "COG",
        "compress": "deflate",
        "overview_resampling": overviews,
        "bigtiff": "if_safer",
    }
    if path.suffix.lower() == ".png":
        options = {"driver": "PNG", "write_metadata_as_text": True}
    with replacing(path) as partial, rasterio.Env(GDAL_PAM_ENABLED=False):
        rasterio.shutil.copy(draft, partial, **options)
