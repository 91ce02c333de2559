"""Labels from polygons and lines, burned window by window."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import shapely

from priorsam.pipeline.annotations.exports import marks_on
from priorsam.pipeline.basics.files import digest, redact
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.shapes import burn
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.labels.points import Points, names_of
from priorsam.pipeline.manifests.manifest import IGNORE, Manifest, name_key, value_key
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.vectors.features import Features, class_keys, features_on, looks_swapped, single_parts
from priorsam.pipeline.vectors.layers import vector_fingerprint

SCRIBBLE = 0.75  # pixels on each side of a sparse line, so that the pixels under it touch by their sides
NO_CLASS = -1  # ignored ground, which lies under the features that have a class


@dataclass(eq=False)
class ShapeLabels:
    label: str
    fingerprint: str
    tree: shapely.STRtree
    """From the bottom up."""
    classes: np.ndarray
    background: int
    misses_image: bool
    left_out: Mapping[str, set[object]]
    points: Points = dataclasses.field(default_factory=Points)
    looks_swapped: Callable[[], bool] = bool

    def read(self, window: Window) -> np.ndarray:
        classes, (index, inside) = burn(self.tree, window, self.classes, self.background), self.points.within(window)
        classes[index] = self.points.classes[inside]
        return classes


def vector_labels(
    location: str, scene: Scene, manifest: Manifest, files: Mapping[str, str] | None = None
) -> ShapeLabels:
    """`files` are those of each layer, where the layers are not in one file."""
    label = redact(location)
    if scene.aoi is None and manifest.background != IGNORE:
        raise PriorsamError(
            f"{label} needs an `aoi` in the manifest, or unsurveyed ground would train as background. "
            'Give the surveyed polygons or bounds, or "all".'
        )
    all_shapes, all_classes, is_empty, unclassed, names, layers = [], [], True, set[object](), [], []
    for layer in files or dict.fromkeys(land.layer for land in manifest.classes if land.layer or not land.background):
        file, within = (files[str(layer)], None) if files else (location, layer)
        features = features_on(file, within, scene.imagery, scene.sharing.get(location))
        all_classes.append(classes := _classes(features, layer, scene.label_field, manifest, redact(file)))
        all_shapes.append(_widened(features.shapes, classes, scene, manifest, redact(file)))
        names += names_of(file, within, features) if manifest.sparse else []
        layers += [(file, within)] if manifest.sparse else []
        is_empty &= features.layer_is_empty
        unclassed |= {(file, layer, number) for number in features.numbers[classes == NO_CLASS].tolist()}
    shapes, classes = np.concatenate(all_shapes), np.concatenate(all_classes)
    order = np.argsort(classes, kind="stable")  # later classes are burned on top, and ignored values above all
    tree, image = shapely.STRtree(shapes[order]), shapely.box(*Window(0, 0, *scene.imagery.grid.shape).bounds)
    # A file with no features at all says that the image holds only background.
    misses = not is_empty and not len(tree.query(image, "intersects"))
    fingerprint = digest(f"{layer} {vector_fingerprint(file)}" for layer, file in (files or {"": location}).items())
    left_out = {"have no class, so their ground is ignored": unclassed}
    labels = ShapeLabels(
        label, fingerprint, tree, classes[order].astype(np.uint8), manifest.background, misses, left_out
    )
    labels.looks_swapped = partial(looks_swapped, location, scene.imagery.raster.grid)
    if manifest.sparse:
        is_point = (shapely.get_dimensions(shapes) == 0) & ~np.isin(classes, (IGNORE, NO_CLASS))
        places = shapely.get_coordinates(shapes[is_point])[:, ::-1]
        near = Points(places, classes[is_point].astype(np.uint8), [names[i] for i in np.flatnonzero(is_point)], layers)
        labels.points = near.taken(near.within(Window(0, 0, *scene.imagery.grid.shape))[1])
    return labels


def annotation_labels(location: str, scene: Scene, manifest: Manifest) -> ShapeLabels:
    """Marks keep the export's own order. A picture in an export is labelled all over."""
    marks = sorted(marks_on(location, scene.imagery), key=lambda mark: mark.kind != "bounds")
    left_out: dict[str, set[object]] = defaultdict(set)
    for i, mark in enumerate(marks):
        if mark.shape is None or mark.kind == "bounds":
            reason = "are boxes with no outline, so their ground is ignored" if mark.shape else "outline no ground"
            left_out[reason].add((scene.image, i))
    marks = [mark for mark in marks if mark.shape is not None]
    keys = ["" if mark.kind == "bounds" else value_key(mark.name) for mark in marks]
    classes = _look_up(keys, range(len(manifest.classes)), manifest, f"{redact(location)} has classes")
    shapes, rows = single_parts(np.array([mark.shape for mark in marks], object))
    fingerprint = digest([*shapely.to_wkb(shapes, hex=True), *classes[rows]])
    tree = shapely.STRtree(shapes)
    return ShapeLabels(
        redact(location), fingerprint, tree, classes[rows].astype(np.uint8), manifest.background, False, left_out
    )


