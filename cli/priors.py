"""priorsam priors …"""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Exit, Option, Typer

import priorsam
from priorsam.cli import options
from priorsam.cli.console import reporting, show
from priorsam.flags import BuildFlags

app = Typer(help="Build and inspect SAM priors.", no_args_is_help=True)


@app.command()
@options.expanded
def build(
    source: options.Source,
    out: Annotated[str, Option(metavar="STORE", help="The Zarr store: a folder or an s3:// URL.")],
    root: options.Root = None,
    nodata: options.Nodata = None,
    **flags: Unpack[BuildFlags],
) -> None:
    """Run SAM over imagery, and store objects (SGO) and boundaries (SGB). Run it again to continue."""
    with reporting() as progress:
        report = priorsam.build_priors(source, out, root=root, nodata=nodata, progress=progress, **flags)
    show(report)


@app.command()
def status(
    store: options.Store,
    verify: Annotated[
        bool, Option("--verify", help="Read every chunk, and drop damaged ones for the next build.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show done and missing tiles, objects and coverage for each scene."""
    with reporting() as progress:
        result = priorsam.store_status(store, verify=verify, progress=progress)
    show(result, as_json)
    if result.tiles_damaged and not as_json:
        remedy = "They are dropped, and the next build makes them again" if verify else "Run this with --verify"
        print(f"{result.tiles_damaged:,} tiles are damaged. {remedy}.")
    raise Exit(1 if result.tiles_damaged else 0)


@app.command()
def preview(
    store: options.Store,
    out: Annotated[Path, Option(metavar="P.png", help="The picture to write.")],
    scene: Annotated[str | None, Option(metavar="NAME", show_default="the first with a finished tile")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw a scene's imagery, objects and boundaries side by side."""
    with reporting():
        priorsam.preview_priors(store, out, scene=scene, overwrite=overwrite)
    print(out)


@app.command()
def score(
    manifest: options.Manifest,
    priors: Annotated[str, Option(metavar="STORE", help="The prior store.")],
    root: options.Root = None,
    as_json: options.Json = False,
) -> None:
    """Measure how well the priors fit the training labels, before any training."""
    with reporting() as progress:
        fits = priorsam.score_priors(manifest, priors, root=root, progress=progress)
    show(fits, as_json)


@app.command()
def export(
    store: options.Store,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    vector: Annotated[bool, Option("--vector", help="Also write the objects as polygons.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write SGO and SGB as GeoTIFFs, with objects joined across tile seams."""
    with reporting() as progress:
        written = priorsam.export_priors(store, out, vector=vector, overwrite=overwrite, progress=progress)
    print(*written, sep="\n")
