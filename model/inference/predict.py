"""Mapping a raster, a folder or a manifest's split."""

import io
import time
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np
from PIL import Image

from priorsam.flags import Location, Names, PredictFlags
from priorsam.model.inference.delivery import KINDS, Finish, total_areas
from priorsam.model.inference.matching import MatchedScene
from priorsam.model.inference.predictor import MapOptions, Predictor
from priorsam.model.inference.spreading import fulfil, orders_for, provide_priors, seconds_to_map
from priorsam.pipeline.basics.commands import command, with_flags
from priorsam.pipeline.basics.files import absolute
from priorsam.pipeline.basics.progress import Progress, as_callback, log, silent
from priorsam.pipeline.basics.tables import Part, Picture, Shown, Table, duration, to_html
from priorsam.pipeline.drafting.pairing import with_extras, without_extras
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.manifests.manifest import IGNORE, LandClass, numbers_of
from priorsam.pipeline.maps.areas import Areas, Zones
from priorsam.pipeline.outputs.output import Origin, Output, require_distinct
from priorsam.pipeline.outputs.pictures import map_picture
from priorsam.pipeline.outputs.vectors import check_vector_name
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import Source, collar_notes, open_source
from priorsam.pipeline.store.arrays import ScenePriors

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
    min_area: float = 0
    """Square metres. Smaller patches and holes are merged into their neighbours."""
    classes: Names = ()
    """Those that get polygons. By default all."""
    square: Names = ()
    """The classes whose polygons get straight walls."""
    zones: Location | None = None
    """Polygons to measure the classes in, for NAME.zones.csv."""
    zone_field: str | None = None

    def __post_init__(self) -> None:
        for flag, value in (("--simplify", self.simplify), ("--min-area", self.min_area)):
            if not 0 <= value < np.inf:
                raise PriorsamError(f"{flag} is a size, and cannot be {value}.")
        for flag, given in (("--simplify", self.simplify), ("--classes", self.classes), ("--square", self.square)):
            if given and not self.vector:
                raise PriorsamError(f"{flag} applies to polygons. Add --vector, or leave it out.")
        if self.zone_field and not self.zones:
            raise PriorsamError("--zone-field applies to zones. Add --zones, or leave it out.")

    def finish(self, classes: Sequence[LandClass]) -> Finish:
        shown = numbers_of(self.classes, classes, "--classes") or list(range(len(classes)))
        if not set(squared := numbers_of(self.square, classes, "--square")) <= set(shown):
            raise PriorsamError("--square names a class that --classes leaves out. Name it in both.")
        zones = Zones(absolute(self.zones), self.zone_field) if self.zones else None
        return Finish(classes, self.min_area, self.simplify, shown, squared, zones)


class Maps(list[Path], Shown):
    """The maps, with their confidence and polygons. A dry run has none, and has `seconds`."""

    def __init__(self, files: Iterable[Path] = (), maps: Sequence[Path] = (), seconds: float | None = None) -> None:
        super().__init__(files)
        self.maps, self.seconds = maps, seconds

    @command
    def areas(self) -> Areas:
        """Over these maps."""
        return total_areas(self.maps)

    def parts(self) -> list[Part]:
        return list(map(str, self)) if self.seconds is None else [f"About {duration(self.seconds)} on this device."]

    def _repr_html_(self) -> str:
        more: list[Table | Picture] = [self.areas().table(), map_picture(self.maps[0])] if self.maps else []
        return to_html([*self.parts()[:10], *more])


