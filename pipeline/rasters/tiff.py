"""Hashes of a TIFF that its overviews do not change. They read its bytes and decode nothing."""

import hashlib
import logging
from collections.abc import Iterable
from typing import Any, BinaryIO

import tifffile

_GEOKEYS = (34735, 34736, 34737)
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it remarks on tags that GDAL reads well


def blocks_hash(file: BinaryIO) -> str:
    """Of the stored pixels and mask, and the CRS."""
    checksum = hashlib.sha256()
    for page in _pages(file):
        if not page.is_reduced:
            keys = [(tag.valueoffset, tag.valuebytecount) for tag in page.tags if tag.code in _GEOKEYS]
            checksum.update(repr(tuple(map(int, page.databytecounts))).encode())
            _feed(checksum, file, [*keys, *zip(page.dataoffsets, page.databytecounts, strict=True)])
    return checksum.hexdigest()


def hash_before_overviews(file: BinaryIO) -> str:
    """Of the whole file as it was: adding overviews appends them, and links the last image to them."""
    pages, size = _pages(file), file.seek(0, 2)
    images = [page for page in pages if not page.is_reduced]
    checksum, layout = hashlib.sha256(), pages[0].parent.tiff
    if images and images[-1] is pages[len(images) - 1] and len(pages) > len(images):
        link = images[-1].offset + layout.tagnosize + len(images[-1].tags) * layout.tagsize
        ends = [
            offset + count
            for page in images
            for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)
        ]
        ends += [tag.valueoffset + tag.valuebytecount for page in images for tag in page.tags]
        if (end := max(link + layout.offsetsize, *ends)) <= pages[len(images)].offset:
            _feed(checksum, file, [(0, link)])
            checksum.update(bytes(layout.offsetsize))
            _feed(checksum, file, [(link + layout.offsetsize, end - link - layout.offsetsize)])
            return checksum.hexdigest()
    _feed(checksum, file, [(0, size)])
    return checksum.hexdigest()


def _pages(file: BinaryIO) -> list[Any]:
    return list(tifffile.TiffFile(file).pages)


def _feed(checksum: Any, file: BinaryIO, runs: Iterable[tuple[int, int]]) -> None:
    for start, length in runs:
        if length:
            file.seek(start)
        while length and (data := file.read(min(length, 2**22))):
            checksum.update(data)
            length -= len(data)
