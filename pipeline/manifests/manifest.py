"""The manifest's format: classes, and the patterns that find images and labels."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from priorsam.flags import Names
from priorsam.pipeline.basics.settings import Settings
from priorsam.pipeline.errors import PriorsamError

MAX_CLASSES = 254
IGNORE = 255
"""In labels, a pixel that counts for nothing. In maps, nodata."""

Split = Literal["train", "val", "test", "predict"]


def _colour(value: Any) -> str:
    if isinstance(value, list | tuple) and len(value) == 3 and all(type(c) is int and 0 <= c <= 255 for c in value):
        return "#{:02x}{:02x}{:02x}".format(*value)
    if isinstance(value, str) and (digits := re.fullmatch(r"#?([0-9a-f]{6})|#([0-9a-f]{3})", value.strip().lower())):
        return "#" + (digits[1] or "".join(2 * digit for digit in digits[2]))
    raise ValueError(f'{value!r} is not a colour. Write "#3c1098" or [60, 16, 152]')


def _colour_or_value(value: Any) -> Any:
    return _colour(value) if isinstance(value, list) or str(value).startswith("#") else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def tidy_path(path: str) -> str:
    return path.strip().replace("\\", "/")


def _nodata(value: Any) -> Any:
    """From TOML, or from a flag such as `255,255,255` or `none`."""
    if isinstance(value, str):
        value = _colour(value) if value.startswith("#") else value.strip().lower()
        return (
            False
            if value in ("none", "false")
            else list(bytes.fromhex(value[1:]))
            if "#" in value
            else value.split(",")
        )
    return value if value is None or value is False else _listed(value)


def split_named(word: Any) -> Any:
    """The split that people mean by a word. Other words come back unchanged."""
    found = re.fullmatch(
        r"(train)(?:ing)?|(val)(?:id|idation|idate)?|(test)(?:ing)?|(predict)", str(word).strip().lower()
    )
    return found[found.lastindex or 0] if found else word


Colour = Annotated[str, BeforeValidator(_colour)]
Value = int | float | str
PathText = Annotated[str, AfterValidator(tidy_path)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Nodata = Annotated[tuple[float, ...] | Literal[False] | None, BeforeValidator(_nodata)]
"""Fill that a file does not tag, as one value or one for each band. False for none, and None to look for a collar."""
LAYER = "{layer}"
"""In a label's path, stands for each class's `layer`."""


def value_key(value: object) -> str:
    """1, 1.0 and "1" are one value, since files and manifests disagree about types."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def name_key(name: object) -> str:
    """Names that differ only in case or spaces are one name."""
    return "".join(unicodedata.normalize("NFC", value_key(name)).casefold().split())


class LandClass(Settings):
    name: str = Field(min_length=1)
    color: Colour | None = None
    value: Annotated[tuple[Value, ...], BeforeValidator(_listed)] = ()
    scored: bool = True
    background: bool = False
    layer: str | None = None
    width: float | None = Field(default=None, gt=0)


def numbers_of(names: Names, classes: Sequence[LandClass], flag: str) -> list[int]:
    """The classes that a user names. A name may itself hold commas."""
    numbers = {key: i for i, land in enumerate(classes) for key in (name_key(land.name), land.name)}
    found = []
    for text in [names] if isinstance(names, str) else names:
        words = text.split(",")
        while words:
            runs = ((n, ",".join(words[:n])) for n in range(len(words), 0, -1))
            length, key = next(((n, k) for n, run in runs for k in (run, name_key(run)) if k in numbers), (1, None))
            if key is None and words[0].strip():
                known = ", ".join(land.name for land in classes)
                raise PriorsamError(f"{flag}: there is no class '{words[0].strip()}'. There are {known}.")
            found += [] if key is None else [numbers[key]]
            del words[:length]
    return sorted(set(found))


class GivenNodata(Settings):
    nodata: Nodata = None


class SceneGroup(Settings):
    split: Annotated[Split, BeforeValidator(split_named)] = "train"
    image: Patterns = Field(min_length=1)
    label: Patterns = ()
    eval_label: Patterns = ()
    extra: Patterns = ()
    nodata: Nodata = None
    only: dict[str, Annotated[tuple[int | str, ...], BeforeValidator(_listed)]] = Field(default_factory=dict)
    label_field: str | None = None
    optional: bool = False
    aoi: PathText | tuple[float, float, float, float] | None = None

    @model_validator(mode="after")
    def _only_names_fields(self) -> Self:
        for name in self.only:
            if any(f"{{{name}}}" not in pattern for pattern in self.image):
                raise ValueError(f"`only` names '{name}', but `image` has no {{{name}}}")
        return self


class Manifest(Settings):
    version: Literal[1] = 1
    name: str = ""
    root: PathText = "."
    bands: tuple[Annotated[int, Field(ge=1)], ...] = ()
    resolution: float | None = Field(default=None, gt=0)
    ignore: Annotated[tuple[Annotated[Value, BeforeValidator(_colour_or_value)], ...], BeforeValidator(_listed)] = ()
    nodata: Nodata = None
    heights: Annotated[tuple[Annotated[int, Field(ge=1)], ...], BeforeValidator(_listed)] | None = None
    soft_edges: bool = False
    sparse: bool = False
    priors: dict[str, Any] = Field(default_factory=dict)
    classes: tuple[LandClass, ...] = Field((), max_length=MAX_CLASSES)
    scenes: tuple[SceneGroup, ...] = Field(min_length=1)

    @property
    def background(self) -> int:
        """The number of the class that takes ground with no feature, or `IGNORE`."""
        return next((i for i, land in enumerate(self.classes) if land.background), IGNORE)

    @model_validator(mode="after")
    def _classes_are_distinct(self) -> Self:
        owners = {("", value_key(value)): "`ignore`" for value in self.ignore}
        for land in self.classes:
            if land.background and self.sparse:
                raise ValueError(f"with `sparse`, unlabelled ground is unknown. Take `background` off '{land.name}'")
            claims = [("name", land.name), *((land.layer or "", value_key(value)) for value in land.value)]
            claims += [("", land.color)] if land.color else []
            claims += [("", "background = true")] if land.background else []
            for claim in dict.fromkeys(claims):
                if claim in owners:
                    raise ValueError(f"class '{land.name}' and {owners[claim]} both have {claim[1]}")
                owners[claim] = f"class '{land.name}'"
        return self
