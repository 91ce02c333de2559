"""Drafting a manifest that works as it stands, or asking what the files leave open."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import shapely

from priorsam.flags import Location
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.files import absolute, is_folder, locked, redact, write_bytes
from priorsam.pipeline.basics.progress import Progress, as_callback, log, silent
from priorsam.pipeline.drafting.classes import DraftClasses
from priorsam.pipeline.drafting.exports import exports_in, from_exports, home_of
from priorsam.pipeline.drafting.pairing import Pairs, pair_labels, with_extras, without_extras
from priorsam.pipeline.drafting.raster_classes import raster_classes
from priorsam.pipeline.drafting.splits import Share, propose_splits
from priorsam.pipeline.drafting.vector_classes import vector_classes
from priorsam.pipeline.drafting.words import BACKGROUND, VOID
from priorsam.pipeline.drafting.writing import manifest_text, path_from
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.labels.points import on_imagery
from priorsam.pipeline.labels.reading import open_labels
from priorsam.pipeline.manifests.manifest import Manifest
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.outputs.vectors import write_features
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import as_data_set, collar_notes, name_clashes, open_source

Areas = Sequence[shapely.Geometry | None]


@command
def draft_manifest(
    images: Location,
    labels: Location | None,
    out: Location,
    *,
    label_field: str | None = None,
    complete: bool | None = None,
    sparse: bool = False,
    nodata: object = None,
    extra: Sequence[Location] = (),
    overwrite: bool = False,
    progress: Progress | bool = silent,
) -> bool:
    """Returns whether the manifest has labels. Areas of interest go into a folder beside `out`.

    `images` is a raster, a folder, or an annotation tool's export. `labels` is a raster, a vector file, an export or
    a folder of one kind. `complete` makes ground with no vector feature background, and `sparse` leaves it unknown.
    """
    if sparse and complete:
        raise PriorsamError("Give --sparse or --complete, not both.")
    path, complete, progress = Path(absolute(out)), False if sparse else complete, as_callback(progress)
    if path.suffix.lower() != ".toml":
        raise PriorsamError(f"{out} must end in .toml.")
    _require_absent(path)
    where = absolute(labels or images)
    exports = exports_in(where)
    source = open_source(home_of(where, exports) if exports and not labels else images, strict=False, nodata=nodata)
    if source.manifest:
        raise PriorsamError(
            f"{source.label} is a manifest already. Give the imagery, or run `priorsam data check` on it."
        )
    layers = list(map(absolute, extra))
    scenes = without_extras(source.scenes, layers)

    classes = DraftClasses()
    if exports:
        scenes, classes = from_exports(
            scenes, exports, where if is_folder(where) else posixpath.dirname(posixpath.dirname(where)), progress
        )
    pairs = pair_labels(scenes, where) if labels and not exports else Pairs(scenes)
    scenes, head = _with_common_settings(as_data_set(with_extras(pairs.scenes, layers)))
    pairs = replace(pairs, scenes=scenes)

    areas: Areas = [None] * len(pairs.labelled)
    if are_vectors := bool(labels and not exports and pairs.are_vectors):
        classes, areas = vector_classes(pairs, label_field, complete, progress)
    elif label_field or complete is not None:
        raise PriorsamError("--label-field, --sparse and --complete are for vector labels, and these are none.")
    elif pairs.layers:
        classes = _mask_classes(pairs.layers)
    elif labels and not exports:
        classes = raster_classes(pairs.files, progress)
    head = {"version": 1, "name": path.stem, "root": ".", "ignore": classes.ignore, **head}
    head |= {key: True for key in ("soft_edges", "sparse") if getattr(classes, key)}

    shares = _shares(pairs, areas, head, classes, progress)
    outputs = [
        None if share.area is None else _claim_area(share, path.with_suffix(".aoi"), overwrite) for share in shares
    ]
    entries = [
        _entry(share, output, path.parent, are_vectors and not classes.sparse)
        for share, output in zip(shares, outputs, strict=True)
    ]
    for share, output in zip(shares, outputs, strict=True):
        if output and not output.done:
            parts = shapely.get_parts(share.area)
            write_features(output, [(parts[shapely.area(parts) > 0], {})], share.scene.imagery.grid)
    with locked(path.parent):
        _require_absent(path)
        write_bytes(str(path), manifest_text(head, classes, entries).encode(), durable=True)
    return bool(pairs.labelled)


def _require_absent(manifest: Path) -> None:
    if manifest.exists():
        raise PriorsamError(f"{manifest} exists, and may hold your edits. Delete it, or choose another --out.")


def _with_common_settings(scenes: list[Scene]) -> tuple[list[Scene], dict[str, Any]]:
    """A collar on some images is fill on all: a chip may hold a sliver of it, or nothing else."""
    raise_all(name_clashes(scenes))
    head: dict[str, Any] = {}
    nodata = scenes[0].nodata
    if nodata is None:
        for note in collar_notes(scenes):
            log.info("%s", note)
        fills = Counter(fill[:1] for scene in scenes if (fill := scene.imagery.fill))
        nodata = next(iter(fills)) if len(fills) == 1 else None
    if nodata is not None:
        values = [int(value) if value.is_integer() else value for value in nodata or ()]
        head["nodata"] = values if values[1:] else values[0] if values else False
    heights = tuple(i for i, layer in enumerate(scenes[0].extras, 1) if layer.is_height)
    head |= {"heights": heights} if scenes[0].extra else {}
    return [replace(scene, nodata=nodata, heights=heights) if head else scene for scene in scenes], head


def _mask_classes(layers: Sequence[str]) -> DraftClasses:
    classes = DraftClasses()
    for layer in layers:
        if not BACKGROUND.match(layer) and not VOID.match(layer):
            classes.add(layer, "has its own masks", layer=layer)
    classes.add_background("whatever no mask covers")
    return classes


def _shares(pairs: Pairs, areas: Areas, head: dict[str, Any], classes: DraftClasses, progress: Progress) -> list[Share]:
    surveyed = [
        (replace(scene, label_field=classes.label_field) if classes.label_field else scene, area)
        for scene, area in zip(pairs.labelled, areas, strict=True)
        if area is None or area.area
    ]
    if surveyed and len(classes.classes) < 2:
        raise PriorsamError(
            f"Labels such as {redact(pairs.files[0])} hold fewer than two classes. Check that they are labels."
        )
    values = {**head, "classes": [keys for keys, _ in classes.classes], "scenes": [{"image": "*"}]}
    if classes.sparse:  # training cross-validates, so it needs no splits
        shares, manifest = (
            [Share(scene, "train", area) for scene, area in surveyed],
            Manifest.parse(values, "The labels"),
        )
        points = [open_labels(scene, manifest).points for scene, _ in surveyed]
        for note in on_imagery([scene for scene, _ in surveyed], points, manifest.classes)[1]:
            log.warning("%s", note)
    elif all(scene.split for scene, _ in surveyed):
        shares = [Share(scene, str(scene.split), area) for scene, area in surveyed]
    else:
        scenes, outlines = zip(*surveyed, strict=True)
        shares = list(propose_splits(scenes, outlines, Manifest.parse(values, "The labels"), progress))
    used = {share.scene.image for share in shares}
    others = [Share(replace(scene, label=None), "predict", None) for scene in pairs.scenes if scene.image not in used]
    if others and shares:
        log.info(
            "%d images have no labels, such as %s. They go in the split `predict`.",
            len(others),
            redact(others[0].scene.image),
        )
    return shares + others


def _claim_area(share: Share, folder: Path, overwrite: bool) -> Output:
    scene = share.scene
    origin = Origin([scene.image, str(scene.label)], (scene.fingerprint, shapely.to_wkb(share.area, hex=True)))
    return Output(folder / share.split / f"{scene.name}.gpkg", origin, "area", overwrite=overwrite)


def _entry(share: Share, area: Output | None, root: Path, needs_area: bool) -> dict[str, Any]:
    scene = share.scene
    entry = {
        "split": share.split,
        "image": path_from(root, scene.image),
        "extra": tuple(path_from(root, file) for file in scene.extra),
        "label": scene.label and path_from(root, scene.label),
        "aoi": path_from(root, str(area.path)) if area else "all" if needs_area and scene.label else None,
        "label_field": scene.label and scene.label_field,
    }
    return {key: value for key, value in entry.items() if value}
