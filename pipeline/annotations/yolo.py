"""YOLO's segmentation format: a data.yaml, and a text file for each picture."""

import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any

import shapely

from priorsam.pipeline.annotations.marks import Export, Mark, Picture, polygon
from priorsam.pipeline.basics.files import absolute, exists, is_folder, read_text, redact
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.folders import RASTER_SUFFIXES, visible_files
from priorsam.pipeline.manifests.manifest import split_named, tidy_path


def read_yolo(location: str, contents: dict[str, Any]) -> Export:
    listed = contents.get("names") or [f"class_{number}" for number in range(contents["nc"])]
    names = {
        int(number): str(name) for number, name in (listed.items() if isinstance(listed, dict) else enumerate(listed))
    }
    homes = [posixpath.dirname(location)]
    homes += filter(None, [_find(homes, str(contents.get("path") or "."))])
    pictures: dict[str, Picture] = {}
    for key, entries in contents.items():
        if split_named(key) in ("train", "val", "test") and entries:
            for entry in entries if isinstance(entries, list) else [entries]:
                # Many files list one folder as both train and val, and a test folder that was never made.
                for file in _images(homes[::-1], str(entry)):
                    pictures.setdefault(file, Picture(file, partial(_marks, file, names), subset=key))
    return Export(list(pictures.values()), dict.fromkeys(names.values()))


def _find(homes: list[str], path: str) -> str | None:
    """Exports carry their author's absolute paths, and Roboflow's begin with a needless `..`."""
    parts = tidy_path(path).split("/")
    endings = ["/".join(parts[i:]) for i in range(len(parts))]
    places = [absolute(f"{home}/{ending}") for ending in endings if not ending.startswith("..") for home in homes]
    return next(filter(exists, [*places, absolute(posixpath.join(homes[0], *parts))]), None)


def _images(homes: list[str], entry: str) -> list[str]:
    if (found := _find(homes, entry)) is None:
        return []
    if is_folder(found):
        return [file for file in visible_files(found) if file.lower().endswith(RASTER_SUFFIXES)]
    lines = filter(str.strip, read_text(found).splitlines())
    return [_find([posixpath.dirname(found), *homes], line) or tidy_path(line) for line in lines]


def _marks(image: str, names: dict[int, str]) -> Iterator[Mark]:
    """Small objects lie on top. A picture with no file has no objects."""
    file = "/labels/".join(image.rsplit("/images/", 1)).rpartition(".")[0] + ".txt"
    marks = []
    for number, line in enumerate(read_text(file).splitlines() if exists(file) else (), 1):
        try:
            marks += [_mark(line, names)] if line.strip() else []
        except (KeyError, ValueError) as error:
            raise PriorsamError(
                f"{redact(file)}, line {number}, is not a known class number and coordinates from 0 to 1."
            ) from error
    return iter(sorted(marks, key=lambda mark: -shapely.area(mark.shape)))


def _mark(line: str, names: dict[int, str]) -> Mark:
    number, *values = map(float, line.split())
    if len(values) < 4 or max(values) > 1.5:
        raise ValueError
    if len(values) > 4:
        return Mark(names[int(number)], polygon(values))
    x, y, width, height = values
    return Mark(names[int(number)], shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2), "bounds")
