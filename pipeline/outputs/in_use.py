"""Outputs that another program has open."""

import os
import sqlite3
import time
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from priorsam.pipeline.errors import PriorsamError


def journals(path: Path) -> list[Path]:
    """SQLite's files beside a GeoPackage that is being edited. They would corrupt another file under its name."""
    return [file for ending in ("-wal", "-shm", "-journal") if (file := Path(f"{path}{ending}")).exists()]


def is_open(path: Path) -> bool:
    return bool(journals(path)) or str(path.resolve()) in _open_files(int(time.monotonic()))


@lru_cache(maxsize=1)
def _open_files(second: int) -> set[str]:
    """Listed once a second at most, since a folder of maps asks for each."""
    import psutil

    paths = set()
    for process in psutil.process_iter() if psutil.POSIX else ():  # Windows itself refuses to replace an open file
        with suppress(psutil.Error):
            paths |= {file.path for file in process.open_files() if process.pid != os.getpid()}
    return paths


def copy_into_database(source: Path, target: Path) -> None:
    """One transaction under SQLite's own locks, so a GIS that has `target` open stays in step with it."""

    def give_up_if_busy(status: int, remaining: int, total: int) -> None:
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise sqlite3.OperationalError("another program is using it")

    try:
        with closing(sqlite3.connect(source)) as new, closing(sqlite3.connect(target)) as old:
            new.backup(old, progress=give_up_if_busy)
    except sqlite3.Error as error:
        raise PriorsamError(f"Cannot replace {target}: {error}. Close it, then run the same command.") from error
