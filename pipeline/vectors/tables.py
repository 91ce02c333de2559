"""Points in a table of coordinates, as a GPS or a spreadsheet saves it."""

import csv
import io
import re
from itertools import islice
from typing import NamedTuple

import numpy as np

from priorsam.pipeline.basics.files import read_head, read_text, redact
from priorsam.pipeline.errors import PriorsamError

_AXES = (
    (r"lon(g(itu(de?|dine))?)?|lng", r"lat(itu(de?|dine))?"),
    (
        r"(point|coord|pos|utm)?_?x_?(coord\w*)?|(utm_?)?east(ing)?",
        r"(point|coord|pos|utm)?_?y_?(coord\w*)?|(utm_?)?north(ing)?",
    ),
)
_HEADING = r"(?i)(gps_?|decimal_?)?({})(_(deg\w*|dd|m|wgs_?84))*"
_NUMBER = re.compile(r"\d+(?:\.\d*)?(?:[eE][+-]?\d+(?![\d.]))?|\.\d+")
TITLE_ROWS = 30


class Table(NamedTuple):
    rows: np.ndarray
    """As a spreadsheet numbers them."""
    coordinates: np.ndarray
    fields: dict[str, np.ndarray]


def is_table(location: str) -> bool:
    if not location.lower().endswith((".csv", ".tsv", ".txt")):
        return False
    return _layout(read_head(location).replace(b"\0", b"").decode("ascii", "ignore")) is not None


def read_table(location: str) -> Table:
    layout = _layout(text := read_text(location))
    assert layout, "callers ask is_table"
    delimiter, title_rows, axes = layout
    (_, header), *body = islice(enumerate(_rows(text, delimiter), 1), title_rows, None)
    body = [(number, row + [""] * len(header)) for number, row in body if any(row)]
    coordinates = []
    for number, row in body:
        if None in (point := [_coordinate(row[axis]) for axis in axes]) or any(row[len(header) :]):
            raise PriorsamError(
                f"{redact(location)}, row {number}: {delimiter.join(filter(None, row))!r} is not a point under the "
                f"headings {', '.join(header)}. Correct that row, or delete it."
            )
        coordinates.append(point)
    fields = {
        name: np.array([row[i] for _, row in body], object) for i, name in enumerate(header) if name and i not in axes
    }
    return Table(np.array([number for number, _ in body], int), np.array(coordinates, float).reshape(-1, 2), fields)


def _rows(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in reader]


def _layout(text: str) -> tuple[str, int, list[int]] | None:
    """The delimiter, the rows above the headings, and the columns of x and y."""
    for delimiter in ",;\t|":
        for number, row in enumerate(_rows("\n".join(text[:8192].splitlines()[:TITLE_ROWS]), delimiter)):
            names = [re.sub(r"\W+", "_", cell).strip("_") for cell in row]
            for pair in _AXES:
                found = [
                    [i for i, name in enumerate(names) if re.fullmatch(_HEADING.format(axis), name)] for axis in pair
                ]
                if all(found):
                    return delimiter, number, [columns[0] for columns in found]
    return None


def _coordinate(cell: str) -> float | None:
    """With a decimal point or comma, and perhaps with thousands apart, or in degrees, minutes and seconds."""
    marks = re.findall("[.,]", cell)
    decimal = marks[-1] if marks and marks.count(marks[-1]) == 1 else "."
    cell = re.sub("[.,]", lambda mark: "." * (mark[0] == decimal and marks.count(decimal) == 1), cell)
    parts = _NUMBER.findall(re.sub(r"(?<=\d)\s(?=\d{3})", "", cell))
    if not 0 < len(parts) <= 3 or re.search(r"(?i)[^\W\d_nsewdº]", cell):
        return None
    size = sum(float(part) / 60**place for place, part in enumerate(parts))
    return -size if re.search(r"(?i)^[-\u2212SW]|[SW]$", cell) else size
