"""Mapping a raster, a folder or a manifest's split."""

import io
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from priorsam.model.inference.maps import write_map
from priorsam.model.inference.matching import MatchedScene
from priorsam.model.inference.predictor import MapOptions, Predictor
from priorsam.pipeline.drafting.pairing import with_extras, without_extras
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.files import Location, absolute
from priorsam.pipeline.outputs.output import Origin, Output, require_distinct
from priorsam.pipeline.outputs.vectors import check_vector_name
from priorsam.pipeline.priors.arrays import ScenePriors
from priorsam.pipeline.progress import Progress, log, silent, track
from priorsam.pipeline.scenes.manifest import IGNORE
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import Source, collar_notes, open_source

MAP_SUFFIXES = (".tif", ".tiff", ".png")


@dataclass(frozen=True)
class Extras:
    confidence: bool = False
    """Also write NAME.confidence.tif."""
    vector: Location | None = None
    """A .gpkg or .geojson file. For several scenes, a folder that gets a .gpkg for each."""
    simplify: float = 0
    """The polygons' tolerance, in pixels."""
    png: bool = False
    """Write PNGs into a folder, for images with no georeference."""

    def __post_init__(self) -> None:
        if not self.simplify >= 0:
            raise PriorsamError(f"--simplify is a number of pixels, and cannot be {self.simplify}.")
        if self.simplify and not self.vector:
            raise PriorsamError("--simplify applies to polygons. Add --vector, or leave it out.")


