"""COCO's instance JSON, with polygons and both kinds of run-length code."""

from collections import defaultdict
from functools import partial
from typing import Any

import shapely

from priorsam.pipeline.annotations.marks import Export, Mark, Picture, from_runs, outline, polygon


def read_coco(contents: dict[str, Any]) -> Export:
    names = {category["id"]: str(category["name"]) for category in contents["categories"]}
    by_image, used = defaultdict(list), set()
    for annotation in contents.get("annotations", ()):
        by_image[annotation["image_id"]].append(annotation)
        used.add(annotation["category_id"])
    # Roboflow adds a parent for all the classes.
    parents = {
        category.get("supercategory")
        for category in contents["categories"]
        if category.get("supercategory") != category["name"] or category["id"] in used
    }
    classes = dict.fromkeys(name for number, name in names.items() if number in used or name not in parents)
    pictures = [
        Picture(
            image["file_name"],
            partial(map, partial(_mark, names), by_image[image["id"]]),
            (image["width"], image["height"]),
            upright=None,
        )
        for image in contents["images"]
    ]
    return Export(pictures, classes)


def _mark(names: dict[int, str], annotation: dict[str, Any]) -> Mark:
    name, segmentation = names[annotation["category_id"]], annotation.get("segmentation") or []
    if isinstance(segmentation, dict):
        counts, (height, width) = segmentation["counts"], segmentation["size"]
        return Mark(name, outline(from_runs(_runs(counts) if isinstance(counts, str) else counts, (width, height)).T))
    if rings := [polygon(ring) for ring in segmentation if len(ring) > 4]:
        return Mark(name, shapely.GeometryCollection(rings))
    x, y, width, height = map(float, annotation["bbox"])
    return Mark(name, shapely.box(x, y, x + width, y + height), "bounds")


def _runs(text: str) -> list[int]:
    """Signed numbers in groups of five bits. From the fourth on, each is a difference from the run two back."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= (1 << shift) if bits & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
