"""Which of a user's files are images, and which label belongs to each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePosixPath

import numpy as np

from priorsam.pipeline.basics.files import exists, is_folder, redact
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.drafting.names import pair_files, pair_layers, words_of_names
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.folders import RASTER_SUFFIXES, images_in, visible_files
from priorsam.pipeline.manifests.manifest import LAYER
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.vectors.layers import is_vector, vector_files


@dataclass(frozen=True)
class Pairs:
    scenes: list[Scene]
    layers: Sequence[str] = ()
    """What `LAYER` stands for, where labels are a file for each class."""
    are_own: bool = False
    """Whether each image has a label file to itself."""

    @property
    def labelled(self) -> list[Scene]:
        return [scene for scene in self.scenes if scene.label]

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(str(scene.label) for scene in self.labelled))

    @property
    def are_vectors(self) -> bool:
        first = self.files[0]
        return is_vector(next((file for layer in self.layers if exists(file := first.replace(LAYER, layer))), first))


def pair_labels(scenes: Sequence[Scene], labels: str) -> Pairs:
    if not exists(labels):
        raise PriorsamError(f"{redact(labels)} does not exist.")
    if not is_folder(labels) or labels.lower().endswith(".gdb"):
        if not (scenes := [replace(scene, label=labels) for scene in scenes if scene.image != labels]):
            raise PriorsamError(f"{redact(labels)} is given as its own labels. Give the file that holds its classes.")
        return Pairs(scenes)

    listed = [file for file in visible_files(labels) if "/SegmentationObject/" not in file]  # VOC's instances
    images, rasters = (
        [scene.image for scene in scenes],
        [file for file in listed if file.lower().endswith(RASTER_SUFFIXES)],
    )
    inside = {image for image in images if image.startswith(labels + "/")}
    if len(inside) < len(images):  # the labels' folder may lie in that of the images
        images = [image for image in images if image not in inside]
    vectors = vector_files(listed)
    if not (masks := sorted(set(rasters) - set(images))) and not vectors:
        images, masks = _tell_apart(images, labels)
    options = [(files, *_match(images, files)) for files in (masks, vectors) if files]
    options = sorted((option for option in options if option[1]), key=lambda option: -len(option[1]))
    if not options:
        raise PriorsamError(
            f"No file in {redact(labels)} is named like an image. Their names may differ only in what all the images, "
            "or all the labels, share."
        )
    if options[1:] and len(options[1][1]) > len(options[0][1]) / 2:
        raise PriorsamError(f"{redact(labels)} holds both raster and vector labels. Give a folder of one kind.")
    _, pairs, layers = options[0]
    used = {label.replace(LAYER, layer) for label in set(pairs.values()) for layer in layers or [LAYER]}
    if unused := sorted({*masks, *vectors} - used):
        log.info("%d labels have no image, such as %s.", len(unused), redact(unused[0]))
    kept = set(images)
    paired = [replace(scene, label=pairs.get(scene.image)) for scene in scenes if scene.image in kept]
    return Pairs(paired, layers, are_own=len(set(pairs.values())) == len(pairs) and (len(pairs) > 1 or not layers))


def without_extras(scenes: Sequence[Scene], locations: Sequence[str]) -> list[Scene]:
    """The extra layers may lie among the images."""
    kept = [s for s in scenes if not any(s.image == each or s.image.startswith(each + "/") for each in locations)]
    if not kept:
        raise PriorsamError("--extra names the imagery itself. Give the further rasters, in a folder of their own.")
    return kept


def with_extras(scenes: Sequence[Scene], locations: Sequence[str]) -> list[Scene]:
    """Each of `locations` is one raster for all the scenes, or a folder with one for each."""
    images = list(dict.fromkeys(scene.image for scene in scenes))
    for location in locations:
        if not exists(location):
            raise PriorsamError(f"{redact(location)} does not exist.")
        pairs = pair_files(images, images_in(location)) if is_folder(location) else dict.fromkeys(images, location)
        if lacking := [image for image in images if image not in pairs]:
            raise PriorsamError(
                redact(f"No file in {location} is named like {lacking[0]}. Each image needs its layer.")
            )
        scenes = [replace(scene, extra=(*scene.extra, pairs[scene.image])) for scene in scenes]
    return list(scenes)


def _match(images: Sequence[str], files: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    if len(files) == 1 and is_vector(files[0]) and not any(map(str.isdigit, PurePosixPath(files[0]).stem)):
        return dict.fromkeys(images, files[0]), []
    if pairs := pair_files(images, files):
        return pairs, []
    # A file for each class: over the whole survey, or for each image.
    paths = list(map(PurePosixPath, files))
    is_survey = len(images) == 1 or not any(letter.isdigit() for path in paths for letter in path.stem)
    layered = pair_layers(images, files) if len(images) > 1 else ({}, [])
    if layered[0] or not is_survey or len({path.parent for path in paths}) > 1 or len(files) == 1:
        return layered if layered[0] or len(images) > 1 else pair_layers(images, files)
    if len({path.suffix for path in paths}) > 1:
        return dict.fromkeys(images, f"{files[0].removesuffix(paths[0].name)}{LAYER}"), [path.name for path in paths]
    return dict.fromkeys(images, files[0].removesuffix(paths[0].name) + LAYER + paths[0].suffix), [
        path.stem for path in paths
    ]


def _tell_apart(files: Sequence[str], folder: str) -> tuple[list[str], list[str]]:
    """Images and masks in one folder differ in a suffix or a word, and masks have far fewer colours."""
    signs = [
        {PurePosixPath(file).suffix.lower(), *filter(str.isalpha, words)}
        for file, words in zip(files, words_of_names(files), strict=True)
    ]
    counts = Counter(sign for each in signs for sign in sorted(each))
    options = []
    for sign in islice((sign for sign, count in counts.most_common() if count < len(files)), 8):
        sides = [
            [file for file, each in zip(files, signs, strict=True) if (sign in each) == has] for has in (True, False)
        ]
        (plain, masks), (busy, images) = sorted((_variety(side), side) for side in sides)
        if busy > 2 * plain:
            options.append((len(_match(images, masks)[0]), busy - plain, images, masks))
    if not options or not max(options)[0]:
        raise PriorsamError(
            f"Cannot tell the masks in {redact(folder)} from the images, which cannot be their own labels. "
            "Put the masks in a folder of their own."
        )
    return max(options)[2:]


def _variety(files: Sequence[str]) -> float:
    """The share of pixels that differ from the next one, in a few of the files."""
    shares = []
    for file in files[:: max(1, len(files) // 5)]:
        imagery = Scene("", file, nodata=False).imagery
        pixels = imagery.raster.read(next(imagery.scattered_windows()))
        steps = np.abs(np.diff(pixels.astype(float), axis=2)).max(0)
        shares.append(np.mean(steps > imagery.raster.is_lossy))
    return float(np.mean(shares))
