"""Results as tables and pictures, the same in a terminal, a notebook and a report."""

from base64 import b64encode
from collections.abc import Sequence
from datetime import timedelta
from html import escape
from pathlib import Path
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def html(self) -> str:
        def row(cells: Sequence[object], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        return f"<table><caption>{escape(self.title)}</caption>{row(self.header, 'th')}{body}</table>"


class Picture(NamedTuple):
    png: bytes

    @classmethod
    def read(cls, path: Path) -> "Picture":
        return cls(path.read_bytes())

    def html(self) -> str:
        return f'<img alt="" style="max-width: 100%" src="data:image/png;base64,{b64encode(self.png).decode()}">'

    def _repr_png_(self) -> bytes:
        return self.png

    def __repr__(self) -> str:
        return f"<a PNG of {len(self.png):,} bytes>"


Part = str | Table | Picture


class Shown:
    """A result that its command prints, and that a notebook shows."""

    def parts(self) -> Sequence[Part]:
        raise NotImplementedError

    def pictures(self) -> Sequence[Picture]:
        """Only a notebook asks for these."""
        return ()

    def _repr_html_(self) -> str:
        return to_html([*self.parts(), *self.pictures()])


def to_html(parts: Sequence[Part]) -> str:
    return "\n".join(f"<p>{escape(part)}</p>" if isinstance(part, str) else part.html() for part in parts)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
