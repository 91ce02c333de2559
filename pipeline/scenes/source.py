"""From what a user names (a raster, a folder, a manifest) to a list of scenes."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from priorsam.flags import Location
from priorsam.pipeline.basics.files import absolute, exists, is_folder, is_remote, redact
from priorsam.pipeline.basics.settings import read_toml
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.manifests.folders import images_in
from priorsam.pipeline.manifests.manifest import GivenNodata, Manifest, SceneGroup, tidy_path
from priorsam.pipeline.manifests.patterns import Fields, Finder, fill
from priorsam.pipeline.rasters.stacks import LIST, members
from priorsam.pipeline.scenes.new_classes import with_new_classes
from priorsam.pipeline.scenes.scene import Scene

VOTERS = 32  # images that decide whether a band is alpha


@dataclass(frozen=True)
class Source:
    label: str  # what to call it in messages
    scenes: tuple[Scene, ...]
    manifest: Manifest | None = None
    root: Location | None = None  # as the user gave it
    image_faults: tuple[str, ...] = ()
    label_faults: tuple[tuple[str, str], ...] = ()  # (split, message). They stop only work that needs those labels
    unpaired: tuple[str, ...] = ()  # files that a label's or a layer's pattern matches, and no scene uses

    def split(self, name: str) -> list[Scene]:
        return [scene for scene in self.scenes if scene.split == name]

    def split_to_use(self, named: str | None) -> str:
        """The test split, unless another is named. Sparse labels are not drafted into splits, and need none."""
        is_unsplit = self.manifest and self.manifest.sparse and not self.split("test")
        if not self.split(split := named or ("train" if is_unsplit else "test")):
            raise PriorsamError(f"{self.label} has no {split} scenes. Choose a --split that it has.")
        return split

    def labelled(self, split: str) -> list[Scene]:
        """The scenes of a split, which must all have labels."""
        raise_all([message for where, message in self.label_faults if where == split])
        scenes = self.split(split)
        raise_all([f"{self.label} gives no `label` for the {split} scene {s.name}." for s in scenes if not s.label])
        return scenes


def open_source(
    source: Location, root: Location | None = None, strict: bool = True, *, nodata: object = None
) -> Source:
    """Unless `strict`, missing and clashing images are left in `image_faults`. `nodata` overrides a manifest's."""
    found, given = _find(source, root), GivenNodata.parse({"nodata": nodata}, "--nodata").nodata
    scenes = found.scenes if given is None else [replace(scene, nodata=given) for scene in found.scenes]
    found = replace(found, scenes=tuple(as_data_set(scenes)))
    if root is not None and found.manifest is None:
        raise PriorsamError(f"{found.label} is no manifest, so --root has nothing to apply to. Leave it out.")
    raise_all(found.image_faults if strict else ())
    return found


def _find(source: Location, root: Location | None) -> Source:
    location = absolute(source)
    if shipped := _shipped(source):
        if root is None:
            raise PriorsamError(f"Say where the {source} files are, with --root DIR.")
        return _from_manifest(shipped, str(source), root)
    if not location.startswith("http") and not exists(location) and not members(location):
        raise PriorsamError(
            f"{redact(source)} does not exist. The built-in manifests are {', '.join(shipped_names())}."
        )
    if is_folder(location):
        scenes = [Scene(_name(file, location), file) for file in images_in(location)]
        return Source(redact(source), tuple(scenes), image_faults=tuple(name_clashes(scenes)))
    if location.lower().endswith(".toml"):
        return _from_manifest(location, redact(source), root)
    return Source(redact(source), (Scene(_name(redact(location), posixpath.dirname(redact(location))), location),))


def open_manifest(manifest: Location, root: Location | None = None, strict: bool = True) -> tuple[Source, Manifest]:
    """As `open_source`, for work that needs classes."""
    source = open_source(manifest, root, strict)
    if source.manifest is None:
        raise PriorsamError(f"{source.label} is not a manifest. Draft one with `priorsam data init`.")
    contents = source.manifest
    if contents.sparse:
        source = replace(source, manifest=(contents := with_new_classes(contents, source.scenes, source.label)))
    if len(contents.classes) < 2:
        remedy = "Label another." if contents.sparse else "With vector labels, one may be the background."
        raise PriorsamError(f"{source.label} needs at least two [[classes]]. {remedy}")
    return source, contents


def shipped_names() -> list[str]:
    return sorted(file.stem for file in _shipped_folder().glob("*.toml"))


def _shipped_folder() -> Path:
    return Path(str(resources.files("priorsam.data_manifests")))


def _shipped(name: Location) -> str | None:
    """Wins over a folder of the same name, which is where people unpack that data set. `./name` is the folder."""
    return str(_shipped_folder() / f"{name}.toml") if name in shipped_names() else None


