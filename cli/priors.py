"""priorsam priors …"""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Exit, Option, Typer

from priorsam.cli import options
from priorsam.cli.console import duration, percent, print_table, reporting

app = Typer(help="Build and inspect SAM priors.", no_args_is_help=True)


@app.command()
def build(
    source: options.Source,
    out: Annotated[str, Option(metavar="STORE", help="The Zarr store: a folder or an s3:// URL.")],
    root: options.Root = None,
    nodata: options.Nodata = None,
    preset: Annotated[Literal["paper"] | None, Option(help="The defaults of the settings below.")] = None,
    model: options.Model = None,
    checkpoint: options.Checkpoint = None,
    tile: Annotated[int | None, Option(help="Pixels a side that SAM sees at once.", show_default="1024")] = None,
    bands: Annotated[str | None, Option(metavar="R,G,B", help="Bands for SAM.", show_default="by colour tags")] = None,
    stability: Annotated[float | None, Option(help="Lower covers more ground.", show_default="0.75")] = None,
    max_objects: Annotated[int | None, Option(help="Per 256 x 256 px.", show_default="50")] = None,
    min_area: Annotated[int | None, Option(help="Smallest object, in pixels.", show_default="50")] = None,
    points_per_side: Annotated[int | None, Option(help="Of the grid of prompts.", show_default="16")] = None,
    predicted_iou: Annotated[
        float | None, Option(help="Lowest quality that SAM may give a mask.", show_default="0.7")
    ] = None,
    nms_iou: Annotated[float | None, Option(help="Box overlap that makes a duplicate.", show_default="0.7")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    workers: Annotated[int | None, Option(min=1, help="Local workers.", show_default="one per GPU")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler, or its scheduler file.")] = None,
    wait: Annotated[float, Option(metavar="SECONDS", help="How long a cluster may have no workers.")] = 600,
    shard: Annotated[str, Option(metavar="I/N", help="Build share I of N, from 0.")] = "0/1",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Rebuild scenes whose imagery or precision has changed.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Count tiles, and estimate time and disk.")] = False,
) -> None:
    """Run SAM over imagery, and store objects (SGO) and boundaries (SGB). Run it again to continue."""
    if not (share := re.fullmatch(r"(\d+)/(\d+)", shard)):
        raise BadParameter("write it as I/N, such as 0/8", param_hint="--shard")
    if bands is not None and not re.fullmatch(r"\d+, *\d+, *\d+", bands):
        raise BadParameter("give three band numbers, such as 1,2,3", param_hint="--bands")

    from priorsam.pipeline.priors.build import BuildOptions, build_priors
    from priorsam.pipeline.priors.workers import Workers

    how = BuildOptions(
        checkpoint,
        device,
        precision,
        Workers(workers, scheduler, wait),
        (int(share[1]), int(share[2])),
        overwrite,
        dry_run,
    )
    settings = options.given(
        preset=preset,
        model=model,
        tile=tile,
        bands=bands and bands.split(","),
        stability=stability,
        max_objects=max_objects,
        min_area=min_area,
        points_per_side=points_per_side,
        predicted_iou=predicted_iou,
        nms_iou=nms_iou,
    )
    with reporting() as progress:
        report = build_priors(source, out, root=root, nodata=nodata, options=how, progress=progress, **settings)
    if dry_run:
        from rich.filesize import decimal

        from priorsam.pipeline.priors.cost import estimate_cost

        cost = estimate_cost(report.tiles_built, report.settings, device, precision)
        print(f"{report.tiles_built:,} of {report.tiles_total:,} tiles to build, about {decimal(round(cost.bytes))}.")
        print(f"At least {duration(cost.seconds)} on {cost.device}, going by its matrix rate.")
    elif report.tiles_built:
        print(f"Built {report.tiles_built:,} of {report.tiles_total:,} tiles.")
    else:
        print("Nothing to do: every tile is built.")


@app.command()
def status(
    store: options.Store,
    verify: Annotated[
        bool, Option("--verify", help="Read every chunk, and drop damaged ones for the next build.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show done and missing tiles, objects and coverage for each scene."""
    from priorsam.pipeline.priors.status import store_status

    with reporting() as progress:
        result = store_status(store, verify=verify, progress=progress)
    if as_json:
        print(json.dumps(asdict(result), indent=1))
    else:
        rows = []
        for name, scene in result.scenes.items():
            about = "~" if scene.estimated else ""
            figures = (
                ("-", "-") if scene.objects is None else (f"{about}{scene.objects:,}", about + percent(scene.coverage))
            )
            rows.append((name, scene.tiles_done, scene.tiles_total - scene.tiles_done, *figures))
        made = "{model}, {tile} px".format(**result.settings)
        title = f"{result.tiles_done:,} of {result.tiles_total:,} tiles done ({made})"
        print_table(title, ("scene", "done", "missing", "objects", "coverage"), rows)
        if result.tiles_damaged:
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
    from priorsam.pipeline.priors.preview import preview_priors

    with reporting():
        preview_priors(store, out, scene=scene, overwrite=overwrite)
    print(out)


@app.command()
def score(
    manifest: options.Manifest,
    priors: Annotated[str, Option(metavar="STORE", help="The prior store.")],
    root: options.Root = None,
    as_json: options.Json = False,
) -> None:
    """Measure how well the priors fit the training labels, before any training."""
    from priorsam.model.scoring.priors import score_priors

    with reporting() as progress:
        fits = score_priors(manifest, priors, root=root, progress=progress)
    if as_json:
        print(json.dumps(asdict(fits), indent=1))
    else:
        named = [*fits.classes.items(), ("all", fits.overall)]
        rows = [(name, *map(percent, (fit.coverage, fit.purity, fit.boundary_recall))) for name, fit in named]
        print_table("Priors against the training labels", ("class", "coverage", "purity", "boundary recall"), rows)


@app.command()
def export(
    store: options.Store,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    vector: Annotated[bool, Option("--vector", help="Also write the objects as polygons.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write SGO and SGB as GeoTIFFs, with objects joined across tile seams."""
    from priorsam.pipeline.priors.export import export_priors

    with reporting() as progress:
        written = export_priors(store, out, vector=vector, overwrite=overwrite, progress=progress)
    print(*written, sep="\n")
