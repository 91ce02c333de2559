"""Typed settings that are checked when they are made, with errors that name the key."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from priorsam.pipeline.basics.files import read_text
from priorsam.pipeline.errors import PriorsamError

_AS_TYPED = re.compile(
    r"""
    (?P<basic> "(?:[^"\\\n]|\\.)*" ) | '[^'\n]*' | \#.*
    | "(?P<folder> [^"\n]* )\\" | [\u201c\u201d\u201e](?P<curly> .*? )[\u201c\u201d]
    | (?P<truth> \b(?i:true|false)\b ) | (?P<space> [^\S\n] )
    """,
    re.VERBOSE,
)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: object) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = "; ".join(dict.fromkeys(_explain(fault) for fault in error.errors()))
            raise PriorsamError(f"{origin}: {faults}.") from error


def read_toml(location: str) -> dict[str, Any]:
    try:
        return tomllib.loads(_AS_TYPED.sub(_as_meant, re.sub(r"\r\n?", "\n", read_text(location))))
    except tomllib.TOMLDecodeError as error:
        raise PriorsamError(f"{location} is not valid TOML: {error}.") from error


def _as_meant(token: re.Match[str]) -> str:
    r"""In "images\tile.tif" people mean a Windows path, where TOML would read a tab. Word processors curl quotes."""
    match token.lastgroup:
        case "basic" | "folder" | "curly" as kind:
            text = token[kind][1:-1] if kind == "basic" else token[kind]
            return '"' + re.sub(r'(\\[\\"]|\\u[0-9a-fA-F]{4})|\\', lambda escape: escape[1] or "\\\\", text) + '"'
        case "truth":
            return token[0].lower()
        case "space":
            return " "
    return token[0]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The settings that differ, as `tile 512, not 1024`. Empty if there are none."""
    changed = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return "; ".join(f"{key} {old.get(key)}, not {new.get(key)}" for key in changed)


def _explain(fault: Mapping[str, Any]) -> str:
    place = [f"number {part + 1}" if isinstance(part, int) else part for part in fault["loc"]]
    if fault["type"] in ("extra_forbidden", "missing"):
        what = f"{'missing' if fault['type'] == 'missing' else 'unknown'} key '{place.pop()}'"
        return f"{what} in {' '.join(place)}" if place else what
    message = fault["msg"].removeprefix("Value error, ")
    return f"{' '.join(place)}: {message}" if place else message
