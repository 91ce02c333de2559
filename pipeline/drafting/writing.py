"""A draft as commented TOML."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from priorsam.pipeline.basics.files import is_remote, redact
from priorsam.pipeline.drafting.classes import DraftClasses
from priorsam.pipeline.manifests.manifest import LAYER
from priorsam.pipeline.rasters.stacks import BAND, LIST

_PATHS = ("image", "label", "aoi", "extra")
_COMMENTS = {
    "root": "paths start here, from this file",
    "ignore": "label colours or values that count for nothing",
    "nodata": "fill that the files do not tag. Write false if it is ground",
    "heights": "which of the `extra` layers are heights",
    "soft_edges": "odd values at the edges of classes go to the nearest class",
    "sparse": "ground with no label is unknown, and new classes in the labels are taken up",
    "aoi": "where the labels are taken to be complete. Check it in a GIS",
}


def manifest_text(head: Mapping[str, Any], classes: DraftClasses, entries: Sequence[dict[str, Any]]) -> str:
    lines = ["# Drafted by `priorsam data init`. Edit it, then run `priorsam data check` on it.", *_keys(head)]
    lines.append("# resolution = 0.1  # metres a pixel, to resample every scene to")
    for keys, comment in classes.classes:
        lines += ["", f"[[classes]]  # {comment}", *_keys(keys)]
    for table in _scene_tables(entries):
        lines += ["", "[[scenes]]", *_keys(table)]
    return "\n".join([*lines, ""])


def path_from(root: Path, file: str) -> str:
    return redact(file) if is_remote(file) else Path(os.path.relpath(file, root)).as_posix()


def _scene_tables(entries: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Scenes whose paths differ in only one part of the name share a table."""
    tables = defaultdict(list)
    for entry, part in zip(entries, _distinct_parts([entry["image"] for entry in entries]), strict=True):
        paths = [path for key in _PATHS for path in _listed(entry.get(key, ()))]
        is_plain = part.strip() and not any(map(_has_pattern_signs, paths))
        pattern = {
            key: _with_field(value, part) if key in _PATHS and is_plain else value for key, value in entry.items()
        }
        tables[tuple(pattern.items())].append((entry, part))
    order = ["train", "val", "test", "predict"]
    for shared, members in sorted(tables.items(), key=lambda table: order.index(str(dict(table[0])["split"]))):
        if len(members) > 1 and "{name}" in dict(shared)["image"]:
            yield dict(shared) | {"only": {"name": [part for _, part in members]}}
        else:
            yield from (entry for entry, _ in members)


def _has_pattern_signs(path: str) -> bool:
    """Such a name is found only where the manifest spells it out."""
    rest = LIST.sub(lambda listed: "" if all(map(BAND.fullmatch, listed[1].split(","))) else listed[0], path)
    return bool(re.search(r"[{}*\\]|^\s|\s$", rest.replace(LAYER, "")))


def _distinct_parts(files: Sequence[str]) -> list[str]:
    """File names without the words that all of them begin or end with."""
    names = [
        re.findall(r"\d+|[^\W\d_]+|.", PurePosixPath(LIST.split(file)[0] + ".x" * bool(LIST.search(file))).stem)
        for file in files
    ]
    shortest = max(1, min(map(len, names)))
    start = min(_shared_start(names), shortest - 1)
    end = min(_shared_start([name[::-1] for name in names]), shortest - 1 - start)
    return ["".join(name[start : len(name) - end]) for name in names]


def _shared_start(sequences: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def _with_field(path: str | tuple[str, ...], part: str) -> str | tuple[str, ...]:
    if isinstance(path, tuple):
        return tuple(str(_with_field(each, part)) for each in path)
    start, end = path.rfind("/") + 1, path.rfind(".")
    visible = re.sub(r"\{[^{}]*\}", lambda braces: "\0" * len(braces[0]), path)
    return path if (at := visible.rfind(part, start, end)) < 0 else f"{path[:at]}{{name}}{path[at + len(part) :]}"


def _listed(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _keys(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        yield f"{key} = {_toml(value)}" + (f"  # {_COMMENTS[key]}" if key in _COMMENTS and value != "all" else "")


def _toml(value: Any) -> str:
    """JSON's values are TOML's too. Control characters go by number, since manifests read `\\n` as part of a path."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    numbers = {"b": "u0008", "t": "u0009", "n": "u000a", "f": "u000c", "r": "u000d"}
    return re.sub(
        r"\\(.)", lambda escape: "\\" + numbers.get(escape[1], escape[1]), json.dumps(value, ensure_ascii=False)
    )
