"""priorsam data …"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import priorsam
from priorsam.cli import options
from priorsam.cli.console import reporting, show

app = Typer(help="Describe and check imagery and labels.", no_args_is_help=True)


@app.command()
def init(
    images: Annotated[str, Argument(help="A raster, a folder, or an annotation tool's export.")],
    out: Annotated[Path, Option(metavar="M.toml", help="The manifest to write.")],
    labels: Annotated[str | None, Argument(help="A raster, a vector file, an export, or a folder of one kind.")] = None,
    label_field: Annotated[
        str | None,
        Option(metavar="NAME", help="The vector field that holds the class, or none.", show_default="by its values"),
    ] = None,
    complete: Annotated[
        bool | None,
        Option(
            "--complete/--sparse",
            help="Whether ground with no feature is background, or unknown.",
            show_default="by the features",
        ),
    ] = None,
    nodata: options.Nodata = None,
    extra: options.Extra = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draft a manifest: pair the files, find the classes, and propose splits."""
    with reporting() as progress:
        has_labels = priorsam.draft_manifest(
            images,
            labels,
            out,
            label_field=label_field,
            complete=complete,
            nodata=nodata,
            extra=extra or (),
            overwrite=overwrite,
            progress=progress,
        )
    print(out)
    words = ("data", "check", str(out)) if has_labels else ("priors", "build", str(out), "--out", "priors.zarr")
    print("Next:", shlex.join(["priorsam", *words]), file=sys.stderr)


@app.command()
def check(
    manifest: options.Manifest,
    root: options.Root = None,
    out: Annotated[
        Path | None, Option(metavar="P.png", help="The contact sheet.", show_default="NAME.check.png")
    ] = None,
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Report class shares and every fault, and draw labels over images."""
    with reporting() as progress:
        report = priorsam.check_data(
            manifest, root=root, out=out or f"{Path(manifest).stem}.check.png", overwrite=overwrite, progress=progress
        )
    show(report, as_json)
    raise Exit(1 if report.faults else 0)
