"""Files on disk or in object storage. A location is a path or a URL, as a string."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from priorsam.pipeline.errors import PriorsamError

Location = str | os.PathLike[str]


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

    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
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


def read_bytes(location: str) -> bytes:
    return filesystem(location)[0].cat_file(location) if is_remote(location) else Path(location).read_bytes()


def write_bytes(location: str, data: bytes) -> None:
    """Readers see the old contents or the new, never a part."""
    if is_remote(location):
        filesystem(location)[0].pipe_file(location, data)
    else:
        with replacing(Path(location)) as partial:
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
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which takes the name `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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


def content_hash(location: str) -> str:
    def compute() -> str:
        with filesystem(location)[0].open(location) if is_remote(location) else Path(location).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    is_small = not is_remote(location) and Path(location).stat().st_size < 2**17  # quicker to hash than to look up
    return compute() if is_small else remembered(location, "contents", compute)
