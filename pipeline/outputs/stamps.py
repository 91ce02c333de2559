"""The stamp in each output's metadata. It says what made the file, and its seal shows any later change.

It lies in the file itself, so it survives copying and moving. Every format that we write stores it uncompressed.
"""

import hashlib
import mmap
import re
import zlib
from pathlib import Path
from typing import NamedTuple

_MARK = b"priorsam-output:"
_STAMP = re.compile(_MARK + rb"([0-9a-f]{32})(?:-([0-9a-f]{32})-([0-9a-f]{32})-([0-9a-f]{32}))?")
_SEAL = 32  # characters
_PNG, _SQLITE = b"\x89PNG", b"SQLite format 3"
_SQLITE_HEADER = 100  # bytes of counters and modes, which a GIS changes just by looking


class Stamp(NamedTuple):
    """Three hashes. Release 0.1.0 wrote only the first."""

    made_with: str
    place: str
    content: str

    def __str__(self) -> str:
        """With room for the seal."""
        return _MARK.decode() + "-".join([*self, "0" * _SEAL])


def read_stamp(path: Path) -> tuple[Stamp, bool] | None:
    """The stamp, and whether the file is still as it was sealed. None for a file with no stamp."""
    if not (found := _find(path)):
        return None
    (*hashes, seal), end = found
    return Stamp(*hashes), bool(seal) and seal == _checksum(path, end)


def seal(path: Path) -> None:
    """Write the file's checksum into its stamp."""
    found = _find(path)
    assert found, "writers put the stamp in the file"
    end = found[1]
    checksum = _checksum(path, end).encode()
    with path.open("rb+") as file:
        if file.read(len(_PNG)) == _PNG:  # the stamp ends a text chunk, whose own checksum follows
            before = file.read(end - _SEAL - len(_PNG))
            checksum += zlib.crc32(before[before.rindex(b"tEXt") :] + checksum).to_bytes(4)
        file.seek(end - _SEAL)
        file.write(checksum)


def _find(path: Path) -> tuple[list[str], int] | None:
    if not (path.is_file() and path.stat().st_size):
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        match = _STAMP.search(contents)
        return ([part.decode() for part in match.groups(b"")], match.end()) if match else None


def _checksum(path: Path, end: int) -> str:
    """Of all but the seal, which ends at `end`."""
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        kind = file.read(len(_SQLITE))
        file.seek(_SQLITE_HEADER if kind == _SQLITE else 0)
        while left := end - _SEAL - file.tell():
            checksum.update(file.read(min(left, 2**20)))
        file.seek(end + 4 * kind.startswith(_PNG))
        return hashlib.file_digest(file, lambda: checksum).hexdigest()[:_SEAL]
