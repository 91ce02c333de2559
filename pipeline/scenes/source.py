"""From what a user names (a raster, a folder, a manifest) to a list of scenes."""

import posixpath
import unicodedata
from dataclasses import dataclass
from importlib import resources
from pathlib import Path, PurePosixPath

from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.files import Location, absolute, exists, is_folder, is_remote, redact, walk
from priorsam.pipeline.scenes.manifest import Manifest, SceneGroup
from priorsam.pipeline.scenes.patterns import Finder, fill, is_visible
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.settings import read_toml

RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".png", ".jpg", ".jpeg", ".jp2", ".img", ".webp", ".bmp")


@dataclass(frozen=True)
class Source:
    label: str  # what to call it in messages
    scenes: tuple[Scene, ...]
    manifest: Manifest | None = None
    is_one_raster: bool = False
    label_faults: tuple[tuple[str, str], ...] = ()  # (split, message). They stop only work that needs those labels

    def split(self, name: str) -> list[Scene]:
        return [scene for scene in self.scenes if scene.split == name]

    def labelled(self, split: str) -> list[Scene]:
        """The scenes of a split, which must all have labels."""
        raise_all([message for where, message in self.label_faults if where == split])
        scenes = self.split(split)
        raise_all([f"{self.label} gives no `label` for the {split} scene {s.name}." for s in scenes if not s.label])
        return scenes


def open_source(source: Location, root: Location | None = None) -> Source:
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
        return _checked(
            Source(redact(source), tuple(Scene(_name(file, location), file) for file in rasters_in(location)))
        )
    if location.lower().endswith(".toml"):
        return _from_manifest(location, redact(source), root)
    return Source(
        redact(source),
        (Scene(_name(redact(location), posixpath.dirname(redact(location))), location),),
        is_one_raster=True,
    )


def open_manifest(manifest: Location, root: Location | None = None) -> tuple[Source, Manifest]:
    """As `open_source`, for work that needs classes."""
    source = open_source(manifest, root)
    if source.manifest is None:
        raise PriorsamError(f"{source.label} is not a manifest. Draft one with `priorsam data init`.")
    if len(source.manifest.classes) < 2:
        raise PriorsamError(
            f"{source.label} needs at least two [[classes]]. With vector labels, one may be the background."
        )
    return source, source.manifest


def rasters_in(folder: str) -> list[str]:
    files = [
        f"{folder}/{path}"
        for path in sorted(walk(folder))
        if is_visible(path) and path.lower().endswith(RASTER_SUFFIXES)
    ]
    if not files:
        raise PriorsamError(f"{redact(folder)} holds no rasters ({' '.join(RASTER_SUFFIXES)}).")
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
    faults = []
    for group in manifest.scenes:
        try:
            scenes += _scenes_of(group, finder, manifest.resolution, label_faults)
        except PriorsamError as error:
            if not group.optional:
                faults.append(f"{label}: {error}")
    raise_all(faults)
    return _checked(Source(label, tuple(scenes), manifest, label_faults=tuple(label_faults)))


def _scenes_of(
    group: SceneGroup, finder: Finder, resolution: float | None, faults: list[tuple[str, str]]
) -> list[Scene]:
    images = finder.images(group.image, group.only)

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

    def aoi(fields: dict[str, str]) -> str | tuple[float, float, float, float] | None:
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
    path = PurePosixPath(redact(image) if is_remote(image) else image)
    base = next(
        (folder for folder in (PurePosixPath(root), *PurePosixPath(root).parents) if folder in path.parents),
        path.parent,
    )
    return unicodedata.normalize("NFC", str(path.relative_to(base).with_suffix("")))


def _checked(source: Source) -> Source:
    images: dict[str, str] = {}
    clashes = [scene for scene in source.scenes if images.setdefault(scene.name, scene.image) != scene.image]
    raise_all(
        [redact(f"{images[s.name]} and {s.image} would both be the scene '{s.name}'. Rename one.") for s in clashes]
    )
    return source
