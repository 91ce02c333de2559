"""Class names and colours that come with raster labels."""

import re
from typing import NamedTuple
from xml.etree import ElementTree

from priorsam.pipeline.basics.files import exists, read_text
from priorsam.pipeline.manifests.manifest import value_key
from priorsam.pipeline.rasters.raster import Raster

_NAME, _VALUE, _RED = "2", "5", "6"  # usages of an attribute table's fields


class Entry(NamedTuple):
    name: str
    colour: str | None = None


def legend_of(raster: Raster) -> dict[str, Entry]:
    """By value, from the tags of our own maps, category names, or an attribute table."""
    root = ElementTree.fromstring(raster.vrt)
    legend = {
        str(i): Entry(name.text.strip())
        for i, name in enumerate(root.iterfind("*/CategoryNames/Category"))
        if name.text
    }
    for item in root.iterfind("Metadata/MDI"):
        if (found := re.fullmatch(r"CLASS_(\d+)", item.get("key", ""))) and item.text:
            legend[found[1]] = Entry(item.text)
    if (table := root.find("*/GDALRasterAttributeTable")) is not None:
        legend |= _from_table(table)
    return legend


def label_map_near(location: str) -> dict[str, Entry]:
    """By colour and by value, from a VOC or CVAT `labelmap.txt` in the labels' folder or one of the two above."""
    files = (f"{location.rsplit('/', up)[0]}/labelmap.txt" for up in (1, 2, 3))
    legend: dict[str, Entry] = {}
    for file in list(filter(exists, files))[:1]:
        rows = [line.strip().split(":") for line in read_text(file).splitlines() if line.strip() and line[0] != "#"]
        for number, (name, *rest) in enumerate(rows):
            levels = re.fullmatch(r"(\d+), *(\d+), *(\d+)", rest[0].strip()) if rest else None
            entry = Entry(name, "#" + "".join(f"{int(level):02x}" for level in levels.groups()) if levels else None)
            legend |= dict.fromkeys(filter(None, (entry.colour, str(number))), entry)
    return legend


def _from_table(table: ElementTree.Element) -> dict[str, Entry]:
    fields = [
        (each.findtext("Name", "").lower(), each.findtext("Type"), each.findtext("Usage"))
        for each in table.iterfind("FieldDefn")
    ]

    def column(usage: str, name: str) -> int | None:
        return next((i for i, field in enumerate(fields) if field[2] == usage or field[0] == name), None)

    name, value = column(_NAME, "class"), column(_VALUE, "value")
    name = next((i for i, field in enumerate(fields) if field[1] == "2"), None) if name is None else name  # any text
    colours = [
        i
        for usage, word in enumerate(("red", "green", "blue"), int(_RED))
        if (i := column(str(usage), word)) is not None
    ]
    legend = {}
    for number, row in enumerate(table.iterfind("Row")) if name is not None else ():
        cells = [cell.text or "" for cell in row]
        levels = [
            round(float(cells[i] or 0) * (255 if fields[i][1] == "1" and float(cells[i] or 0) <= 1 else 1))
            for i in colours
        ]
        if text := cells[name or 0].strip():
            colour = "#" + "".join(f"{level:02x}" for level in levels) if len(levels) == 3 else None
            legend[value_key(number if value is None else cells[value])] = Entry(text, colour)
    return legend
