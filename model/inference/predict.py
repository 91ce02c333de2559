"""Mapping a raster, a folder or a manifest's split."""

import io
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from priorsam.model.inference.maps import MapFiles, write_map
from priorsam.model.inference.predictor import MapOptions, Predictor
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.files import Location, absolute, replacing
from priorsam.pipeline.outputs import claim, claim_all, stamp
from priorsam.pipeline.progress import Progress, log, silent, track
from priorsam.pipeline.scenes.manifest import IGNORE
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import open_source
from priorsam.pipeline.scenes.vectors import check_vector_name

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


def predict(
    run: Location,
    source: Location,
    out: Location,
    *,
    root: Location | None = None,
    split: str = "test",
    options: MapOptions | None = None,
    extras: Extras | None = None,
    progress: Progress = silent,
) -> list[Path]:
    """Write maps to `out`: one .tif or .png, a folder, or a .zip for LoveDA's server. Returns the files.

    Maps that this run has already made from the same imagery are skipped.
    """
    predictor, out, extras = Predictor(run, options), Path(out), extras or Extras()
    zipped = out.suffix.lower() == ".zip"
    maps = out.with_suffix(".maps") if zipped else out
    scenes = _scenes(source, root, split, maps)
    if zipped:
        claim(out)
        repeated = [name for name, count in Counter(Path(scene.name).name for scene in scenes).items() if count > 1]
        raise_all([f"Two scenes are called '{name}', and a submission has no folders." for name in repeated])
    outputs = _outputs(scenes, maps, extras, png=extras.png or zipped)
    matched = predictor.match(scenes, progress)

    todo = []
    for scene, files in zip(matched, outputs, strict=True):
        grid, area, how = scene.native.imagery.grid, scene.native.area, predictor.options
        if files.map.suffix.lower() == ".png" and (grid.wkt or not grid.affine.is_identity) and not zipped:
            raise PriorsamError(
                f"A PNG would lose the georeference of {scene.native.imagery.raster.label}. Write a .tif."
            )
        aoi = None if area is None else shapely.to_wkt(area.geometries).tolist()
        made_from = stamp(
            predictor.identity, scene.native.fingerprint, aoi, how.use_priors, how.tta, how.overlap, extras.simplify
        )
        if not claim_all(files.paths, made_from):
            todo.append((scene, files, made_from))
    if len(todo) < len(scenes):
        log.info("%d of %d maps are done already.", len(scenes) - len(todo), len(scenes))

    priors = predictor.priors([scene for scene, _, _ in todo], progress)
    for (scene, files, made_from), found in track(
        zip(todo, priors, strict=True), "Mapping scenes", len(todo), progress
    ):
        strips = predictor.strips(scene, found, progress)
        write_map(strips, scene.native.imagery.grid, predictor.record.classes, files, made_from, extras.simplify)
    if zipped:
        _write_submission(out, [files.map for files in outputs])
        return [out]
    return [path for files in outputs for path in files.paths]


def _scenes(location: Location, root: Location | None, split: str, out: Path) -> list[Scene]:
    source = open_source(location, root)
    if source.manifest:
        if not (scenes := source.split(split)):
            raise PriorsamError(f"{source.label} has no {split} scenes. Choose a --split that it has.")
        return scenes
    if absolute(out) == absolute(location):
        raise PriorsamError(f"{out} is the imagery itself, and priorsam did not write it. Write the maps elsewhere.")
    # Earlier maps in a folder below the source are not imagery.
    maps = absolute(out) + "/"
    return [scene for scene in source.scenes if absolute(location).startswith(maps) or not scene.image.startswith(maps)]


def _outputs(scenes: Sequence[Scene], out: Path, extras: Extras, png: bool) -> list[MapFiles]:
    one_map, vector = out.suffix.lower() in MAP_SUFFIXES, Path(extras.vector) if extras.vector else None
    if not one_map and (
        out.is_file() or (out.suffix.lower() in (".jpg", ".jpeg", ".gpkg", ".geojson") and not out.is_dir())
    ):
        raise PriorsamError(f"{out} is not a .tif, a .png, a .zip or a folder.")
    for path, is_file in ((out, one_map), (vector, vector and vector.suffix and not vector.is_dir())):
        if is_file and len(scenes) > 1:
            raise PriorsamError(f"{path} can hold one scene, and there are {len(scenes)}. Give a folder.")
    outputs, uses = [], Counter[str]()
    for scene in scenes:
        uses[scene.name] += 1  # one image may be listed with several areas
        name = scene.name if uses[scene.name] == 1 else f"{scene.name}-{uses[scene.name]}"
        path = out if one_map else out / f"{name}.{'png' if png else 'tif'}"
        polygons = vector / f"{name}.gpkg" if vector and (vector.is_dir() or not vector.suffix) else vector
        if polygons:
            check_vector_name(polygons)
        outputs.append(
            MapFiles(path, path.with_suffix(f".confidence{path.suffix}") if extras.confidence else None, polygons)
        )
    return outputs


def _write_submission(path: Path, maps: Sequence[Path]) -> None:
    """Grey PNGs of class numbers. The server knows no nodata, and ignores those pixels whatever they hold."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for file in maps:
            with Image.open(file) as picture:
                classes, encoded = np.array(picture), io.BytesIO()
            Image.fromarray(classes * (classes != IGNORE)).save(encoded, "PNG")
            archive.writestr(file.name, encoded.getvalue())
        archive.comment = stamp().encode()
