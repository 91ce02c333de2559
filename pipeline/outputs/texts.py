"""Outputs with no room for a stamp: tables, JSON and GDAL's sidecar. Theirs lies in a hidden folder beside them."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from priorsam.pipeline.basics.files import digest, write_bytes
from priorsam.pipeline.outputs.output import Output
from priorsam.pipeline.outputs.stamps import Stamp

RECORDS = ".priorsam"
_UNKNOWN = Stamp("", "?", "?")


class TextOutput(Output):
    sign = b""
    """Shows a file to be ours, if it was copied without its record. It may have been edited."""

    def write(self, text: str, encoding: str = "utf-8") -> None:
        with self.writing() as partial:
            partial.write_bytes(text.encode(encoding, "surrogateescape"))

    def meaning(self, contents: bytes) -> str:
        """What an edit changes."""
        return digest([contents])

    def _read_stamp(self) -> tuple[Stamp, bool] | None:
        contents, stamps = self.path.read_bytes(), self._stamps()
        if found := stamps.get(self.meaning(contents)):
            return Stamp(*found), True
        return (_UNKNOWN, False) if stamps or (self.sign and self.sign in contents[:2000]) else None

    def _seal(self, partial: Path) -> None:
        """The present file's stamp stays too, since the record is written first and the file may never follow."""
        now = self.meaning(self.path.read_bytes()) if self.path.exists() else None
        stamps = {key: stamp for key, stamp in self._stamps().items() if key == now}
        stamps[self.meaning(partial.read_bytes())] = list(self.stamp)
        write_bytes(str(self._record), json.dumps(stamps).encode(), durable=True)

    def _stamps(self) -> dict[str, list[str]]:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self._record.read_bytes())
        return {}

    @property
    def _record(self) -> Path:
        return self.path.parent / RECORDS / f"{self.path.name}.stamp"


class TableOutput(TextOutput):
    sign = b"class,pixels,area_m2,area_ha,share"

    def write_rows(self, rows: Iterable[Sequence[object]]) -> None:
        csv.writer(text := io.StringIO()).writerows(map(_as_text, row) for row in rows)
        self.write(text.getvalue(), "utf-8" if text.getvalue().isascii() else "utf-8-sig")  # Excel needs the mark


class JsonOutput(TextOutput):
    sign = b'"miou":'


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