def predict(
    run: Location,
    source: Location,
    out: Location,
    *,
    root: Location | None = None,
    split: str | None = None,
    nodata: object = None,
    extra: Sequence[Location] = (),
    options: MapOptions | None = None,
    extras: Extras | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> list[Path]:
    """Write maps to `out`: one .tif or .png, a folder, or a .zip for LoveDA's server. Returns the files.

    A manifest's `split` is `test` by default. Maps that this run has already made from the same imagery are skipped.
    """
    predictor, out, extras = Predictor(run, options), Path(out), extras or Extras()
    zipped = out.suffix.lower() == ".zip"
    maps = out.with_suffix(".maps") if zipped else out
    scenes = _scenes(open_source(source, root, nodata=nodata), absolute(source), split, maps)
    if layers := list(map(absolute, extra)):
        scenes = with_extras([replace(scene, extra=()) for scene in without_extras(scenes, layers)], layers)
    paths = _paths(scenes, maps, extras, png=extras.png or zipped)
    require_distinct(
        (path for each in paths for path in each.values()),
        (file for scene in scenes for file in (scene.image, *scene.extra)),
    )
    submission = Output(out, Origin([source], part=split or "test"), overwrite=overwrite) if zipped else None
    if zipped:
        repeated = [name for name, count in Counter(Path(scene.name).name for scene in scenes).items() if count > 1]
        raise_all([f"Two scenes are called '{name}', and a submission has no folders." for name in repeated])
    matched = predictor.match(scenes, progress)
    for note in collar_notes([scene.native for scene in matched]):
        log.info("%s", note)

    def made_with(scene: MatchedScene, kind: str, priors: ScenePriors | None) -> object:
        return predictor.identity(scene, priors), extras.simplify + 0.0 if kind == "vector" else None

    todo = []
    for scene, files, stored in zip(matched, paths, predictor.stored_priors(matched, progress), strict=True):
        grid = scene.native.imagery.grid
        if files["map"].suffix.lower() == ".png" and (grid.wkt or grid.is_placed) and not zipped:
            raise PriorsamError(
                f"A PNG would lose the georeference of {scene.native.imagery.raster.label}. Write a .tif."
            )
        if "vector" in files:
            check_vector_name(files["vector"], grid)
        outputs = {
            kind: Output(path, _origin(scene.native, kind), made_with(scene, kind, stored), overwrite=overwrite)
            for kind, path in files.items()
        }
        if not all(output.done for output in outputs.values()):
            todo.append((scene, outputs, stored))
    if len(todo) < len(scenes):
        log.info("%d of %d maps are done already.", len(scenes) - len(todo), len(scenes))

    built = iter(predictor.priors([scene for scene, _, stored in todo if stored is None], progress))
    for scene, outputs, stored in track(todo, "Mapping scenes", len(todo), progress):
        priors = stored or next(built)
        for kind, output in outputs.items():
            output.made_with = made_with(scene, kind, priors)
        strips = predictor.strips(scene, priors, progress)
        write_map(strips, scene.native.imagery.grid, predictor.record.classes, outputs, extras.simplify)
    if submission:
        _write_submission(submission, [files["map"] for files in paths])
        return [out]
    return [path for files in paths for path in files.values()]


def _origin(scene: Scene, kind: str) -> Origin:
    """Two areas of one image are two sources."""
    if isinstance(scene.aoi, tuple):
        return Origin([scene.image], scene.fingerprint, (kind, scene.aoi))
    files = [scene.image] if scene.area is None else [scene.image, str(scene.aoi)]
    return Origin(files, (scene.fingerprint, scene.area_identity), kind)


def _scenes(source: Source, location: str, split: str | None, out: Path) -> list[Scene]:
    if source.manifest:
        split = split or "test"
        if not (scenes := source.split(split)):
            raise PriorsamError(f"{source.label} has no {split} scenes. Choose a --split that it has.")
        return scenes
    if split:
        raise PriorsamError(f"{source.label} is no manifest, so it has no splits. Leave out --split.")
    if absolute(out) == location:
        raise PriorsamError(f"{out} is the imagery itself, and priorsam did not write it. Write the maps elsewhere.")
    # Earlier maps in a folder below the source are not imagery.
    maps = absolute(out) + "/"
    return [scene for scene in source.scenes if location.startswith(maps) or not scene.image.startswith(maps)]


def _paths(scenes: Sequence[Scene], out: Path, extras: Extras, png: bool) -> list[dict[str, Path]]:
    one_map, vector = out.suffix.lower() in MAP_SUFFIXES, Path(extras.vector) if extras.vector else None
    if not one_map and (
        out.is_file() or (out.suffix.lower() in (".jpg", ".jpeg", ".gpkg", ".geojson") and not out.is_dir())
    ):
        raise PriorsamError(f"{out} is not a .tif, a .png, a .zip or a folder.")
    if png and one_map and out.suffix.lower() != ".png":
        raise PriorsamError(f"--png cannot write {out}. Give a folder, or a name that ends in .png.")
    for path, is_file in ((out, one_map), (vector, vector and vector.suffix and not vector.is_dir())):
        if is_file and len(scenes) > 1:
            raise PriorsamError(f"{path} can hold one scene, and there are {len(scenes)}. Give a folder.")
    outputs, uses = [], Counter[str]()
    for scene in scenes:
        uses[scene.name] += 1  # one image may be listed with several areas
        name = scene.name if uses[scene.name] == 1 else f"{scene.name}-{uses[scene.name]}"
        path = out if one_map else out / f"{name}.{'png' if png else 'tif'}"
        polygons = vector / f"{name}.gpkg" if vector and (vector.is_dir() or not vector.suffix) else vector
        confidence = path.with_suffix(f".confidence{path.suffix}") if extras.confidence else None
        files = {"map": path, "confidence": confidence, "vector": polygons}
        outputs.append({kind: file for kind, file in files.items() if file})
    return outputs


def _write_submission(output: Output, maps: Sequence[Path]) -> None:
    """Grey PNGs of class numbers. The server knows no nodata, and ignores those pixels whatever they hold."""
    with output.writing() as partial, zipfile.ZipFile(partial, "w") as archive:
        for file in maps:
            with Image.open(file) as picture:
                classes, encoded = np.array(picture), io.BytesIO()
            Image.fromarray(classes * (classes != IGNORE)).save(encoded, "PNG")
            archive.writestr(file.name, encoded.getvalue())
        archive.comment = str(output.stamp).encode()
