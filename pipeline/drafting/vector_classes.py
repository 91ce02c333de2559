"""Finding the classes in vector labels, and the ground on which they are complete."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import shapely

from priorsam.pipeline.basics.files import exists, redact
from priorsam.pipeline.basics.progress import Progress, log, track
from priorsam.pipeline.drafting.areas import CHIP, surveyed
from priorsam.pipeline.drafting.classes import DraftClasses
from priorsam.pipeline.drafting.fields import class_field, sure_fields
from priorsam.pipeline.drafting.pairing import Pairs
from priorsam.pipeline.drafting.words import BACKGROUND, GROUND, OBJECT, OUTLINE, is_cover
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.manifest import LAYER, name_key
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.vectors.features import Features, class_keys, features_on, looks_swapped, swapped
from priorsam.pipeline.vectors.layers import layers_of

LINE_WIDTH = 5.0
SAMPLES, COMPLETE = 0.25, 0.6  # shares of the surveyed ground that the features cover
Layers = dict[str, Features]
ONLY = ""
"""Names the layer of files that have one each."""


@dataclass(frozen=True)
class _Class:
    name: str
    layer: str
    values: tuple[str, ...] = ()


def vector_classes(
    pairs: Pairs, label_field: str | None, complete: bool | None, progress: Progress
) -> tuple[DraftClasses, list[shapely.Geometry | None]]:
    """The classes, and each scene's area in its pixels. That is None for all of it."""
    scenes, label = pairs.labelled, redact(pairs.labelled[0].label)
    found = [_layers(scene, pairs.layers) for scene in track(scenes, "Reading labels", len(scenes), progress)]
    if not pairs.layers and all(len(layers) <= 1 for layers in found):
        found = [dict(zip([ONLY], layers.values(), strict=False)) for layers in found]
    if not any(len(features.shapes) for layers in found for features in layers.values()):
        if any(looks_swapped(str(scene.label), scene.imagery.raster.grid) for scene in scenes):
            raise PriorsamError(swapped(label))
        is_empty = all(features.layer_is_empty for layers in found for features in layers.values())
        cause = "has no features" if is_empty else "lies wholly outside its image"
        raise PriorsamError(f"{label} {cause}. Check its CRS, and that the two belong together.")

    outlines = [layers.pop(outline, None) for layers in found] if (outline := _outline_layer(found)) else None
    draft, classes = DraftClasses(), list[_Class]()
    members: list[dict[_Class, np.ndarray]] = [{} for _ in found]
    names = list(dict.fromkeys(name for layers in found for name, features in layers.items() if len(features.shapes)))
    for layer in names:
        title = PurePosixPath(layer).stem if pairs.layers and "." in layer else layer or _title(scenes)
        columns = _columns([layers[layer] for layers in found if layer in layers], shared=len(pairs.files) == 1)
        field = _choose_field(columns, title, label, label_field, alone=len(names) == 1)
        draft.label_field = field or draft.label_field
        classes += (own := _classes_of(layer, title, columns[field] if field else None))
        for layers, member in zip(found, members, strict=True):
            if features := layers.get(layer):
                keys = _keys(features, field or "")
                member |= {land: features.shapes[np.isin(keys, land.values) | (field is None)] for land in own}
    if label_field not in (None, "none", draft.label_field):
        fields = dict.fromkeys(name for layers in found for features in layers.values() for name in features.fields)
        raise PriorsamError(f"{label} has no field '{label_field}'. Give --label-field one of: {', '.join(fields)}.")

    is_own = [pairs.are_own and max(scene.imagery.raster.grid.shape) <= CHIP for scene in scenes]
    areas = surveyed(scenes, [_all_shapes(layers) for layers in found], is_own, outlines)
    if complete is None:
        complete = _is_complete(classes, members, scenes, areas, is_stated=all(is_own) or bool(outline), label=label)
    draft.sparse = not complete
    _describe(draft, classes, members, complete)
    if not complete:
        log.info("The features are samples, so the ground between them is unknown. --complete makes it background.")
    return draft, areas if complete or outline else [None] * len(scenes)


def _layers(scene: Scene, named: Sequence[str]) -> Layers:
    location, sharing = str(scene.label), scene.sharing.get(str(scene.label))
    files = {layer: (file, None) for layer in named if exists(file := location.replace(LAYER, layer))}
    return {
        name: features_on(file, layer, scene.imagery, sharing)
        for name, (file, layer) in (
            files if named else {name: (location, name) for name in layers_of(location)}
        ).items()
    }


def _title(scenes: Sequence[Scene]) -> str:
    path = PurePosixPath(str(scenes[0].label))
    return path.name.partition(".")[0] if len({scene.label for scene in scenes}) == 1 else "feature"


def _all_shapes(layers: Layers) -> np.ndarray:
    return np.concatenate([np.empty(0, object), *(features.shapes for features in layers.values())])


def _outline_layer(found: Sequence[Layers]) -> str | None:
    """A layer whose polygons lie under the other layers' features, and that is not named as a land cover."""
    for name in dict.fromkeys(name for layers in found for name in layers if len(layers) > 1):
        under = others = parts = 0
        for layers in (layers for layers in found if name in layers):
            shapes, rest = layers[name].shapes, _all_shapes({key: layers[key] for key in layers if key != name})
            _, inside = shapely.STRtree(shapely.point_on_surface(rest)).query(
                shapes[shapely.area(shapes) > 0], "contains"
            )
            under, others, parts = under + len(set(inside.tolist())), others + len(rest), parts + len(shapes)
        is_named = bool(OUTLINE.search(name))
        if under and not is_cover(name) and (is_named or (under >= 0.9 * others and parts < others)):
            log.info("The layer '%s' outlines the survey, so it is the area of interest and no class.", name)
            return name
    return None


