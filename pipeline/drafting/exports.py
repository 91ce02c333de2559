"""Drafting from an annotation tool's export."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from priorsam.pipeline.annotations.exports import forget_exports, likeness, marks_of, read_export, stem_of
from priorsam.pipeline.annotations.marks import Export, Picture
from priorsam.pipeline.basics.files import is_folder, redact
from priorsam.pipeline.basics.progress import Progress, log, track
from priorsam.pipeline.drafting.classes import DraftClasses
from priorsam.pipeline.drafting.words import BACKGROUND, VOID
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.folders import RASTER_SUFFIXES, visible_files
from priorsam.pipeline.manifests.manifest import split_named, value_key
from priorsam.pipeline.scenes.scene import Scene

SPLITS = ("train", "val", "test")


def exports_in(location: str) -> dict[str, Export]:
    """By file. Empty if this is no export."""
    forget_exports()
    files = visible_files(location) if is_folder(location) else [location]
    # Image files have their own XML beside them.
    return {file: export for file in files if not file.lower().endswith(".aux.xml") and (export := read_export(file))}


def home_of(location: str, exports: dict[str, Export]) -> str:
    """The folder with an export's pictures. Its annotations often lie in a folder beside theirs."""
    folder = location if is_folder(location) else posixpath.dirname(location)
    stems = {stem_of(picture.file) for export in exports.values() for picture in export.pictures}
    for home in (folder, posixpath.dirname(folder)):
        if any(stem_of(file) in stems for file in visible_files(home) if file.lower().endswith(RASTER_SUFFIXES)):
            return home
    raise PriorsamError(
        f"The pictures of {redact(location)} are not beside it. Give their folder first, then the export."
    )


def from_exports(
    scenes: Sequence[Scene], exports: dict[str, Export], root: str, progress: Progress
) -> tuple[list[Scene], DraftClasses]:
    """The scenes that the exports list, with their labels and the export's splits, and the classes."""
    by_stem = defaultdict(list)
    for scene in scenes:
        by_stem[stem_of(scene.image)].append(scene)
    pictures = [(file, picture) for file, export in exports.items() for picture in export.pictures]
    labelled: dict[str, Scene] = {}
    counts, kinds, missing = Counter[str](), Counter[str](), []
    for file, picture in track(pictures, "Reading labels", len(pictures), progress):
        split = _split_in(picture.subset) or _split_in(file.removeprefix(root))
        is_own = len(exports[file].pictures) == 1  # such a file is named after its picture, whatever it says inside
        candidates = by_stem.get(stem_of(picture.file)) or (by_stem.get(stem_of(file)) if is_own else None)
        if not candidates:
            missing.append(picture.file)
            continue
        scene = _closest(candidates, picture, file, split)
        if labelled.setdefault(scene.image, replace(scene, label=file, split=split)).label != file:
            raise PriorsamError(
                redact(f"Both {labelled[scene.image].label} and {file} annotate {scene.image}. Give one of them.")
            )
        for mark in marks_of(picture, file):
            kinds[mark.kind if mark.shape is not None else "none"] += 1
            counts[mark.name] += mark.shape is not None and mark.kind != "bounds"

    first = redact(next(iter(exports)))
    if not labelled:
        raise PriorsamError(f"None of the pictures that {first} lists is among the images. Give their folder first.")
    if not kinds["outline"]:
        cause = "only boxes, which do not say which pixels are the object" if kinds.keys() - {"none"} else "no shapes"
        raise PriorsamError(f"{first} has {cause}. Export polygons or masks.")
    if missing:
        log.info("%d pictures in the export have no image, such as %s.", len(missing), redact(missing[0]))
    if kinds["bounds"]:
        log.info("%d annotations are boxes with no outline, so their ground is ignored.", kinds["bounds"])
    splits = {scene.split for scene in labelled.values()}
    keeps_splits = "train" in splits and len(splits - {None}) > 1
    paired = [labelled.get(scene.image, scene) for scene in scenes]
    listed = {name: colour for export in exports.values() for name, colour in export.classes.items()}
    return [replace(s, split=(s.split or "train") if keeps_splits and s.label else None) for s in paired], _classes(
        listed, counts
    )


def _split_in(path: str) -> str | None:
    return next((split for word in re.findall("[a-z]+", path.lower()) if (split := split_named(word)) in SPLITS), None)


def _closest(scenes: Sequence[Scene], picture: Picture, file: str, split: str | None) -> Scene:
    def nearness(scene: Scene) -> tuple[object, ...]:
        folders = zip(scene.image.split("/"), file.split("/"), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], folders)))
        return likeness(picture.file, scene.image), _split_in(scene.name) == split, shared

    best, *others = sorted(scenes, key=nearness, reverse=True)
    if others and nearness(others[0]) == nearness(best):
        raise PriorsamError(
            redact(f"{file} names {picture.file}, which could be {best.image} or {others[0].image}. Give one folder.")
        )
    return best


def _classes(listed: dict[str, str | None], counts: Counter[str]) -> DraftClasses:
    names = [*listed, *sorted(name for name in +counts if name not in listed)]
    draft = DraftClasses(ignore=[name for name in names if VOID.match(name)])
    background = [name for name in names if BACKGROUND.match(name)]
    for name in dict.fromkeys(value_key(name) for name in names if name and name not in draft.ignore + background):
        draft.add(name, f"{counts[name]:,} shapes", color=listed.get(name) and str(listed[name]).lower(), value=name)
    draft.add_background("whatever no shape covers", value=background or None)
    return draft