def _from_manifest(location: str, label: str, root: Location | None) -> Source:
    manifest = Manifest.parse(read_toml(location), label)
    finder = Finder(
        absolute(root) if root else Finder(posixpath.dirname(location)).locate(manifest.root),
        [land.layer for land in manifest.classes if land.layer],
    )
    scenes: list[Scene] = []
    label_faults: list[tuple[str, str]] = []
    image_faults = []
    for group in manifest.scenes:
        images, missing = finder.images(group.image, group.only)
        if not group.optional:
            image_faults += [
                redact(f"{label}: no image matches '{path}' in {finder.root}. Check the path, or --root.")
                for path in missing
            ]
        scenes += _scenes_of(group, images, finder, manifest, label_faults)
    unpaired = finder.seen - {file for s in scenes for file in (s.image, s.label, s.eval_label, *s.extra)}
    return Source(
        label,
        tuple(scenes),
        manifest,
        root,
        tuple(image_faults + name_clashes(scenes)),
        tuple(label_faults),
        tuple(sorted(unpaired)),
    )


def as_data_set(scenes: Sequence[Scene]) -> list[Scene]:
    """Each scene, with what it needs to know of the others."""
    voters = tuple(scene.image for scene in scenes[:: max(1, len(scenes) // VOTERS)])
    users = defaultdict(set)
    for scene in scenes:
        for file in (scene.label, scene.eval_label, scene.aoi):
            if isinstance(file, str):
                users[file].add(scene.image)
    sharing = {file: frozenset(images) for file, images in users.items() if len(images) > 1}
    return [replace(scene, sharing=sharing, alpha_by=voters) for scene in scenes]


def _scenes_of(
    group: SceneGroup,
    images: list[tuple[str, Fields]],
    finder: Finder,
    manifest: Manifest,
    faults: list[tuple[str, str]],
) -> list[Scene]:
    def partners(patterns: tuple[str, ...], what: str = "label") -> list[str | None]:
        chosen: list[str | None] = []
        for (image, fields), files in zip(
            images, finder.partners(patterns, [fields for _, fields in images]), strict=True
        ):
            files = [file for file in files if file != image]
            chosen.append(files[0] if len(files) == 1 else None)
            if patterns and len(files) != 1:
                found = f"both {files[0]} and {files[1]} match" if files else "nothing matches"
                faults.append(
                    (
                        group.split,
                        redact(f"{image} needs one {what}, but {found} '{fill(tidy_path(patterns[0]), fields)}'."),
                    )
                )
        return chosen

    def aoi(fields: Fields) -> str | tuple[float, float, float, float] | None:
        return (
            finder.locate(fill(group.aoi, fields)) if isinstance(group.aoi, str) and group.aoi != "all" else group.aoi
        )

    extras = [partners((pattern,), "extra layer") for pattern in group.extra]
    return [
        Scene(
            _name(image, finder.root),
            image,
            group.split,
            manifest.resolution,
            aoi(fields),
            label,
            eval_label,
            group.label_field,
            manifest.nodata if group.nodata is None else group.nodata,
            tuple(
                file or finder.locate(fill(pattern, fields)) for file, pattern in zip(extra, group.extra, strict=True)
            ),
            manifest.heights,
        )
        for (image, fields), label, eval_label, *extra in zip(
            images, partners(group.label), partners(group.eval_label), *extras, strict=True
        )
    ]


def collar_notes(scenes: Sequence[Scene]) -> list[str]:
    """What was made of untagged black or white at the edges."""
    notes = []
    for is_fill, found in groupby(
        sorted(
            {
                (bool(s.imagery.fill), s.imagery.raster.label, c[0])
                for s in scenes
                if s.nodata is None and (c := s.imagery.collar)
            }
        ),
        key=itemgetter(0),
    ):
        (_, label, value), *more = found
        subject = f"{label} and {len(more):,} more have" if more else f"{label} has"
        verdict = (
            "a collar, taken as no imagery. If it is ground, give"
            if is_fill
            else "a corner, taken as imagery. If it is fill, give"
        )
        notes.append(
            f"{subject} the value {value:g} in {verdict} `nodata` or --nodata: {'none' if is_fill else f'{value:g}'}."
        )
    return notes


def _name(image: str, root: str) -> str:
    """The path from the root without the suffix. For an image outside the root, from the folder that they share."""
    path = redact(image) if is_remote(image) else image
    if members(image):
        folder, _, file = LIST.sub("", path).rpartition("/")
        stem = re.sub(r"([_ .-])[_ .-]", r"\1", file.rpartition(".")[0]).strip("_ .-")
        path = f"{folder}/{stem or folder.rpartition('/')[2]}.bands"
    while root and not path.startswith(f"{root}/"):
        root = root.rpartition("/")[0]
    relative = path.removeprefix(root).rpartition("://")[2].lstrip("/")
    return unicodedata.normalize("NFC", re.sub(r"\.[^./]*$", "", relative))


def name_clashes(scenes: Sequence[Scene]) -> list[str]:
    images: dict[str, str] = {}
    clashes = [scene for scene in scenes if images.setdefault(scene.name, scene.image) != scene.image]
    return [redact(f"{images[s.name]} and {s.image} would both be the scene '{s.name}'. Rename one.") for s in clashes]