def _columns(features: Sequence[Features], shared: bool) -> dict[str, np.ndarray]:
    """A feature counts once, however many parts and images it has."""
    numbers = np.concatenate([each.numbers + (0 if shared else i << 40) for i, each in enumerate(features)])
    rows = np.unique(numbers, return_index=True)[1]
    return {
        name: np.concatenate([_keys(each, name) for each in features])[rows]
        for name in dict.fromkeys(name for each in features for name in each.fields)
    }


def _keys(features: Features, field: str) -> np.ndarray:
    return np.array(class_keys(features.fields.get(field, np.full(len(features.shapes), None))), str)


def _choose_field(columns: dict[str, np.ndarray], title: str, label: str, given: str | None, alone: bool) -> str | None:
    if given:
        return next((name for name in columns if name == given), None)
    if alone:
        field = class_field(columns, title, label)
    else:  # among several layers, each is a class unless it plainly holds several
        sure = [] if OBJECT.search(title) else sure_fields(columns)
        field = next((name for name in sure if len(set(columns[name]) - {""}) > 1), None)
    if field:
        log.info("The classes come from the field '%s'. --label-field names another.", field)
    return field


def _classes_of(layer: str, title: str, values: np.ndarray | None) -> list[_Class]:
    if values is None:
        return [_Class(title, layer)]
    spellings, counts = defaultdict(list), Counter(values.tolist())
    if unclassed := counts.pop("", 0):
        log.info("%d of %d features have no class, so their ground is ignored.", unclassed, len(values))
    for value, _ in counts.most_common():
        spellings[name_key(value)].append(value)
    for same in (same for same in spellings.values() if same[1:]):
        log.info("%s are taken as one class.", " and ".join(map(repr, same)))
    return [_Class(same[0], layer, tuple(same)) for same in spellings.values()]


def _is_complete(
    classes: Sequence[_Class],
    members: Sequence[dict[_Class, np.ndarray]],
    scenes: Sequence[Scene],
    areas: Sequence[shapely.Geometry | None],
    is_stated: bool,
    label: str,
) -> bool:
    """Whether ground with no feature is known to be none of the classes."""
    shapes = np.concatenate([shapes for member in members for shapes in member.values()])
    if np.mean(shapely.get_dimensions(shapes) == 0) > 0.5:
        if len(classes) == 1:
            raise PriorsamError(
                f"{label} holds points of one class, which say nothing of the ground between them. "
                "Add points of another class, or give --complete if every object has its point."
            )
        return False
    ground = sum(
        np.prod(s.imagery.grid.shape) if area is None else area.area for s, area in zip(scenes, areas, strict=True)
    )
    share, names = shapely.area(shapes).sum() / ground, [land.name for land in classes]
    has_ground = any(GROUND.search(name) and not OBJECT.search(name) for name in names)
    if len(classes) > 1 and has_ground and share < SAMPLES and not is_stated:
        return False
    if (
        is_stated
        or len(classes) == 1
        or all(map(OBJECT.search, names))
        or share >= (COMPLETE if has_ground else SAMPLES)
    ):
        return True
    raise PriorsamError(
        f"The features in {label} cover {share:.0%} of the ground around them. Give --sparse if they are samples, "
        "or --complete if the ground between them is none of their classes."
    )


def _describe(
    draft: DraftClasses, classes: Sequence[_Class], members: Sequence[dict[_Class, np.ndarray]], complete: bool
) -> None:
    """Later classes are burned on top, so lines come last, and a class comes after those that it lies inside."""
    depth, thin, counts = Counter[_Class](), set(), Counter[_Class]()
    for member in members:
        owners = [land for land, shapes in member.items() for _ in shapes]
        shapes = np.concatenate([np.empty(0, object), *member.values()])
        counts.update(owners)
        thin |= {land for land, own in member.items() if (shapely.get_dimensions(own) < 2).any()}
        for outer, inner in shapely.STRtree(shapes).query(shapes, "contains").T.tolist() if len(member) > 1 else ():
            depth[owners[inner]] += owners[inner] != owners[outer]
            depth[owners[outer]] -= owners[inner] != owners[outer]
    stated = next((land for land in classes if BACKGROUND.match(land.name) and land.values), None)
    for land in sorted(
        set(classes) - {stated},
        key=lambda land: (land in thin, np.sign(depth[land]), land.name.zfill(9 * land.name.isdigit())),
    ):
        draft.add(
            land.name,
            f"{counts[land]:,} features"
            + (". The width of its lines or points, in metres, is a guess" if land in thin and complete else ""),
            layer=land.layer or None,
            value=(list(land.values) if land.values[1:] else land.values[0]) if land.values else None,
            width=LINE_WIDTH if land in thin and complete else None,
        )
    if complete:
        draft.add_background("surveyed ground that no feature covers", value=list(stated.values) if stated else None)
    elif stated:
        draft.add(
            stated.name,
            f"{counts[stated]:,} features",
            layer=stated.layer or None,
            value=list(stated.values),
        )
