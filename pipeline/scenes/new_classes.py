"""A sparse manifest takes further classes from its labels, so that a round of clicks needs no edit."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

import shapely

from priorsam.pipeline.basics.files import exists, redact
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.manifests.manifest import LAYER, Manifest, name_key
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.vectors.features import class_keys, stored
from priorsam.pipeline.vectors.layers import is_vector, layers_of


def with_new_classes(manifest: Manifest, scenes: Sequence[Scene], label: str) -> Manifest:
    """They follow the stated ones, in the order in which the labels have them."""
    classes = [land.model_dump(exclude_defaults=True) for land in manifest.classes]
    known = {name_key(key) for land in manifest.classes for key in (land.name, *land.value)}
    known |= {"", *map(name_key, manifest.ignore)}
    for location, field in dict.fromkeys((scene.label, scene.label_field) for scene in scenes if scene.label):
        for name, layer in _names(location, field, manifest, known):
            if name_key(name) not in known:
                known.add(name_key(name))
                classes.append({"name": " ".join(name.split()), "layer": layer})
                log.info("%s has the new class '%s'.", redact(location), classes[-1]["name"])
    return Manifest.parse(manifest.model_dump(exclude_defaults=True) | {"classes": classes}, label)


def _names(location: str, field: str | None, manifest: Manifest, known: set[str]) -> Iterator[tuple[str, str | None]]:
    """Each class that the labels name, with its layer."""
    stated = [land.layer for land in manifest.classes if land.layer]
    if LAYER in location and not exists(location):
        before, _, after = location.partition(LAYER)
        for file in sorted(
            Path(before + "x").parent.glob(f"{glob.escape(Path(before + 'x').name[:-1])}*{glob.escape(after)}")
        ):
            if (layer := file.as_posix().removeprefix(before).removesuffix(after)) not in stated and is_vector(
                str(file)
            ):
                yield layer, layer
        return
    for layer in layers_of(location) if is_vector(location) else ():
        features = stored(location, layer)
        if not len(features.shapes):
            continue
        fields = {name: class_keys(column) for name, column in features.fields.items()}
        if stated and layer not in stated:
            yield from (
                [(layer, layer)] if len(stated) > 1 and (shapely.get_dimensions(features.shapes) < 2).all() else []
            )
        elif field in fields or stated.count(layer) != 1:
            shares = {name: sum(name_key(key) in known - {""} for key in keys) for name, keys in fields.items()}
            chosen = field or max(filter(shares.get, shares), key=shares.__getitem__, default="")
            yield from ((key, layer if stated else None) for key in dict.fromkeys(fields.get(chosen, ())))
