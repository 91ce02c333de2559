"""From what a user names (a raster, a folder, a manifest) to a list of scenes."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.files import Location, absolute, exists, is_folder, is_remote, redact, walk
from priorsam.pipeline.scenes.manifest import Manifest, SceneGroup
from priorsam.pipeline.scenes.patterns import Fields, Finder, fill, is_visible
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.settings import read_toml

RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".png", ".jpg", ".jpeg", ".jp2", ".img", ".webp", ".bmp")


@dataclass(frozen=True)
class Source:
    label: str  # what to call it in messages
    scenes: tuple[Scene, ...]
    manifest: Manifest | None = None
    root: Location | None = None  # as the user gave it
    image_faults: tuple[str, ...] = ()
    label_faults: tuple[tuple[str, str], ...] = ()  # (split, message). They stop only work that needs those labels

    def split(self, name: str) -> list[Scene]:
        return [scene for scene in self.scenes if scene.split == name]

    def labelled(self, split: str) -> list[Scene]:
        """The scenes of a split, which must all have labels."""
        raise_all([message for where, message in self.label_faults if where == split])
        scenes = self.split(split)
        raise_all([f"{self.label} gives no `label` for the {split} scene {s.name}." for s in scenes if not s.label])
        return scenes


def open_source(source: Location, root: Location | None = None, strict: bool = True) -> Source:
    """Unless `strict`, missing and clashing images are left in `image_faults`."""
    found = _find(source, root)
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
    if not location.startswith("http") and not exists(location):
        raise PriorsamError(
            f"{redact(source)} does not exist. The built-in manifests are {', '.join(shipped_names())}."
        )
    if is_folder(location):
        scenes = [Scene(_name(file, location), file) for file in files_in(location, RASTER_SUFFIXES)]
        return Source(redact(source), tuple(scenes), image_faults=tuple(_clashes(scenes)))
    if location.lower().endswith(".toml"):
        return _from_manifest(location, redact(source), root)
    return Source(redact(source), (Scene(_name(redact(location), posixpath.dirname(redact(location))), location),))


def open_manifest(manifest: Location, root: Location | None = None, strict: bool = True) -> tuple[Source, Manifest]:
    """As `open_source`, for work that needs classes."""
    source = open_source(manifest, root, strict)
    if source.manifest is None:
        raise PriorsamError(f"{source.label} is not a manifest. Draft one with `priorsam data init`.")
    if len(source.manifest.classes) < 2:
        raise PriorsamError(
            f"{source.label} needs at least two [[classes]]. With vector labels, one may be the background."
        )
    return source, source.manifest


def files_in(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    files = [
        f"{folder}/{path}" for path in sorted(walk(folder)) if is_visible(path) and path.lower().endswith(suffixes)
    ]
    if not files:
        raise PriorsamError(f"{redact(folder)} holds no files that end in {' '.join(suffixes)}.")
    return files


def shipped_names() -> list[str]:
    return sorted(file.stem for file in _shipped_folder().glob("*.toml"))


def _shipped_folder() -> Path:
    return Path(str(resources.files("priorsam.data_manifests")))


def _shipped(name: Location) -> str | None:
    """Wins over a folder of the same name, which is where people unpack that data set. `./name` is the folder."""
    return str(_shipped_folder() / f"{name}.toml") if name in shipped_names() else None


def _from_manifest(location: str, label: str, root: Location | None) -> Source:
    manifest = Manifest.parse(read_toml(location), label)
    finder = Finder(absolute(root) if root else Finder(posixpath.dirname(location)).locate(manifest.root))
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
        scenes += _scenes_of(group, images, finder, manifest.resolution, label_faults)
    scenes = with_sharing(scenes)
    return Source(label, tuple(scenes), manifest, root, tuple(image_faults + _clashes(scenes)), tuple(label_faults))


def with_sharing(scenes: Sequence[Scene]) -> list[Scene]:
    users = defaultdict(set)
    for scene in scenes:
        for file in (scene.label, scene.eval_label, scene.aoi):
            if isinstance(file, str):
                users[file].add(scene.image)
    sharing = {file: frozenset(images) for file, images in users.items() if len(images) > 1}
    return [replace(scene, sharing=sharing) for scene in scenes]


def _scenes_of(
    group: SceneGroup,
    images: list[tuple[str, Fields]],
    finder: Finder,
    resolution: float | None,
    faults: list[tuple[str, str]],
) -> list[Scene]:
    def partners(patterns: tuple[str, ...]) -> list[str | None]:
        chosen: list[str | None] = []
        for (image, fields), files in zip(
            images, finder.partners(patterns, [fields for _, fields in images]), strict=True
        ):
            files = [file for file in files if file != image]
            chosen.append(files[0] if len(files) == 1 else None)
            if patterns and len(files) != 1:
                found = f"both {files[0]} and {files[1]} match" if files else "nothing matches"
                faults.append(
                    (group.split, redact(f"{image} needs one label, but {found} '{fill(patterns[0], fields)}'."))
                )
        return chosen

    def aoi(fields: Fields) -> str | tuple[float, float, float, float] | None:
        return (
            finder.locate(fill(group.aoi, fields)) if isinstance(group.aoi, str) and group.aoi != "all" else group.aoi
        )

    return [
        Scene(
            _name(image, finder.root), image, group.split, resolution, aoi(fields), label, eval_label, group.label_field
        )
        for (image, fields), label, eval_label in zip(
            images, partners(group.label), partners(group.eval_label), strict=True
        )
    ]


def _name(image: str, root: str) -> str:
    """The path from the root without the suffix. For an image outside the root, from the folder that they share."""
    path = redact(image) if is_remote(image) else image
    while root and not path.startswith(f"{root}/"):
        root = root.rpartition("/")[0]
    relative = path.removeprefix(root).rpartition("://")[2].lstrip("/")
    return unicodedata.normalize("NFC", re.sub(r"\.[^./]*$", "", relative))


def _clashes(scenes: Sequence[Scene]) -> list[str]:
    images: dict[str, str] = {}
    clashes = [scene for scene in scenes if images.setdefault(scene.name, scene.image) != scene.image]
    return [redact(f"{images[s.name]} and {s.image} would both be the scene '{s.name}'. Rename one.") for s in clashes]
