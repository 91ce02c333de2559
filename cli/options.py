"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

Source = Annotated[str, Argument(help="A raster, a folder, a manifest, or a built-in manifest's name.")]
Manifest = Annotated[str, Argument(help="A manifest, or a built-in manifest's name.")]
Store = Annotated[str, Argument(help="A prior store.")]
Run = Annotated[Path, Argument(help="A run folder from `priorsam train`.")]

Root = Annotated[str | None, Option(metavar="DIR", help="Where the manifest's files are.")]
Device = Annotated[Literal["auto", "cpu", "cuda", "mps"], Option(help="Where models run.")]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"], Option(help="auto is 16 bits where the device has them natively.")
]
Model = Annotated[Literal["vit_h", "vit_l", "vit_b"] | None, Option(help="SAM's size.", show_default="vit_h")]
Checkpoint = Annotated[Path | None, Option(metavar="FILE", help="SAM's weights, for a host with no network.")]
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
Tta = Annotated[bool, Option("--tta", help="Average over the eight flips and turns, at eight times the cost.")]


def given(**values: Any) -> dict[str, Any]:
    """The options that the user set, so that the others keep the defaults of a manifest or a recipe."""
    return {name: value for name, value in values.items() if value is not None}