@command
def predict(
    run: Location,
    source: Location,
    out: Location,
    *,
    root: Location | None = None,
    split: str | None = None,
    nodata: object = None,
    extra: Sequence[Location] = (),
    overwrite: bool = False,
    options: MapOptions | None = None,
    extras: Extras | None = None,
    progress: Progress | bool = silent,
    **flags: Unpack[PredictFlags],
) -> Maps:
    """Write maps to `out`: one .tif or .png, a folder, or a .zip for LoveDA's server.

    A manifest's `split` is `test` by default. Maps that this run has already made from the same imagery are skipped.
    """
    started, progress, out = time.perf_counter(), as_callback(progress), Path(out)
    predictor, extras = Predictor(run, (options or MapOptions()).given(flags)), with_flags(extras or Extras(), flags)
    finish, zipped = extras.finish(predictor.record.classes), out.suffix.lower() == ".zip"
    folder = out.with_suffix(".maps") if zipped else out
    scenes = _scenes(open_source(source, root, nodata=nodata), absolute(source), split, folder)
    if layers := list(map(absolute, extra)):
        scenes = with_extras([replace(scene, extra=()) for scene in without_extras(scenes, layers)], layers)
    paths = _paths(scenes, folder, extras, zipped)
    require_distinct(
        (path for each in paths for path in each.values()),
        (file for scene in scenes for file in (scene.image, *scene.extra)),
    )
    submission = _claim_submission(out, source, split, scenes, overwrite) if zipped else None
    if has_totals := not zipped and out.suffix.lower() not in MAP_SUFFIXES:
        finish.totals(folder, overwrite)
    matched = predictor.match(scenes, progress)
    _check([scene.native for scene in matched], paths, finish, zipped)

    def made_with(scene: MatchedScene, kind: str, priors: ScenePriors | None) -> object:
        return predictor.identity(scene, priors), finish.made_with(kind)

    stored = predictor.stored_priors(matched, progress)
    outputs = [
        {
            kind: KINDS.get(kind, Output)(
                path, _origin(scene.native, kind), made_with(scene, kind, priors), overwrite=overwrite
            )
            for kind, path in files.items()
        }
        for scene, files, priors in zip(matched, paths, stored, strict=True)
    ]
    orders = orders_for(predictor, matched, outputs, stored)
    if len(todo := [order for order in orders if not order.is_mapped]) < len(orders):
        log.info("%d of %d maps are done already.", len(orders) - len(todo), len(orders))
    planned, seconds = time.perf_counter() - started, provide_priors(predictor, todo, progress)
    if predictor.options.build.dry_run:
        log.info("%d maps to make, in %d blocks.", len(todo), sum(len(order.lacking(order.share)) for order in todo))
        return Maps(seconds=planned + seconds + seconds_to_map(predictor, todo, finish))

    for order in orders:
        if order.is_mapped and order.share:
            finish.write_sidecars(order.outputs)
        for kind, output in order.outputs.items() if not order.is_mapped else ():
            output.made_with = made_with(order.scene, kind, order.job.priors)
    if waiting := set(fulfil(predictor, todo, finish, progress)):
        log.info("%d maps await the blocks of other shards. The last to finish writes them.", len(waiting))
    whole = [files for files, order in zip(paths, orders, strict=True) if order not in waiting]
    if has_totals and whole:
        finish.write_totals(folder, overwrite)
    if submission and not waiting:
        _write_submission(submission, [files["map"] for files in paths])
        return Maps([out])
    return Maps(
        (path for files in whole for kind, path in files.items() if kind not in KINDS),
        [files["map"] for files in whole],
    )


def _check(scenes: Sequence[Scene], paths: Sequence[dict[str, Path]], finish: Finish, zipped: bool) -> None:
    for note in collar_notes(scenes):
        log.info("%s", note)
    for scene, files in zip(scenes, paths, strict=True):
        grid, label = scene.imagery.grid, scene.imagery.raster.label
        if files["map"].suffix.lower() == ".png" and (grid.wkt or grid.is_placed) and not zipped:
            raise PriorsamError(f"A PNG would lose the georeference of {label}. Write a .tif.")
        if "vector" in files:
            check_vector_name(files["vector"], grid)
        if finish.min_area and grid.pixel_size is None:
            raise PriorsamError(f"--min-area is in square metres, and {label} has no pixel size. Georeference it.")
    if finish.zones and not any(finish.zones.on(scene.imagery)[1] for scene in scenes):
        raise PriorsamError(f"{finish.zones.label} lies wholly outside the imagery. Check its CRS.")


def _origin(scene: Scene, kind: str) -> Origin:
    """Two areas of one image are two sources."""
    if isinstance(scene.aoi, tuple):
        return Origin([scene.image], scene.fingerprint, (kind, scene.aoi))
    files = [scene.image] if scene.area is None else [scene.image, str(scene.aoi)]
    return Origin(files, (scene.fingerprint, scene.area_identity), kind)


def _scenes(source: Source, location: str, split: str | None, out: Path) -> list[Scene]:
    if source.manifest:
        return source.split(source.split_to_use(split))
    if split:
        raise PriorsamError(f"{source.label} is no manifest, so it has no splits. Leave out --split.")
    if absolute(out) == location:
        raise PriorsamError(f"{out} is the imagery itself, and priorsam did not write it. Write the maps elsewhere.")
    # Earlier maps in a folder below the source are not imagery.
    maps = absolute(out) + "/"
    return [scene for scene in source.scenes if location.startswith(maps) or not scene.image.startswith(maps)]


def _paths(scenes: Sequence[Scene], out: Path, extras: Extras, zipped: bool) -> list[dict[str, Path]]:
    png = extras.png or zipped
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
        if not zipped:
            files |= {"legend": Path(f"{path}.aux.xml"), "areas": path.with_suffix(".areas.csv")}
            files |= {"zones": path.with_suffix(".zones.csv")} if extras.zones else {}
        outputs.append({kind: file for kind, file in files.items() if file})
    return outputs


def _claim_submission(
    out: Path, source: Location, split: str | None, scenes: Sequence[Scene], overwrite: bool
) -> Output:
    repeated = [name for name, count in Counter(Path(scene.name).name for scene in scenes).items() if count > 1]
    raise_all([f"Two scenes are called '{name}', and a submission has no folders." for name in repeated])
    return Output(out, Origin([source], part=split or "test"), overwrite=overwrite)


def _write_submission(output: Output, maps: Sequence[Path]) -> None:
    """Grey PNGs of class numbers. The server knows no nodata, and ignores those pixels whatever they hold."""
    with output.writing() as partial, zipfile.ZipFile(partial, "w") as archive:
        for file in maps:
            with Image.open(file) as picture:
                classes, encoded = np.array(picture), io.BytesIO()
            Image.fromarray(classes * (classes != IGNORE)).save(encoded, "PNG")
            archive.writestr(file.name, encoded.getvalue())
        archive.comment = str(output.stamp).encode()
