"""priorsam evaluate, score, sample and compare."""

from pathlib import Path
from typing import Annotated, Literal, Unpack

from typer import Argument, Option, Typer

import priorsam
from priorsam.cli import options
from priorsam.cli.console import reporting, show
from priorsam.flags import MapFlags

app = Typer()


@app.command()
@options.expanded
def evaluate(
    run: options.Run,
    manifest: options.Manifest,
    split: options.Split = None,
    root: options.Root = None,
    objects: options.Objects = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the report.", show_default="RUN/evaluation/NAME-SPLIT")
    ] = None,
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
    **flags: Unpack[MapFlags],
) -> None:
    """Score a run on whole scenes, and write a report."""
    with reporting() as progress:
        result = priorsam.evaluate(
            run,
            manifest,
            split=split,
            root=root,
            objects=objects or (),
            out=out,
            overwrite=overwrite,
            progress=progress,
            **flags,
        )
    show(result, as_json)


@app.command()
def score(
    maps: Annotated[str, Argument(help="A map or a folder of maps, ours or another tool's.")],
    manifest: Annotated[str, Argument(help="A manifest, or a filled-in sample from `priorsam sample`.")],
    split: options.Split = None,
    root: options.Root = None,
    objects: options.Objects = None,
    values: Annotated[
        Literal["positions", "labels"] | None,
        Option(help="The maps number classes from 0, or as the labels do.", show_default="by their legend or values"),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write a report here.")] = None,
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Score finished maps. Against a sample, give accuracies and areas with intervals."""
    with reporting() as progress:
        result = priorsam.score(
            maps,
            manifest,
            split=split,
            root=root,
            objects=objects or (),
            values=values,
            out=out,
            overwrite=overwrite,
            progress=progress,
        )
    show(result, as_json)


@app.command()
def sample(
    map: Annotated[str, Argument(help="A map of classes.")],
    out: Annotated[Path, Option(metavar="CHECK.gpkg", help="The points to write.")],
    points: Annotated[int | None, Option(help="How many.", show_default="300")] = None,
    seed: Annotated[int | None, Option(help="Of the draw.", show_default="0")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw a stratified random sample of a map, to be checked in a GIS and then given to `score`."""
    with reporting() as progress:
        print(
            priorsam.sample(map, out, overwrite=overwrite, progress=progress, **options.given(points=points, seed=seed))
        )


@app.command()
def compare(runs: Annotated[list[Path], Argument(help="Run folders.")], as_json: options.Json = False) -> None:
    """Put runs side by side: their scores, and the settings that differ."""
    show(priorsam.compare(*runs), as_json)
