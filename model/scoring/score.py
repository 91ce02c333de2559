"""Scoring finished maps, against a manifest's labels or a sample of checked points."""

from dataclasses import replace
from pathlib import Path

from priorsam.flags import Location, Names
from priorsam.model.scoring.estimates import Estimates
from priorsam.model.scoring.finished import FinishedMaps, Values
from priorsam.model.scoring.report import Report
from priorsam.model.scoring.sample import score_sample
from priorsam.model.scoring.tally import Evaluation, Tally
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.files import absolute, exists, redact
from priorsam.pipeline.basics.progress import Progress, as_callback, silent, track
from priorsam.pipeline.basics.tables import Table
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.outputs.output import Origin
from priorsam.pipeline.scenes.source import open_manifest, open_source, shipped_names
from priorsam.pipeline.vectors.layers import is_vector


@command
def score(
    maps: Location,
    manifest: Location,
    *,
    split: str | None = None,
    root: Location | None = None,
    objects: Names = (),
    values: Values | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    progress: Progress | bool = silent,
) -> Evaluation | Estimates:
    """Score a map or a folder of maps as `evaluate` scores a run. `out` is a folder for the JSON and a report.

    In the manifest's place, a filled-in file from `sample` gives accuracies and areas with intervals.
    """
    files, progress = [scene.image for scene in open_source(maps).scenes], as_callback(progress)
    is_manifest = str(manifest).lower().endswith(".toml") or manifest in shipped_names()
    if not is_manifest and exists(absolute(manifest)) and is_vector(absolute(manifest)):
        if split or root or objects or values or out or len(files) != 1:
            raise PriorsamError(
                "A sample is scored against the one map that it was drawn from, with no flag but --json."
            )
        return score_sample(files[0], absolute(manifest), progress)

    source, contents = open_manifest(manifest, root)
    used = source.split_to_use(split)
    scenes = [replace(scene, resolution=None) for scene in source.labelled(used)]
    report = Report(Path(out), Origin([maps, manifest], part=used), overwrite) if out else None
    finished = FinishedMaps(files, scenes, contents, values)
    tally = Tally(scenes, contents, source.label, finished.classes, objects, progress)
    readers = (finished.reader(*entry) for entry in track(enumerate(scenes), "Scoring scenes", len(scenes), progress))
    result = tally.count(readers, used)
    made_from = [Table("Finished maps", ("what", "where"), [("maps", redact(maps)), ("labels", source.label)])]
    return report.write(result, tally.extremes, made_from) if report else result
