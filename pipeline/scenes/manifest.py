"""The manifest's format: classes, and the patterns that find images and labels."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from priorsam.pipeline.settings import Settings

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


Colour = Annotated[str, BeforeValidator(_colour)]
Value = int | float | str
PathText = Annotated[str, AfterValidator(lambda path: path.strip().replace("\\", "/"))]
Patterns = Annotated[tuple[PathText, ...], BeforeValidator(_listed)]


def value_key(value: object) -> str:
    """1, 1.0 and "1" are one value, since files and manifests disagree about types."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


class LandClass(Settings):
    name: str = Field(min_length=1)
    color: Colour | None = None
    value: Annotated[tuple[Value, ...], BeforeValidator(_listed)] = ()
    scored: bool = True
    background: bool = False
    layer: str | None = None
    width: float | None = Field(default=None, gt=0)


class SceneGroup(Settings):
    split: Split = "train"
    image: Patterns = Field(min_length=1)
    label: Patterns = ()
    eval_label: Patterns = ()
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
    priors: dict[str, Any] = Field(default_factory=dict)
    classes: tuple[LandClass, ...] = Field((), max_length=MAX_CLASSES)
    scenes: tuple[SceneGroup, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _classes_are_distinct(self) -> Self:
        owners = {("", value_key(value)): "`ignore`" for value in self.ignore}
        for land in self.classes:
            claims = [("name", land.name), *((land.layer or "", value_key(value)) for value in land.value)]
            claims += [("", land.color)] if land.color else []
            claims += [("", "background = true")] if land.background else []
            for claim in dict.fromkeys(claims):
                if claim in owners:
                    raise ValueError(f"class '{land.name}' and {owners[claim]} both have {claim[1]}")
                owners[claim] = f"class '{land.name}'"
        return self
