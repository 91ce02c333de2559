"""CVAT for images 1.1."""

import re
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from priorsam.pipeline.annotations.marks import Export, Mark, Picture, from_runs, outline, polygon, stroke


def read_cvat(root: Element) -> Export:
    if root.find("track") is not None:
        raise ValueError("it holds a video's tracks. Export it as CVAT for images")
    labels = [label for label in root.iterfind("meta//labels/label") if not label.findtext("parent")]
    pictures = [
        Picture(
            f"{image.get('subset', '')}/{image.attrib['name']}".lstrip("/"),
            partial(_marks, image),
            (int(image.attrib["width"]), int(image.attrib["height"])),
            image.get("subset", ""),
        )
        for image in root.iterfind("image")
    ]
    drawn = [label for label in labels if label.findtext("type") not in ("tag", "skeleton")]
    return Export(pictures, {label.findtext("name", ""): label.findtext("color") or None for label in drawn})


def _marks(image: Element) -> Iterator[Mark]:
    for element in sorted(image, key=lambda element: int(element.get("z_order", 0))):
        if (shape := _shape(element)) is not None and (angle := float(element.get("rotation", 0))):
            shape = shapely.affinity.rotate(shape, angle)  # with y downward, this is clockwise on the screen
        yield Mark(element.get("label", ""), shape, "rectangle" if element.tag == "box" else "outline")


def _shape(element: Element) -> shapely.Geometry | None:
    def numbers(*keys: str) -> list[float]:
        return [float(number) for key in keys for number in re.split("[,;]", element.attrib[key])]

    match element.tag:
        case "polygon":
            return polygon(numbers("points"))
        case "polyline" | "points":
            return stroke(np.reshape(numbers("points"), (-1, 2)).tolist(), joined=element.tag == "polyline")
        case "box":
            return shapely.box(*numbers("xtl", "ytl", "xbr", "ybr"))
        case "ellipse":
            return shapely.affinity.scale(shapely.Point(numbers("cx", "cy")).buffer(1), *numbers("rx", "ry"))
        case "mask":
            top, left, height, width, *runs = map(int, numbers("top", "left", "height", "width", "rle"))
            return outline(from_runs(runs, (height, width)), top, left)
    return None
