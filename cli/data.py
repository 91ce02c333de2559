"""priorsam data …"""

import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from priorsam.cli import options
from priorsam.cli.console import percent, print_table, reporting

if TYPE_CHECKING:
    from priorsam.pipeline.scenes.check import DataReport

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
    from priorsam.pipeline.drafting.draft import draft_manifest

    with reporting() as progress:
        has_labels = draft_manifest(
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
    from priorsam.pipeline.scenes.check import check_data

    with reporting() as progress:
        report = check_data(
            manifest, root=root, sheet=out or f"{Path(manifest).stem}.check.png", overwrite=overwrite, progress=progress
        )
    if as_json:
        print(json.dumps(asdict(report), indent=1, default=str))
    else:
        _print_report(report)
    raise Exit(1 if report.faults else 0)


def _print_report(report: "DataReport") -> None:
    splits = report.splits.values()
    totals = [sum(split.pixels.values()) + split.ignored for split in splits]
    counts = [(name, [split.pixels[name] for split in splits]) for name in next((split.pixels for split in splits), {})]
    counts.append(("(ignored)", [split.ignored for split in splits]))
    rows = [
        (name, *(percent(n / total if total else None) for n, total in zip(row, totals, strict=True)))
        for name, row in counts
    ]
    rows += [
        ("(scenes)", *(f"{split.scenes:,}" for split in splits)),
        ("(megapixels)", *(f"{total / 1e6:,.1f}" for total in totals)),
    ]
    print_table("Shares of the pixels", ("class", *report.splits), rows)
    if report.sheet:
        print(f"Contact sheet: {report.sheet}")
    for note in report.notes:
        print(f"Note: {note}")
    print(*(f"Fault: {fault}" for fault in report.faults) if report.faults else ["No faults."], sep="\n")
