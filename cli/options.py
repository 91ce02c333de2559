"""Arguments that several commands share, and options made from the functions' own keywords."""

from collections.abc import Callable, Iterator
from inspect import Parameter, signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from typer import Argument, Option

Source = Annotated[str, Argument(help="A raster, a folder, a manifest, or a built-in manifest's name.")]
Manifest = Annotated[str, Argument(help="A manifest, or a built-in manifest's name.")]
Store = Annotated[str, Argument(help="A prior store.")]
Run = Annotated[Path, Argument(help="A run folder from `priorsam train`.")]

Root = Annotated[str | None, Option(metavar="DIR", help="Where the manifest's files are.")]
Nodata = Annotated[
    str | None,
    Option(metavar="VALUE", help="Fill that the files do not tag: 255, 0,255,0 or none.", show_default="a collar"),
]
Extra = Annotated[
    list[str] | None, Option(metavar="RASTER|DIR", help="A further layer, such as heights. May be repeated.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace our outputs even if they are edited, open, or of another source.")
]
Split = Annotated[
    Literal["train", "val", "test", "predict"] | None, Option(help="The manifest's split.", show_default="test")
]
Objects = Annotated[list[str] | None, Option(metavar="CLASS", help="Also score this class's whole objects.")]


def expanded(function: Callable[..., None]) -> Callable[..., None]:
    """Gives a command an option for each `Flag` among its `**flags`. It then receives only those that were set."""
    *own, last = signature(function).parameters.values()
    added = list(_options(get_args(last.annotation)[0]))

    def call(**values: Any) -> None:
        function(**{key: value for key, value in values.items() if value is not None or key in {p.name for p in own}})

    call.__name__, call.__doc__ = function.__name__, function.__doc__
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    vars(call)["__signature__"] = signature(function).replace(parameters=[*own, *added])
    return call


def _options(flags: type) -> Iterator[Parameter]:
    for key, hint in get_type_hints(flags, include_extras=True).items():
        if get_origin(hint) is Annotated:
            kind, flag = get_args(hint)
            choices = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
            name = key.replace("_", "-")
            names = [f"--{name}/--no-{name}" if NoneType in choices else f"--{name}"] if bool in choices else []
            option = Option(*names, help=flag.help, metavar=flag.metavar, show_default=flag.default or False)
            # What a command line can spell comes first in each union.
            yield Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[choices[0] | None, option])


def given(**values: Any) -> dict[str, Any]:
    """The options that the user set, so that the others keep the function's defaults."""
    return {name: value for name, value in values.items() if value is not None}
