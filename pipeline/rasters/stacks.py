"""A scene whose bands are separate files, or the variables of one file, as one virtual raster.

The location of such files lists the parts that differ, as a shell would: `scene/T33_{B02,B03,B04}.jp2`.
"""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.io import DatasetReader

from priorsam.pipeline.basics.files import exists, redact
from priorsam.pipeline.errors import PriorsamError

LIST = re.compile(r"\{([^{},/]+(?:,[^{},/]+)+)\}(?=[^/]*$)")
BAND = re.compile(
    r"(?i)(?<![a-z\d])(b(?:and)?_?\d\d?a?|red|green|blue|coastal|nir\d*|swir_?\d*|red_?edge\d*)(?:_\d\dm)?(?![a-z\d])"
)


def members(location: str) -> list[str]:
    """Empty for an ordinary file."""
    if not (listed := LIST.search(location)) or exists(location):
        return []
    return [location[: listed.start()] + part + location[listed.end() :] for part in listed[1].split(",")]


def stack_xml(location: str, bands: Sequence[DatasetReader]) -> str:
    """A VRT on the grid of the finest band."""
    finest = max(bands, key=lambda band: band.width)
    for band in bands:
        if band.count != 1 or not same_ground(band, finest):
            raise PriorsamError(
                f"{redact(location)} cannot be one scene: each file or variable must be one band of the same ground, "
                f"and {redact(band.name)} is not. Pick the bands out with gdal_translate."
            )
    root = Element("VRTDataset", rasterXSize=str(finest.width), rasterYSize=str(finest.height))
    if finest.crs:
        SubElement(root, "SRS").text = finest.crs.to_wkt()
    if not finest.transform.is_identity:
        SubElement(root, "GeoTransform").text = ", ".join(map(repr, finest.transform.to_gdal()))
    kind = typename_fwd[dtype_rev[np.result_type(*(band.dtypes[0] for band in bands)).name]]
    for number, (band, colour) in enumerate(zip(bands, _colours([b.name for b in bands]), strict=True), 1):
        element = SubElement(root, "VRTRasterBand", dataType=kind, band=str(number))
        SubElement(element, "ColorInterp").text = colour
        if band.nodata is not None:
            SubElement(element, "NoDataValue").text = repr(band.nodata)
        source = SubElement(element, "SimpleSource", resampling="bilinear")
        SubElement(source, "SourceFilename").text = re.sub(r"^(s3|gs|az)://", r"/vsi\1/", band.name)
        for name, of in (("SrcRect", band), ("DstRect", finest)):
            SubElement(source, name, xOff="0", yOff="0", xSize=str(of.width), ySize=str(of.height))
    return tostring(root, "unicode")


def same_ground(a: DatasetReader, b: DatasetReader) -> bool:
    return a.crs == b.crs and np.allclose(a.bounds, b.bounds, rtol=0, atol=0.6 * max(*a.res, *b.res))


def _colours(files: Sequence[str]) -> list[str]:
    """By name, or by the numbers of Sentinel-2 and Landsat. Before Landsat 8, red was band 3."""
    names = [re.split(r"[/:]", file)[-1].lower() for file in files]
    words = [found[-1] if (found := BAND.findall(name)) else "" for name in names]
    red = 3 if re.match(r"l[te]0?[457]", names[0]) else 4
    known = {"red": "Red", "green": "Green", "blue": "Blue"}
    if re.match(r"l[cote]0?\d", names[0]) or any(word.startswith("b0") for word in words):
        known |= {f"b{zero}{red - i}": colour for i, colour in enumerate(known.values()) for zero in ("", "0")}
    return [known.get(word, "Undefined") for word in words]
