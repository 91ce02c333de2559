"""Writing a commented manifest that works as it stands."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import shapely

from priorsam.pipeline.drafting.classes import DraftClasses, raster_classes, vector_classes
from priorsam.pipeline.drafting.pairing import distinct_parts, pair_files
from priorsam.pipeline.drafting.splits import CUTS, Share, propose_splits
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import Location, absolute, exists, is_folder, is_remote, locked, redact, write_bytes
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.outputs.vectors import write_polygons
from priorsam.pipeline.progress import Progress, log, silent
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import RASTER_SUFFIXES, files_in, open_source, with_sharing
from priorsam.pipeline.scenes.vectors import VECTOR_SUFFIXES, is_vector


def draft_manifest(
    images: Location, labels: Location | None, out: Location, *, overwrite: bool = False, progress: Progress = silent
) -> None:
    """`images` is a raster or a folder. `labels` is a raster, a vector file or a folder of either.

    Areas of interest go into a folder beside `out`.
    """
    path = Path(absolute(out))
    areas = path.with_suffix(".aoi")
    if path.suffix.lower() != ".toml":
        raise PriorsamError(f"{out} must end in .toml.")
    _require_absent(path)
    scenes = with_sharing(_paired(open_source(images).scenes, absolute(labels) if labels else None))
    labelled = [scene for scene in scenes if scene.label]
    kinds = {is_vector(str(scene.label)) for scene in labelled}
    if len(kinds) > 1:
        raise PriorsamError(f"{labels} holds both raster and vector labels. Give a folder of one kind.")
    files = list(dict.fromkeys(str(scene.label) for scene in labelled))
    classes = vector_classes(labelled) if True in kinds else raster_classes(files, progress)
    shares = [
        share for share in (propose_splits(labelled) if labelled else ()) if share.area is None or share.area.area
    ]
    shares += [Share(scene, "predict", None) for scene in scenes if not scene.label]

    outputs = [None if share.area is None else _claim_area(share, areas, overwrite) for share in shares]
    entries = [
        _entry(share, area, path.parent, classes.label_field) for share, area in zip(shares, outputs, strict=True)
    ]
    lines = [
        *_header(path.stem, classes),
        *_scene_tables(entries, distinct_parts([share.scene.image for share in shares])),
    ]
    for share, output in zip(shares, outputs, strict=True):
        if output and not output.done:
            parts = shapely.get_parts(share.area)
            write_polygons(output, parts[shapely.area(parts) > 0], {}, share.scene.imagery.grid)
    with locked(path.parent):
        _require_absent(path)
        write_bytes(str(path), "\n".join([*lines, ""]).encode(), durable=True)


def _require_absent(manifest: Path) -> None:
    if manifest.exists():
        raise PriorsamError(f"{manifest} exists, and may hold your edits. Delete it, or choose another --out.")


def _claim_area(share: Share, areas: Path, overwrite: bool) -> Output:
    scene = share.scene
    origin = Origin([scene.image, str(scene.label)], (scene.fingerprint, shapely.to_wkb(share.area, hex=True)))
    return Output(areas / share.split / f"{scene.name}.gpkg", origin, "area", overwrite=overwrite)


def _paired(scenes: Sequence[Scene], labels: str | None) -> list[Scene]:
    if labels is None:
        return list(scenes)
    if not exists(labels):
        raise PriorsamError(f"{redact(labels)} does not exist.")
    if not is_folder(labels):
        return [replace(scene, label=labels) for scene in scenes if scene.image != labels]
    # One folder may lie inside the other, or be the other.
    images = {scene.image for scene in scenes}
    inside = {image for image in images if image.startswith(labels + "/")}
    images -= inside if inside != images else set()
    files = [file for file in files_in(labels, RASTER_SUFFIXES + VECTOR_SUFFIXES) if file not in images]
    pairs = pair_files(sorted(images), files) if files else {}
    if not pairs:
        raise PriorsamError(
            f"No file in {redact(labels)} is named like an image. Give images and labels in two folders, named alike."
        )
    if unpaired := sorted(images - pairs.keys()):
        log.info(
            "%d images have no label, such as %s. They go in the split `predict`.", len(unpaired), redact(unpaired[0])
        )
    if unused := sorted(set(files) - set(pairs.values())):
        log.info("%d labels have no image, such as %s.", len(unused), redact(unused[0]))
    return [replace(scene, label=pairs.get(scene.image)) for scene in scenes if scene.image in images]


def _entry(share: Share, area: Output | None, root: Path, label_field: str | None) -> dict[str, str]:
    scene, aoi = share.scene, area.path if area else None
    files = {key: str(file) for key, file in (("image", scene.image), ("label", scene.label), ("aoi", aoi)) if file}
    relative = {
        key: redact(file) if is_remote(file) else Path(os.path.relpath(file, root)).as_posix()
        for key, file in files.items()
    }
    return {"split": share.split, **relative, **({"label_field": label_field} if label_field and scene.label else {})}


def _header(name: str, classes: DraftClasses) -> Iterator[str]:
    yield "# Drafted by `priorsam data init`. Edit it, then run `priorsam data check` on it."
    yield from ("version = 1", f"name = {_toml(name)}", 'root = "."  # paths start here, from this file')
    yield f"ignore = {_toml(classes.ignore)}  # label colours or values that count for nothing"
    yield "# resolution = 0.1  # metres a pixel, to resample every scene to"
    for keys, comment in classes.classes:
        yield from ("", f"[[classes]]  # {comment}", *(f"{key} = {_toml(value)}" for key, value in keys.items()))


def _scene_tables(entries: Sequence[dict[str, str]], parts: Sequence[str]) -> Iterator[str]:
    """Scenes whose paths differ in only one part of the name share a table."""
    tables = defaultdict(list)
    for entry, part in zip(entries, parts, strict=True):
        pattern = {
            key: _with_field(value, part) if key in ("image", "label", "aoi") else value for key, value in entry.items()
        }
        tables[tuple(pattern.items())].append((entry, part))
    order = [*CUTS, "predict"]
    for shared, members in sorted(tables.items(), key=lambda table: order.index(table[0][0][1])):
        keys = dict(shared) if len(members) > 1 else members[0][0]
        yield from ("", "[[scenes]]")
        for key, value in keys.items():
            yield f"{key} = {_toml(value)}" + (
                "  # where the labels are taken to be complete. Check it in a GIS" if key == "aoi" else ""
            )
        if len(members) > 1:
            yield f"only = {{ name = {_toml([part for _, part in members])} }}"


def _with_field(path: str, part: str) -> str:
    stem = Path(path).stem
    before, found, after = stem.rpartition(part)
    return f"{path[: path.rfind('/') + 1]}{before}{{name}}{after}{Path(path).suffix}" if found else path


def _toml(value: Any) -> str:
    """JSON's values are TOML's too. Control characters go by number, since manifests read `\\n` as part of a path."""
    numbers = {"b": "u0008", "t": "u0009", "n": "u000a", "f": "u000c", "r": "u000d"}
    return re.sub(
        r"\\(.)", lambda escape: "\\" + numbers.get(escape[1], escape[1]), json.dumps(value, ensure_ascii=False)
    )
