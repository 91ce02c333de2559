"""Labels from polygons and lines, burned window by window."""

from collections import Counter

import numpy as np
import shapely

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import redact
from priorsam.pipeline.scenes.manifest import IGNORE, Manifest, value_key
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.shapes import burn
from priorsam.pipeline.scenes.tiles import Window
from priorsam.pipeline.scenes.vectors import Features, features_on, vector_fingerprint


class VectorLabels:
    def __init__(self, location: str, scene: Scene, manifest: Manifest) -> None:
        self.label, self.scene, self.manifest = redact(location), scene, manifest
        if scene.aoi is None:
            raise PriorsamError(
                f"{self.label} needs an `aoi` in the manifest, or unsurveyed ground would train as background. "
                'Give the surveyed polygons or bounds, or "all".'
            )
        self.fingerprint = vector_fingerprint(location)
        self.background = next((i for i, land in enumerate(manifest.classes) if land.background), IGNORE)

        all_shapes, all_classes, self.is_empty = [], [], True
        for layer in dict.fromkeys(land.layer for land in manifest.classes if land.layer or not land.background):
            features = features_on(location, layer, scene.imagery, scene.sharing.get(location))
            all_classes.append(self._classes(features, layer))
            all_shapes.append(self._widened(features.shapes, all_classes[-1]))
            self.is_empty &= features.layer_is_empty
        shapes, classes = np.concatenate(all_shapes), np.concatenate(all_classes)
        order = np.argsort(classes, kind="stable")  # later classes are burned on top, and ignored features above all
        self.tree, self.classes = shapely.STRtree(shapes[order]), classes[order]

    @property
    def misses_image(self) -> bool:
        """A file with no features at all says that the image holds only background."""
        image = shapely.box(*Window(0, 0, *self.scene.imagery.grid.shape).bounds)
        return not self.is_empty and not len(self.tree.query(image, "intersects"))

    def read(self, window: Window) -> np.ndarray:
        return burn(self.tree, window, self.classes, self.background)

    def _classes(self, features: Features, layer: str | None) -> np.ndarray:
        field, classes = self.scene.label_field, self.manifest.classes
        candidates = [i for i, land in enumerate(classes) if land.layer == layer and (layer or not land.background)]
        owns_layer = len(candidates) == 1 and (field is None or (layer and not classes[candidates[0]].value))
        if owns_layer or features.layer_is_empty:
            return np.full(len(features.shapes), candidates[0], np.uint8)
        if field not in features.fields:
            cause = f"has no field '{field}'" if field else "holds several classes"
            raise PriorsamError(f"{self.label} {cause}. Set `label_field` to one of: {', '.join(features.fields)}.")

        known = dict.fromkeys(map(value_key, self.manifest.ignore), IGNORE)
        for i in [*candidates, *([self.background] if self.background != IGNORE else [])]:
            known |= dict.fromkeys(map(value_key, classes[i].value or [classes[i].name]), i)
        keys = [value_key(value) for value in features.fields[field].tolist()]
        if unknown := Counter(key for key in keys if key not in known):
            listed = ", ".join(
                f"'{key}' ({count:,} of {len(keys):,} features)" for key, count in unknown.most_common(5)
            )
            raise PriorsamError(
                f"{self.label} has values of '{field}' that the manifest does not know: {listed}. "
                "Add each to a class's `value`, or to `ignore`."
            )
        return np.array([known[key] for key in keys], np.uint8)

    def _widened(self, shapes: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Lines and points as polygons. They are buffered in metres, because pixels need not be square."""
        shapes, thin = shapes.copy(), (shapely.get_dimensions(shapes) < 2) & (classes != IGNORE)
        for number in np.unique(classes[thin]):
            land, size = self.manifest.classes[number], self.scene.imagery.grid.pixel_size
            if land.width is None:
                raise PriorsamError(
                    f"{self.label} has lines or points of the class '{land.name}'. Give it a `width` in metres."
                )
            if size is None:
                raise PriorsamError(
                    f"{self.scene.imagery.raster.label} has no georeference, so a `width` has no size on it."
                )
            chosen, metres = thin & (classes == number), np.array(size[::-1])
            wide = shapely.buffer(shapely.transform(shapes[chosen], metres.__mul__), land.width / 2)
            shapes[chosen] = shapely.transform(wide, metres.__rtruediv__)
        return shapes
