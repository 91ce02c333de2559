"""Scoring a run on whole scenes, through the path that writes maps."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from priorsam.flags import Location, MapFlags, Names
from priorsam.model.inference.matching import MatchedScene
from priorsam.model.inference.predictor import MapOptions, Predictor
from priorsam.model.run import Run
from priorsam.model.scoring.report import Report
from priorsam.model.scoring.tally import Evaluation, ReadMap, Tally
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.files import absolute, digest
from priorsam.pipeline.basics.progress import Progress, as_callback, log, silent, track
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.labels.points import spoken
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.outputs.output import Origin
from priorsam.pipeline.outputs.rasters import Draft
from priorsam.pipeline.outputs.stamps import read_stamp
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.scenes.ground import require_unseen
from priorsam.pipeline.scenes.source import open_manifest

BY_CHANCE = 0.05  # the share of random points that may fall on a clicked pixel


@command
def evaluate(
    run: Location,
    manifest: Location,
    *,
    split: str | None = None,
    root: Location | None = None,
    objects: Names = (),
    out: Location | None = None,
    overwrite: bool = False,
    options: MapOptions | None = None,
    progress: Progress | bool = silent,
    **flags: Unpack[MapFlags],
) -> Evaluation:
    """Score a run on a split, `test` by default. The JSON and a report go into `out`, or under RUN/evaluation."""
    predictor, progress = Predictor(run, options, **flags), as_callback(progress)
    source, contents = open_manifest(manifest, root)
    scenes = source.labelled(used := source.split_to_use(split))
    origin = Origin([run, manifest], (predictor.weights.identity, [scene.fingerprint for scene in scenes]), used)
    folder = Path(out) if out else _own_folder(predictor.run, manifest, used, origin)
    report = Report(folder, origin, overwrite) if folder else None
    matched = predictor.match(scenes, progress)
    natives = [scene.native for scene in matched]
    tally = Tally(natives, contents, source.label, predictor.record.classes, objects, progress)
    if contents.sparse and predictor.record.clicks:
        _require_other_points(tally, matched, predictor, split)
    else:
        require_unseen(
            [scene if split else replace(scene, split="test") for scene in natives], predictor.record.seen, run
        )
    has_priors = bool(predictor.record.priors) and predictor.options.use_priors
    result = tally.count(_maps(predictor, matched, progress), used, predictor.options.tta, has_priors)
    result = replace(result, weights=predictor.weights.identity)
    return report.write(result, tally.extremes, predictor.run.parts()) if report else result


def _own_folder(run: Run, manifest: Location, split: str, origin: Origin) -> Path | None:
    """Two manifests may have one name. A run that cannot be written to gets no report."""
    folder = run.folder / "evaluation" / f"{Path(manifest).stem}-{split}"
    if (found := read_stamp(folder / "report.html")) and not origin.is_that_of(found[0], folder):
        folder = folder.with_name(f"{folder.name}-{digest([absolute(manifest)])[:6]}")
    return folder if os.access(run.folder, os.W_OK) else None


def _require_other_points(
    tally: Tally, scenes: Sequence[MatchedScene], predictor: Predictor, split: str | None
) -> None:
    """Reference points may lie on the imagery that was clicked, but a click would only score itself."""
    shared = []
    for scene, points in zip(scenes, tally.points, strict=True):
        places = points.places * scene.working.imagery.grid.shape / scene.native.imagery.grid.shape
        clicked = {click[:2] for click in predictor.record.clicks.get(scene.key, ())}
        shared += [
            n for n, pixel in zip(points.names, places.astype(int).tolist(), strict=True) if tuple(pixel) in clicked
        ]
    fault = (
        shared
        and f"{predictor.run.folder} was trained on {len(shared):,} of these points, such as {spoken(shared[0])}."
    )
    if split != "train" and len(shared) > BY_CHANCE * sum(len(points.names) for points in tally.points):
        raise PriorsamError(f"{fault} Score on other points: `priorsam sample` draws some.")
    if shared:
        log.warning("%s", fault)


def _maps(predictor: Predictor, scenes: Sequence[MatchedScene], progress: Progress) -> Iterator[ReadMap]:
    work = zip(scenes, predictor.priors(scenes, progress), strict=True)
    for scene, priors in track(work, "Scoring scenes", len(scenes), progress):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with Draft(Path(folder, "map.tif"), scene.native.imagery.grid, "uint8", IGNORE, None) as draft:
                for window, (classes, _) in predictor.pieces(scene, priors, progress):
                    draft.write(window, classes)
            yield Raster(draft.path.as_posix()).band
