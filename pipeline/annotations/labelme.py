"""LabelMe's JSON, a file for each picture."""

import base64
import io
import math
from functools import partial
from typing import Any

import numpy as np
import shapely
from PIL import Image

from priorsam.pipeline.annotations.marks import Export, Mark, Picture, outline, polygon, stroke


def read_labelme(contents: dict[str, Any]) -> Export:
    size = contents.get("imageWidth") or 0, contents.get("imageHeight") or 0
    return Export([Picture(contents["imagePath"], partial(map, _mark, contents["shapes"]), size)])


def _mark(shape: dict[str, Any]) -> Mark:
    name, points = str(shape["label"]), shape["points"]
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            return Mark(name, polygon(points))
        case "rectangle":
            return Mark(name, shapely.MultiPoint(points).envelope, "rectangle")
        case "circle":
            return Mark(name, shapely.Point(points[0]).buffer(math.dist(*points)))
        case "line" | "linestrip" | "point" as kind:
            return Mark(name, stroke(points, joined=kind != "point"))
        case "mask":
            mask = np.array(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")) > 0
            return Mark(name, outline(mask, int(points[0][1]), int(points[0][0])))
    return Mark(name, None)
