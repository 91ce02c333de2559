"""Files on disk or in object storage. A location is a path or a URL, as a string."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from priorsam.flags import Location
from priorsam.pipeline.errors import PriorsamError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: Location) -> str:
    """A form that means the same to a worker in another directory. Links keep their names."""
    text = os.fspath(location)
    return (
        text.rstrip("/") if is_remote(text) else Path(os.path.normpath(Path(text).expanduser().absolute())).as_posix()
    )


def redact(text: object) -> str:
    """Text with the passwords and signed queries of its URLs removed."""
    return re.sub(r"(://)(?:[^/\s]*@)?([^\s?'\"]*)(?:\?[^\s'\"]*)?", r"\1\2", str(text))


def filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    unsigned = url.startswith("s3://") and os.environ.get("AWS_NO_SIGN_REQUEST", "no").lower() not in (
        "no",
        "false",
        "off",
        "0",
    )
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False, **{"anon": True} if unsigned else {})  # as GDAL reads it
    except ImportError as error:
        raise PriorsamError(f"{redact(url)} needs another package. For S3 it is `pip install s3fs`.") from error


def is_folder(location: str) -> bool:
    if not is_remote(location):
        return Path(location).is_dir()
    return not location.startswith("http") and filesystem(location)[0].isdir(location)


def exists(location: str) -> bool:
    return filesystem(location)[0].exists(location) if is_remote(location) else Path(location).exists()


def walk(folder: str, depth: int | None = None) -> Iterator[str]:
    """Paths of the files below a folder, relative to it. Links to folders are followed, but not in circles."""
    if is_remote(folder):
        remote, root = filesystem(folder)
        yield from (path[len(root) + 1 :] for path in remote.find(root, maxdepth=depth))
        return
    for parent, folders, names in os.walk(folder, followlinks=True):
        prefix = parent[len(folder) :].replace(os.sep, "/").strip("/")
        prefix += "/" if prefix else ""
        too_deep = depth is not None and prefix.count("/") + 1 >= depth
        folders[:] = [] if too_deep else [name for name in folders if not _leads_back(Path(parent, name))]
        yield from (prefix + name for name in names)


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(parent.resolve() == folder.resolve() for parent in folder.parents)


def is_free(location: str) -> bool:
    """True if nothing is there but a folder of hidden files, such as a killed command leaves."""
    if is_folder(location):
        return all(path.rpartition("/")[2].startswith(".") for path in walk(location))
    return not exists(location)


def read_bytes(location: str) -> bytes:
    return filesystem(location)[0].cat_file(location) if is_remote(location) else Path(location).read_bytes()


def read_head(location: str) -> bytes:
    with _open(location) as file:
        return file.read(4096)


def _open(location: str) -> Any:
    return filesystem(location)[0].open(location) if is_remote(location) else Path(location).open("rb")


def read_text(location: str) -> str:
    """Unicode in any of the forms that Windows saves."""
    data = read_bytes(location)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise PriorsamError(f"{redact(location)} is not UTF-8 text. Save it as UTF-8.") from error


def write_bytes(location: str, data: bytes, *, durable: bool = False) -> None:
    """Readers see the old contents or the new, never a part."""
    if is_remote(location):
        filesystem(location)[0].pipe_file(location, data)
    else:
        with replacing(Path(location), durable=durable) as partial:
            partial.write_bytes(data)


def remove(location: str) -> None:
    """Delete a file or a folder, if it is there."""
    if is_remote(location):
        with suppress(FileNotFoundError):
            filesystem(location)[0].rm(location, recursive=True)
    elif Path(location).is_dir():
        shutil.rmtree(location)
    else:
        Path(location).unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """A hidden file to write, which takes the name `path` once it is whole. If `durable`, after a power cut too."""
    with partial_file(path) as partial:
        yield partial
        if durable:
            flush(partial)
        partial.replace(path)


@contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """A hidden name beside `path`, deleted afterwards. A full disk is reported as such, under the final name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield partial
    except Exception as error:
        if full := full_disk(error):
            raise OSError(full.errno, full.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def full_disk(error: BaseException | None) -> OSError | None:
    """The full disk behind an error, if that is its cause. Libraries wrap it in errors of their own."""
    while error is not None and not (isinstance(error, OSError) and error.errno in DISK_FULL):
        error = error.__cause__ or error.__context__
    return error


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def locked(folder: Location) -> Iterator[None]:
    """One process at a time, for a short check and write in a folder. Object storage has no locks."""
    if is_remote(os.fspath(folder)):
        yield
        return
    from filelock import FileLock

    with FileLock(path := Path(folder, ".priorsam.lock")):
        try:
            yield
        finally:
            with suppress(OSError):  # filelock makes those who wait start again on a new file
                path.unlink()


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "priorsam")
    return Path(os.environ.get("PRIORSAM_CACHE") or default)


def digest(parts: Iterable[object]) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogateescape")).hexdigest()[:32]


def remembered(location: str, purpose: str, compute: Callable[[], str]) -> str:
    """`compute()`, which is not called again while the file's size and times are unchanged."""
    if is_remote(location):
        info = filesystem(location)[0].info(location)
        stamp = [info.get(key) for key in ("size", "ETag", "LastModified")]
    else:
        stat = Path(location).stat()
        stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    key = digest([purpose, redact(location), *stamp])
    entry = cache_folder() / "hashes" / key[:2] / key
    if entry.exists() and (value := entry.read_text()):
        return value
    value = compute()
    with suppress(OSError):  # compute nodes often mount the home folder read-only
        write_bytes(str(entry), value.encode())
    return value


def whole_hash(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


def content_hash(location: str, method: Callable[[Any], str] = whole_hash) -> str:
    def compute() -> str:
        with _open(location) as file:
            return method(file)

    is_small = not is_remote(location) and Path(location).stat().st_size < 2**17  # quicker to hash than to look up
    return compute() if is_small else remembered(location, method.__name__, compute)
