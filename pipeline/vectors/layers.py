"""The layers of vector files, in any format that GDAL reads.

pyogrio is imported where it is used: it loads a second GDAL, and pandas if that is installed.
"""

import warnings
import zipfile
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath

from priorsam.pipeline.basics.files import (
    cache_folder,
    content_hash,
    digest,
    exists,
    is_folder,
    is_remote,
    read_bytes,
    redact,
    write_bytes,
)
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.folders import RASTER_SUFFIXES, visible_files
from priorsam.pipeline.manifests.patterns import is_visible
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.vectors.tables import is_table

_COMPANIONS = {
    ".shp": (".dbf", ".prj", ".DBF", ".PRJ"),
    ".gpkg": (".gpkg-wal",),
    ".tab": (".dat", ".map"),
    ".mif": (".mid",),
}
_INDEXES = {".shp": (".shx", ".SHX", ".cpg"), ".tab": (".id",)}


def is_vector(location: str) -> bool:
    """A damaged file gets its error where it is read as what its suffix claims."""
    if location.lower().endswith(RASTER_SUFFIXES):
        return False
    if _has_layers(location):
        return True
    try:
        Raster(location)
    except PriorsamError:
        return bool(_main_files([location]))
    return False


def vector_files(files: Sequence[str]) -> list[str]:
    """Those that hold layers, without their sidecars. A damaged one among sound ones of its kind is kept."""
    named = _main_files(_with_databases(files))
    kinds = set()
    for file in named:
        if (suffix := PurePosixPath(file).suffix.lower()) not in kinds and _has_layers(file):
            kinds.add(suffix)
    return [file for file in named if PurePosixPath(file).suffix.lower() in kinds]


def vector_fingerprint(location: str) -> str:
    if not exists(location):
        raise PriorsamError(f"{redact(location)} does not exist.")
    if is_folder(location):
        return digest(content_hash(file) for file in visible_files(location) if not file.endswith(".lock"))
    suffix = PurePosixPath(location).suffix
    companions = (location.removesuffix(suffix) + other for other in _COMPANIONS.get(suffix.lower(), ()))
    return digest(content_hash(file) for file in (location, *filter(exists, companions)))


def layers_of(location: str) -> dict[str, tuple[str, str]]:
    """By name, the path and the layer that pyogrio takes. A file of no bytes has none."""
    return _layers(location, vector_fingerprint(location))


@lru_cache(maxsize=64)
def _layers(location: str, fingerprint: str) -> dict[str, tuple[str, str]]:
    from pyogrio import errors, list_layers, util

    if is_table(location):
        return {PurePosixPath(location).stem: (location, "")}
    if is_remote(location):
        return _layers(_fetched(location, fingerprint), fingerprint)
    if is_folder(location):
        paths = [location]
    elif not Path(location).stat().st_size:
        paths = []
    elif zipfile.is_zipfile(location):
        with zipfile.ZipFile(location) as archive:
            inside = [f"/vsizip/{{{location}}}/{name}" for name in archive.namelist() if is_visible(name)]
        paths = [path for path in _main_files(_with_databases(inside)) if _opens(path)] or [location]
    elif location.lower().endswith(".gz"):
        paths = [f"/vsigzip/{location}"]
    else:  # pyogrio cuts a path at "!" or ";", unless it is one of GDAL's own
        paths = [location if util.vsi_path(location) == location else f"/vsisubfile/0,{location}"]
    try:
        with warnings.catch_warnings(action="ignore"):
            found = [(path, name) for path in paths for name, kind in list_layers(path) if kind]
    except (errors.DataSourceError, errors.DataLayerError) as error:
        raise PriorsamError(f"{redact(location)} is damaged or is not a vector file: {redact(error)}") from error
    names = [name for _, name in found]
    return {
        name if names.count(name) == 1 else f"{path.rpartition('}/')[2]} {name}": (path, name) for path, name in found
    }


def _fetched(location: str, fingerprint: str) -> str:
    """A copy in the cache. pyogrio's own GDAL knows nothing of the endpoint and the credentials that the others use."""
    parent, _, name = location.rpartition("/")
    folder, stem = cache_folder() / "vectors" / fingerprint, location.removesuffix(suffix := PurePosixPath(name).suffix)
    endings = (*_COMPANIONS.get(suffix.lower(), ()), *_INDEXES.get(suffix.lower(), ()))
    for file in (
        visible_files(location) if is_folder(location) else [location, *filter(exists, (stem + e for e in endings))]
    ):
        if not (copy := folder / redact(file.removeprefix(f"{parent}/")).partition("?")[0]).exists():
            write_bytes(str(copy), read_bytes(file))
    return (folder / name.partition("?")[0]).as_posix()


def _has_layers(location: str) -> bool:
    try:
        return bool(layers_of(location))
    except PriorsamError:
        return False


def _opens(path: str) -> bool:
    from pyogrio import errors, list_layers

    try:
        return bool(len(list_layers(path)))
    except errors.DataSourceError:
        return False


def _with_databases(files: Sequence[str]) -> list[str]:
    """A file geodatabase is a folder."""
    return [file[: file.lower().index(".gdb/") + 4] if ".gdb/" in file.lower() else file for file in files]


def _main_files(files: Sequence[str]) -> list[str]:
    """Those with a suffix that GDAL knows. Of a .shp and its .dbf, the one that its driver lists first."""
    named = {file.lower(): file for file in files if not file.lower().endswith(RASTER_SUFFIXES)}
    return [
        file
        for lower, file in named.items()
        if (before := _suffixes().get(suffix := PurePosixPath(lower).suffix)) is not None
        and not any(lower.removesuffix(suffix) + other in named for other in before)
    ]


@cache
def _suffixes() -> dict[str, list[str]]:
    """Each suffix that a vector driver reads, and those that the driver lists before it."""
    from pyogrio import list_drivers_details

    found: dict[str, list[str]] = {}
    for driver in list_drivers_details().values():
        listed = driver["extensions"] or []
        found = {suffix: listed[:i] for i, suffix in enumerate(listed)} | found
    return found
