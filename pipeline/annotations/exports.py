"""Recognising an export, and laying its marks on an image."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePosixPath
from xml.etree import ElementTree

from affine import Affine

from priorsam.pipeline.annotations.coco import read_coco
from priorsam.pipeline.annotations.cvat import read_cvat
from priorsam.pipeline.annotations.labelme import read_labelme
from priorsam.pipeline.annotations.marks import Export, Mark, Picture
from priorsam.pipeline.annotations.yolo import read_yolo
from priorsam.pipeline.basics.files import content_hash, exists, read_bytes, read_head, read_text, redact
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.shapes import transformed
from priorsam.pipeline.manifests.manifest import tidy_path
from priorsam.pipeline.rasters.imagery import Imagery

# For each EXIF orientation, from the unit square of the upright photo to that of its stored pixels.
_TURNS = {
    2: Affine(-1, 0, 1, 0, 1, 0),
    3: Affine(-1, 0, 1, 0, -1, 1),
    4: Affine(1, 0, 0, 0, -1, 1),
    5: Affine(0, 1, 0, 1, 0, 0),
    6: Affine(0, 1, 0, -1, 0, 1),
    7: Affine(0, -1, 1, -1, 0, 1),
    8: Affine(0, -1, 1, 1, 0, 0),
}


def read_export(location: str) -> Export | None:
    """None for any other file."""
    return _indexed(location)[0]


def forget_exports() -> None:
    """A data.yaml stays the same when its folders gain pictures."""
    _read.cache_clear()


def marks_on(location: str, imagery: Imagery) -> list[Mark]:
    """In the pixels of `imagery`'s grid."""
    (export, by_stem), raster = _indexed(location), imagery.raster
    assert export is not None, "callers have asked read_export"
    candidates = export.pictures if len(export.pictures) == 1 else by_stem.get(stem_of(raster.location), [])
    if not candidates:
        raise PriorsamError(f"{redact(location)} does not list {raster.label}. Check that the two belong together.")
    picture = max(candidates, key=lambda picture: likeness(picture.file, raster.location))
    transform = Affine.scale(*imagery.grid.shape[::-1]) @ _to_unit_square(picture, imagery, location)
    return [mark._replace(shape=transformed(mark.shape, transform)) for mark in marks_of(picture, location)]


def marks_of(picture: Picture, location: str) -> list[Mark]:
    with _reading(location):
        return list(picture.marks())


def stem_of(file: str) -> str:
    return PurePosixPath(tidy_path(file)).stem.casefold()


def likeness(named: str, file: str) -> tuple[int, bool]:
    """How many folders two paths end in alike, and whether their suffixes agree."""
    ours, theirs = (PurePosixPath(tidy_path(path).casefold()) for path in (named, file))
    folders = zip(ours.parts[-2::-1], theirs.parts[-2::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], folders))), ours.suffix == theirs.suffix


def _to_unit_square(picture: Picture, imagery: Imagery, location: str) -> Affine:
    raster = imagery.raster
    orientation, stored = raster.exif_orientation, raster.grid.shape[::-1]
    turned = stored[::-1] if orientation > 4 else stored
    if picture.size is None:
        return _TURNS.get(orientation, Affine.identity())
    size = picture.size if all(picture.size) else turned
    if size not in (stored, turned):
        raise PriorsamError(
            f"{redact(location)} was drawn on a picture of {size[0]} x {size[1]} px, but {raster.label} is "
            f"{stored[0]} x {stored[1]} px. Give the images that were annotated."
        )
    if orientation in _TURNS and stored == turned and picture.upright is None:
        raise PriorsamError(
            f"{raster.label} has an EXIF rotation, and {redact(location)} does not say whether it was applied. "
            "Rotate the photo's pixels if it was, and remove the tag."
        )
    return _TURNS.get(orientation if size == turned else 1, Affine.identity()) @ ~Affine.scale(*size)


def _indexed(location: str) -> tuple[Export | None, dict[str, list[Picture]]]:
    if not location.lower().endswith((".json", ".xml", ".yaml", ".yml")) or not exists(location):
        return None, {}
    return _read(location, content_hash(location))


@lru_cache(maxsize=8)
def _read(location: str, fingerprint: str) -> tuple[Export | None, dict[str, list[Picture]]]:
    with _reading(location):
        export = _parse(location)
    by_stem = defaultdict(list)
    for picture in export.pictures if export else ():
        by_stem[stem_of(picture.file)].append(picture)
    return export, by_stem


def _parse(location: str) -> Export | None:
    """Other files of these kinds lie among imagery, and their faults are none of ours."""
    head = read_head(location).replace(b"\0", b"")
    if not location.lower().endswith(".json") and not re.search(
        rb"<annotations|\bnames\s*:|\bnc\s*:|\btrain\s*:", head
    ):
        return None
    if location.lower().endswith(".xml"):
        return read_cvat(ElementTree.fromstring(read_bytes(location)))
    if location.lower().endswith(".json"):
        if b'"FeatureCollection"' in head or not re.search(
            rb'"(images|annotations|categories|licenses|info|shapes|imagePath)"', head
        ):
            return None
        contents = json.loads(read_text(location))
        keys = contents.keys() if isinstance(contents, dict) else set()
        reader = (
            read_coco if {"images", "categories"} <= keys else read_labelme if {"shapes", "imagePath"} <= keys else None
        )
        return reader(contents) if reader else None
    import yaml

    try:
        contents = yaml.safe_load(read_text(location))
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error
    return read_yolo(location, contents) if isinstance(contents, dict) and contents.keys() & {"names", "nc"} else None


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, ElementTree.ParseError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise PriorsamError(f"Cannot read the annotations in {redact(location)}: {cause}.") from error
