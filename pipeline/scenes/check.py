"""Everything that is wrong with a manifest's data, in one pass."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from priorsam.flags import Location
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.files import redact
from priorsam.pipeline.basics.progress import Progress, as_callback, silent, track
from priorsam.pipeline.basics.tables import Part, Picture, Shown, Table, percent
from priorsam.pipeline.errors import attempt_all
from priorsam.pipeline.labels.points import on_imagery
from priorsam.pipeline.labels.reading import Labels, count_classes, open_labels, stray_labels
from priorsam.pipeline.manifests.manifest import IGNORE, Manifest
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.outputs.pictures import claim_picture, class_palette, emboldened, save_panels, scene_picture
from priorsam.pipeline.scenes.bands import network_bands, sam_bands, usual_dtype
from priorsam.pipeline.scenes.ground import Ground, ground_of, leaks
from priorsam.pipeline.scenes.levels import common_levels
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import Source, collar_notes, open_manifest
from priorsam.pipeline.store.settings import PriorSettings

SHEET_SCENES, SHEET_COLUMNS = 12, 4


@dataclass(frozen=True)
class SplitSummary:
    scenes: int
    pixels: dict[str, int]
    """By class name."""
    ignored: int


@dataclass(frozen=True)
class DataReport(Shown):
    splits: dict[str, SplitSummary]
    faults: list[str]
    sheet: Path | None
    notes: list[str]
    """What is no fault, and may surprise."""
    sparse: bool = False

    def parts(self) -> list[Part]:
        splits = self.splits.values()
        totals = [sum(split.pixels.values()) + split.ignored for split in splits]
        counts = {name: [split.pixels[name] for split in splits] for name in next((s.pixels for s in splits), {})}
        rows: list[tuple[str, ...]] = [
            (
                name,
                *(
                    f"{n:,}" if self.sparse else percent(n / total if total else None)
                    for n, total in zip(row, totals, strict=True)
                ),
            )
            for name, row in (*counts.items(), ("(ignored)", [split.ignored for split in splits]))
        ]
        rows += [
            ("(scenes)", *(f"{split.scenes:,}" for split in splits)),
            ("(megapixels)", *(f"{total / 1e6:,.1f}" for total in totals)),
        ]
        return [
            Table("Labelled pixels" if self.sparse else "Shares of the pixels", ("class", *self.splits), rows),
            *([f"Contact sheet: {self.sheet}"] if self.sheet else []),
            *(f"Note: {note}" for note in self.notes),
            *([f"Fault: {fault}" for fault in self.faults] or ["No faults."]),
        ]

    def pictures(self) -> list[Picture]:
        return [Picture.read(self.sheet)] if self.sheet else []


@command
def check_data(
    manifest: Location,
    *,
    root: Location | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    progress: Progress | bool = silent,
) -> DataReport:
    """Read every image and label. `out` is a PNG to draw labels over images in."""
    progress = as_callback(progress)
    picture = claim_picture(out, Origin([manifest], part="check"), overwrite) if out else None
    source, contents = open_manifest(manifest, root, strict=False)
    faults = [*source.image_faults, *(message for _, message in source.label_faults)]
    priors = attempt_all(
        lambda values: PriorSettings.parse(values, f"{source.label} [priors]"), [contents.priors], faults
    )
    dtype = usual_dtype(attempt_all(lambda scene: scene.imagery, source.scenes, faults))
    readable: list[Scene] = []
    bands: list[list[int]] = []
    labelled: list[tuple[Scene, Labels, np.ndarray]] = []

    def read_image(scene: Scene) -> Ground:
        scene.imagery.raster.check_whole()
        sam_bands(scene.imagery, priors[0].bands if priors else None)
        own = network_bands([(readable or [scene])[0], scene], contents.bands, dtype)[1]
        ground = ground_of(scene)
        readable.append(scene)
        bands.append(own)
        return ground

    def read_labels(entry: tuple[Scene, str]) -> Labels:
        scene, location = entry
        labels = open_labels(scene, contents, location)
        counts = count_classes(scene, labels)
        if location == scene.label:
            labelled.append((scene, labels, counts))
        return labels

    grounds = attempt_all(read_image, track(source.scenes, "Reading images", len(source.scenes), progress), faults)
    files = [(scene, file) for scene in readable for file in dict.fromkeys((scene.label, scene.eval_label)) if file]
    strays = stray_labels(attempt_all(read_labels, track(files, "Reading labels", len(files), progress), faults))
    faults += strays + leaks(grounds)
    points = [scene for scene, *_ in labelled], [labels.points for _, labels, _ in labelled]
    lost = attempt_all(lambda both: on_imagery(both[0], both[1], contents.classes)[1], [points], faults)
    faults += [
        fault
        for _, odd in attempt_all(lambda scenes: common_levels(scenes, bands), [readable], faults)
        for fault in odd
    ]

    splits = {}
    for split in dict.fromkeys(str(scene.split) for scene in source.scenes):
        counts = sum((counts for scene, _, counts in labelled if scene.split == split), np.zeros(256, np.int64))
        pixels = {land.name: int(count) for land, count in zip(contents.classes, counts, strict=False)}
        splits[split] = SplitSummary(len(source.split(split)), pixels, int(counts[IGNORE]))
    if not faults:
        empty = [split for split, summary in splits.items() if split != "predict" and not any(summary.pixels.values())]
        faults += [f"{source.label} has no labelled pixel in its {split} split." for split in empty]
    notes = [
        *collar_notes(readable),
        *next(iter(lost), []),
        *_notes(source, splits, [labels for _, labels, _ in labelled]),
    ]
    if picture and labelled:
        _draw_sheet(picture, labelled, contents)
    sheet = picture.path if picture and labelled else None
    return DataReport(splits, list(dict.fromkeys(faults)), sheet, notes, contents.sparse)


def _notes(source: Source, splits: dict[str, SplitSummary], labels: list[Labels]) -> list[str]:
    left_out: dict[str, set[object]] = defaultdict(set)
    for each in labels:
        for reason, features in each.left_out.items():
            left_out[reason] |= features
    notes = [f"{len(features):,} features {reason}." for reason, features in left_out.items() if features]
    if files := source.unpaired:
        notes.append(
            f"{len(files):,} unpaired files match a pattern and belong to no scene, such as {redact(files[0])}."
        )
    if bare := [scene for scene in source.scenes if not scene.label]:
        notes.append(f"{len(bare):,} images have no label, such as {redact(bare[0].image)}.")
    for split, summary in splits.items():
        if any(summary.pixels.values()) and (absent := [name for name, count in summary.pixels.items() if not count]):
            notes.append(f"The {split} split has no pixel of {', '.join(map(repr, absent))}.")
    return notes


def _draw_sheet(output: Output, labelled: list[tuple[Scene, Labels, np.ndarray]], manifest: Manifest) -> None:
    palette, panels, tint = class_palette(manifest.classes), [], 1 if manifest.sparse else 0.45
    for i in np.unique(np.linspace(0, len(labelled) - 1, SHEET_SCENES).round().astype(int)):
        scene, labels, _ = labelled[i]
        window, picture = scene_picture(scene)
        classes = emboldened(labels.read(window)) if manifest.sparse else labels.read(window)
        tinted = (classes != IGNORE) & scene.valid(window)
        picture[tinted] = (1 - tint) * picture[tinted] + tint * palette[classes[tinted]]
        panels.append((f"{scene.name} ({scene.split})", picture))
    save_panels(output, panels, min(SHEET_COLUMNS, len(panels)), manifest.classes)
