"""What identifies a raster, whatever its name, its overviews or the statistics that a viewer has cached."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from xml.etree import ElementTree

from priorsam.pipeline.basics.files import content_hash, digest, exists, read_bytes, redact, remembered
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Tiling
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.rasters.stacks import members

_PREFIX = "p"  # release 0.1.0's fingerprints are plain hexadecimal
_AUX_MEANING = {"SRS", "GeoTransform", "GCP", "NoDataValue", "ColorInterp", "Entry"}
_VRT_NOISE = {"Metadata", "Histograms", "Overview", "OverviewList", "SourceProperties", "SourceFilename", "SRS"}
_OVERVIEWS = (".ovr", ".rrd", ".aux")
_DATABASES = ("HFA", "GPKG", "PCIDSK")  # GDAL adds overviews anywhere in these, so only their pixels can be compared


def fingerprint(raster: Raster) -> str:
    if files := members(raster.location):
        return _PREFIX + digest([raster.tags, *(fingerprint(Raster(file)) for file in files)])
    grid, palette = raster.grid, None if raster.palette is None else raster.palette.tobytes()
    parts = [
        _stored_hash(raster),
        grid.shape,
        grid.transform[:6],
        grid.gcps,
        raster.dtype,
        raster.tags,
        raster.band_nodata,
        raster.prj and raster.prj.to_proj4(),
        palette,
    ]
    for file, meaning in _companions(raster):
        if not file.lower().endswith(_OVERVIEWS):
            parts += [fingerprint(Raster(file))] if meaning is None else meaning
    return _PREFIX + digest(parts)


def is_file_hash(recorded: str) -> bool:
    return not recorded.startswith(_PREFIX)


def file_hash(raster: Raster, *, without_overviews: bool) -> str:
    """Release 0.1.0's fingerprint, of whole files: as they are, or as they were before overviews were added."""
    main = raster.files[0]
    if without_overviews and raster.driver == "GTiff":
        from priorsam.pipeline.rasters.tiff import hash_before_overviews

        parts = [content_hash(main, hash_before_overviews)]
    else:
        parts = [content_hash(main)]
    for file, meaning in _companions(raster):
        if not file.lower().endswith(_OVERVIEWS if without_overviews else ".ovr"):
            parts += [file_hash(Raster(file), without_overviews=without_overviews)] if meaning is None else meaning
    return digest(parts)


def _companions(raster: Raster) -> Iterator[tuple[str, list[str] | None]]:
    """Each further file, with what it means. None for a mosaic's source, which is a raster of its own."""
    for file in raster.files[1:]:
        if file.lower().endswith(".aux.xml"):
            with suppress(ElementTree.ParseError):  # GDAL passes over one that a viewer left unfinished
                elements = ElementTree.fromstring(read_bytes(file)).iter()
                yield file, [f"{e.tag}{e.attrib}{e.text}" for e in elements if e.tag in _AUX_MEANING]
        elif not exists(file):
            raise PriorsamError(f"{raster.label} is made from {redact(file)}, which is missing.")
        elif not file.lower().endswith(".ovr"):
            yield file, None if raster.is_mosaic and not file.lower().endswith(".msk") else [content_hash(file)]


def _stored_hash(raster: Raster) -> str:
    """Of stored bytes where it can be, since decoding is slower, and JPEG decoders differ."""
    main = raster.files[0]
    if raster.driver == "GTiff":
        from priorsam.pipeline.rasters.tiff import blocks_hash

        return content_hash(main, blocks_hash)
    if raster.is_mosaic:
        return digest([ElementTree.canonicalize(raster.vrt, strip_text=True, exclude_tags=_VRT_NOISE), raster.grid.crs])
    if raster.driver in _DATABASES:
        return remembered(main, f"pixels {raster.location}", lambda: _decoded_hash(raster))
    return content_hash(main)


def _decoded_hash(raster: Raster) -> str:
    checksum = hashlib.sha256(str(raster.grid.crs).encode())
    for window in Tiling(raster.grid.shape, 1024).windows():
        checksum.update(raster.read(window))
    return checksum.hexdigest()
