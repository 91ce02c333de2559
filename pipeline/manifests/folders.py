"""The images in a folder."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from rasterio.errors import RasterioError

from priorsam.pipeline.basics.files import redact, walk
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.patterns import is_visible
from priorsam.pipeline.rasters.raster import open_dataset
from priorsam.pipeline.rasters.stacks import BAND, same_ground

RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".png", ".jpg", ".jpeg", ".jp2", ".img", ".webp", ".bmp", ".nc")
_BY_PRODUCT = re.compile(r"(?<![A-Z])(TCI|SCL|AOT|WVP|PVI|QA|ST|MSK|[VS][AZ]A|thumb|browse)(?![A-Z])")


def visible_files(folder: str) -> list[str]:
    return [f"{folder}/{path}" for path in sorted(walk(folder)) if is_visible(path)]


def images_in(folder: str) -> list[str]:
    """Files that are the bands of one scene come as one location."""
    files = [file for file in visible_files(folder) if file.lower().endswith(RASTER_SUFFIXES)]
    if not files:
        raise PriorsamError(f"{redact(folder)} holds no files that end in {' '.join(RASTER_SUFFIXES)}.")
    stacks = dict(_stacks(files))
    bands, homes = {file for each in stacks.values() for file in each}, {PurePosixPath(s).parent for s in stacks}
    others = {PurePosixPath(file) for file in files if file not in bands}
    if products := {path for path in others if path.parent in homes and _BY_PRODUCT.search(path.stem)}:
        log.info(
            "%d previews and quality layers beside the bands are left out, such as %s.",
            len(products),
            min(products).name,
        )
    return sorted([*stacks, *(file for file in files if file not in bands and PurePosixPath(file) not in products)])


def _stacks(files: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Files whose names differ only in a band's name, and that are one band each of the same ground."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for file in files:
        if found := list(BAND.finditer(file, file.rfind("/") + 1)):
            groups[file[: found[-1].start()], file[found[-1].end() :]].append(found[-1][0])
    for (before, after), names in groups.items():
        names.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(3), name.lower()))
        if len(names) > 1 and _are_bands(paths := [before + name + after for name in names], names):
            yield f"{before}{{{','.join(names)}}}{after}", paths


def _are_bands(files: Sequence[str], names: Sequence[str]) -> bool:
    """With no georeference, b1.png and b2.png may as well be two chips."""
    try:
        with open_dataset(files[0]) as first:
            if first.transform.is_identity and not {"red", "band1", "b02"} & {name.lower() for name in names}:
                return False
            for file in files:
                with open_dataset(file) as other:
                    if other.count != 1 or not same_ground(first, other):
                        return False
    except RasterioError:  # reported where the file is read as a scene
        return False
    return True
