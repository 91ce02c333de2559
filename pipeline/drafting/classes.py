"""Finding the classes in a user's labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import shapely

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.progress import Progress, track
from priorsam.pipeline.scenes.manifest import IGNORE, MAX_CLASSES, value_key
from priorsam.pipeline.scenes.raster_labels import LabelRaster
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.vectors import Features, features_on, layer_names

CLASS_FIELDS = (
    "class",
    "class_name",
    "classname",
    "label",
    "category",
    "kind",
    "type",
    "landcover",
    "landuse",
    "class_id",
)
LINE_WIDTH = 5.0


@dataclass(frozen=True)
class DraftClasses:
    classes: list[tuple[dict[str, Any], str]]
    """Each class's keys, and a comment."""
    ignore: list[Any] = field(default_factory=list)
    label_field: str | None = None


def raster_classes(files: Sequence[str], progress: Progress) -> DraftClasses:
    counts: Counter[Any] = Counter()
    tagged = set()
    for location in track(files, "Reading labels", len(files), progress):
        file = LabelRaster(location)
        by_colour = file.in_colour or file.raster.palette is not None
        for code, pixels in file.census().items():
            counts[file.mark(code).colour if by_colour else int(code) if code == int(code) else code] += pixels
        tagged |= {file.raster.nodata} - {0}  # 0 is tagged nodata in many files where it is a class
        if len(counts) > MAX_CLASSES:
            raise PriorsamError(
                f"{file.raster.label} takes the labels past {MAX_CLASSES} values. Is it an image, or saved as JPEG?"
            )
    ignore = [mark for mark in counts if mark in tagged or (mark == IGNORE and len(counts) > 2)]
    classes = []
    for mark in sorted(counts.keys() - set(ignore), key=lambda mark: (isinstance(mark, str), mark)):
        keys = (
            {"name": f"class_{mark[1:]}", "color": mark}
            if isinstance(mark, str)
            else {"name": f"class_{mark}", "value": mark}
        )
        classes.append(
            (keys, f"{100 * counts[mark] / counts.total():.2g}% of the pixels. Name it, or move it to `ignore`")
        )
    return DraftClasses(classes, ignore)


def scene_features(scene: Scene) -> dict[str, Features]:
    """By layer."""
    location = str(scene.label)
    return {
        layer: features_on(location, layer, scene.imagery, scene.sharing.get(location))
        for layer in layer_names(location)
    }


def vector_classes(scenes: Sequence[Scene]) -> DraftClasses:
    """One class for each layer, or for each value of a field that is named like a class, or else just one."""
    found = [scene_features(scene) for scene in scenes]
    layers = [(name, features) for by_layer in found for name, features in by_layer.items() if len(features.shapes)]
    if not layers:
        raise PriorsamError(
            f"{scenes[0].label} lies wholly outside its image. Check its CRS, and that the two belong together."
        )
    by_layer = any(len(each) > 1 for each in found)
    shared = [
        name for name in layers[0][1].fields if all(_is_filled(features.fields.get(name)) for _, features in layers)
    ]
    label_field = (
        None if by_layer else next((name for wanted in CLASS_FIELDS for name in shared if name.lower() == wanted), None)
    )

    files = {scene.label for scene in scenes}
    only_name = PurePosixPath(str(scenes[0].label)).stem if len(files) == 1 else "feature"
    dimensions = defaultdict(list)
    for layer, features in layers:
        names = (
            features.fields[label_field].tolist()
            if label_field
            else [layer if by_layer else only_name] * len(features.shapes)
        )
        for name, dimension in zip(names, shapely.get_dimensions(features.shapes), strict=True):
            dimensions[value_key(name)].append(dimension)
    if len(dimensions) >= MAX_CLASSES:
        raise PriorsamError(
            f"{scenes[0].label} has {len(dimensions):,} values of '{label_field}', and the limit is {MAX_CLASSES} "
            "classes."
        )

    background = next(name for name in ("background", "uncovered", "no feature") if name not in dimensions)
    classes: list[tuple[dict[str, Any], str]] = [
        ({"name": background, "background": True}, "surveyed ground that no feature covers")
    ]
    for name in sorted(dimensions, key=lambda name: (min(dimensions[name]) < 2, name)):
        keys: dict[str, Any] = {"name": name} | (
            {"layer": name} if by_layer else {"value": name} if label_field else {}
        )
        thin = min(dimensions[name]) < 2
        comment = f"{len(dimensions[name]):,} features" + (
            ". The width of its lines, in metres, is a guess" if thin else ""
        )
        classes.append((keys | ({"width": LINE_WIDTH} if thin else {}), comment))
    return DraftClasses(classes, label_field=label_field)


def _is_filled(values: np.ndarray | None) -> bool:
    return values is not None and not {"None", "nan", ""} & set(map(value_key, values.tolist()))
