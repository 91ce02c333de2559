"""The one way that a file for users is written. docs/failures.md states its promises."""

import posixpath
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from priorsam.flags import Location
from priorsam.pipeline.basics.files import absolute, digest, flush, is_remote, locked, partial_file, redact
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.outputs.in_use import copy_into_database, is_open, journals
from priorsam.pipeline.outputs.stamps import Stamp, read_stamp, seal

CHANGED = "has been changed since priorsam wrote it. Rename it to keep the changes"


@dataclass(frozen=True)
class Origin:
    """What an output is of. It stays the same source if its files are edited in place, or moved unchanged."""

    files: Sequence[Location] = ()
    content: object = None
    """What identifies the files wherever they are."""
    part: object = None
    """Tells apart the outputs of one source."""

    def stamp(self, folder: Path, made_with: object = None) -> Stamp:
        here = absolute(folder)
        places = [redact(f) if is_remote(str(f)) else posixpath.relpath(absolute(f), here) for f in self.files]
        place = digest([self.part, *places])
        content = place if self.content is None else digest([self.part, self.content])
        return Stamp(digest([content, made_with]), place, content)

    def is_that_of(self, found: Stamp, folder: Path) -> bool:
        ours = self.stamp(folder)
        return found.place == ours.place or found.content == ours.content


class Output:
    """A path that has been checked, before any long work, to be ours to write.

    `made_with` is everything that decides the contents. With it, a file that is up to date is `done`.
    """

    def __init__(self, path: Location, origin: Origin, made_with: object = None, *, overwrite: bool = False) -> None:
        self.path, self.origin, self.made_with, self.overwrite = Path(path), origin, made_with, overwrite
        self._state = self._current_state()
        self.done, self._unsealed = self._inspect()

    @property
    def stamp(self) -> Stamp:
        """For the file's metadata."""
        return self.origin.stamp(self.path.parent, self.made_with)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A hidden file to write, with `stamp` in it. It takes the output's name if that is still ours."""
        target = self.path.resolve()
        with partial_file(target) as partial:
            yield partial
            self._seal(partial)
            flush(partial)
            with locked(target.parent):
                self._check_again()
                self._replace(target, partial)
                self._state, self._unsealed = self._current_state(), False

    def refresh(self) -> None:
        """Notice that another job has written this very file."""
        before = self._state
        self._check_again()
        self.done = bool(self._state) and (self.done or self._state != before)

    def _read_stamp(self) -> tuple[Stamp, bool] | None:
        return read_stamp(self.path)

    def _seal(self, partial: Path) -> None:
        seal(partial)

    def _inspect(self) -> tuple[bool, bool]:
        """Whether the file is done, and whether it has no seal. Raises if it is not ours to replace."""
        unsealed = False
        if self._state:
            if self.path.suffix.lower() == ".toml" or not (found := self._read_stamp()):
                raise PriorsamError(
                    f"{self.path} exists and priorsam did not write it. Choose another name, or move it away."
                )
            (theirs, intact), ours = found, self.stamp
            if intact and not journals(self.path) and self.made_with is not None and theirs.made_with == ours.made_with:
                return True, False
            unsealed = not theirs.place and not self._kept.exists()
            if not intact and not unsealed:
                self._refuse(CHANGED)
            if intact and not self.origin.is_that_of(theirs, self.path.parent):
                self._refuse("was made from another source. Choose another name")
        self._require_closed()
        return False, unsealed and not self.overwrite

    def _refuse(self, cause: str) -> None:
        if not self.overwrite:
            raise PriorsamError(f"{self.path} {cause}, or replace it with --overwrite.")

    def _require_closed(self) -> None:
        if self._state and not self.overwrite and is_open(self.path):
            self._refuse("is open in another program. Close it there")

    def _check_again(self) -> None:
        """A map may take hours, in which its file can be edited, opened, or written by another command."""
        before, self._state = self._state, self._current_state()
        is_twin = self._state != before and self.made_with is not None and self._read_stamp() == (self.stamp, True)
        if self._state not in (before, ()) and (journals(self.path) or not is_twin):
            raise PriorsamError(f"{self.path} was changed by another program while this command ran, and is left so.")
        self._require_closed()

    def _replace(self, target: Path, partial: Path) -> None:
        if self._unsealed and target.exists():
            target.rename(self._kept)
            log.info("%s is from release 0.1.0, which kept no record of edits. It is now %s.", self.path, self._kept)
        Path(f"{target}.ovr").unlink(missing_ok=True)  # a GIS would draw the old pixels from these overviews
        if target.exists() and target.suffix.lower() == ".gpkg" and is_open(target):
            copy_into_database(partial, target)
            return
        for journal in journals(target):
            journal.unlink()
        partial.replace(target)

    @property
    def _kept(self) -> Path:
        return Path(f"{self.path}.0.1.0")

    def _current_state(self) -> tuple[int, ...]:
        stats = [file.stat() for file in (self.path, *journals(self.path)) if file.exists()]
        return tuple(value for stat in stats for value in (stat.st_ino, stat.st_size, stat.st_mtime_ns))


def require_distinct(outputs: Iterable[Path], inputs: Iterable[str] = ()) -> None:
    """Refuse two outputs under one name, and an output over an input. Many disks ignore case."""
    taken, sources = set(), {Path(file).resolve() for file in inputs}
    for path in outputs:
        if (resolved := path.resolve()) in sources:
            raise PriorsamError(
                f"{path} is the imagery itself, and priorsam did not write it. Write the maps elsewhere."
            )
        if (name := unicodedata.normalize("NFC", str(resolved)).casefold()) in taken:
            raise PriorsamError(f"Two outputs would both be {path}. Rename one of the images.")
        taken.add(name)