def _classes(features: Features, layer: str | None, field: str | None, manifest: Manifest, label: str) -> np.ndarray:
    classes = manifest.classes
    candidates = [i for i, land in enumerate(classes) if land.layer == layer and (layer or not land.background)]
    values = {value_key(value) for i in candidates for value in classes[i].value}
    owns_layer = len(candidates) == 1 and not values and (field is None or layer)
    if owns_layer or not len(features.shapes):
        return np.full(len(features.shapes), candidates[0])
    if field is None and manifest.sparse:  # its labels may also hold classes that it has yet to list
        known = {name_key(key) for i in candidates for key in (classes[i].name, *classes[i].value)}
        hits = {name: sum(name_key(key) in known for key in class_keys(each)) for name, each in features.fields.items()}
        field = max(filter(hits.get, hits), key=hits.__getitem__, default=None)
    elif field is None and values:
        holding = [name for name, column in features.fields.items() if not values.isdisjoint(class_keys(column))]
        # A class's code may well be among the features' own numbers.
        holding = [name for name in holding if values >= set(class_keys(features.fields[name])) - {""}] or holding
        if len(candidates) == 1 and not holding and all(isinstance(v, int) for v in classes[candidates[0]].value):
            return np.full(len(features.shapes), candidates[0])  # the value is for the manifest's raster labels
        field = holding[0] if len(holding) == 1 else None
    if field not in features.fields:
        cause = f"has no field '{field}'" if field else "does not say which field holds the class"
        raise PriorsamError(f"{label} {cause}. Set `label_field` to one of: {', '.join(features.fields)}.")
    candidates += [manifest.background] if manifest.background != IGNORE else []
    return _look_up(class_keys(features.fields[field]), candidates, manifest, f"{label} has values of '{field}'")


def _look_up(keys: Sequence[str], candidates: Sequence[int], manifest: Manifest, subject: str) -> np.ndarray:
    known = {"": NO_CLASS} | dict.fromkeys(map(value_key, manifest.ignore), IGNORE)
    for i in candidates:
        known |= dict.fromkeys(map(value_key, manifest.classes[i].value or [manifest.classes[i].name]), i)
    if manifest.sparse:
        names = {name_key(manifest.classes[i].name): i for i in range(len(manifest.classes))}
        loose = names | {name_key(key): number for key, number in known.items()}
        known = {key: loose[name_key(key)] for key in set(keys) if name_key(key) in loose} | known
    if unknown := Counter(key for key in keys if key not in known):
        listed = ", ".join(f"'{key}' ({count:,} of {len(keys):,} features)" for key, count in unknown.most_common(5))
        raise PriorsamError(
            f"{subject} that the manifest does not know: {listed}. Add each to a class's `value`, or to `ignore`."
        )
    return np.array([known[key] for key in keys], int)


def _widened(shapes: np.ndarray, classes: np.ndarray, scene: Scene, manifest: Manifest, label: str) -> np.ndarray:
    """Lines, and points unless the labels are sparse, as polygons. A width is in metres on the ground."""
    shapes, thin = shapes.copy(), (shapely.get_dimensions(shapes) < 2) & ~np.isin(classes, (IGNORE, NO_CLASS))
    thin &= (shapely.get_dimensions(shapes) == 1) | (not manifest.sparse)
    for number in np.unique(classes[thin]):
        land, size = manifest.classes[number], scene.imagery.grid.pixel_size
        chosen = thin & (classes == number)
        if land.width is None and manifest.sparse:
            shapes[chosen] = shapely.buffer(shapes[chosen], SCRIBBLE, quad_segs=2)
            continue
        if land.width is None:
            raise PriorsamError(
                f"{label} has lines or points of the class '{land.name}'. "
                "Give it a `width` in metres, or set `sparse = true` if they are samples."
            )
        if size is None:
            raise PriorsamError(f"{scene.imagery.raster.label} has no georeference, so a `width` has no size on it.")
        metres = np.array(size[::-1])
        wide = shapely.buffer(shapely.transform(shapes[chosen], metres.__mul__), land.width / 2)
        shapes[chosen] = shapely.transform(wide, metres.__rtruediv__)
    return shapes
