"""priorsam evaluate, predict and export."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, Typer

from priorsam.cli import options
from priorsam.cli.console import percent, print_table, reporting

if TYPE_CHECKING:
    from priorsam.model.scoring.evaluate import Evaluation

app = Typer()

Priors = Annotated[str | None, Option(metavar="STORE", help="Read priors here, and build missing ones here.")]
NoPriors = Annotated[bool, Option("--no-priors", help="Run without SAM.")]
Split = Annotated[
    Literal["train", "val", "test", "predict"] | None, Option(help="The manifest's split.", show_default="test")
]
Overlap = Annotated[float, Option(help="Of neighbouring windows.")]


@app.command()
def evaluate(
    run: options.Run,
    manifest: options.Manifest,
    priors: Priors = None,
    no_priors: NoPriors = False,
    split: Split = None,
    root: options.Root = None,
    tta: options.Tta = False,
    overlap: Overlap = 0.25,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the pictures.", show_default="RUN/evaluation/NAME-SPLIT")
    ] = None,
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
    checkpoint: options.Checkpoint = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Score a run on whole scenes."""
    from priorsam.model.inference.predictor import MapOptions
    from priorsam.model.scoring.evaluate import evaluate
    from priorsam.pipeline.priors.build import BuildOptions

    how = MapOptions(priors, not no_priors, tta, overlap, BuildOptions(checkpoint, device, precision))
    split = split or "test"
    pictures = out or run / "evaluation" / f"{Path(manifest).stem}-{split}"
    with reporting() as progress:
        result = evaluate(
            run,
            manifest,
            split=split,
            root=root,
            options=how,
            pictures=pictures,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print(json.dumps(asdict(result), indent=1))
    else:
        print_scores(result)
        print(f"Pictures: {pictures}")


def print_scores(result: "Evaluation") -> None:
    how = f"{'with' if result.priors else 'no'} priors, {'with' if result.tta else 'no'} TTA"
    rows = [
        (
            name if scores.scored else f"{name} (not in the means)",
            percent(scores.iou),
            percent(scores.f1),
            f"{scores.pixels:,}",
        )
        for name, scores in result.classes.items()
    ]
    print_table(
        f"{result.manifest}, {result.split} split, scored on `{result.labels}`, {how}",
        ("class", "IoU", "F1", "pixels"),
        rows,
    )
    print(
        f"mIoU {percent(result.miou)}   mF1 {percent(result.mf1)}   OA {percent(result.oa)}   BF1 {percent(result.bf1)}"
    )


@app.command()
def predict(
    run: options.Run,
    source: options.Source,
    out: Annotated[
        Path, Option(metavar="MAP.tif|DIR", help="A .tif or .png, a folder, or a .zip for LoveDA's server.")
    ],
    priors: Priors = None,
    no_priors: NoPriors = False,
    split: Split = None,
    root: options.Root = None,
    tta: options.Tta = False,
    overlap: Overlap = 0.25,
    nodata: options.Nodata = None,
    extra: options.Extra = None,
    confidence: Annotated[bool, Option("--confidence", help="Also write NAME.confidence.tif.")] = False,
    vector: Annotated[
        Path | None, Option(metavar="M.gpkg", help="Also write polygons: .gpkg, .geojson or a folder.")
    ] = None,
    simplify: Annotated[float, Option(min=0, metavar="PIXELS", help="The polygons' tolerance.")] = 0,
    png: Annotated[bool, Option("--png", help="Fill the folder with PNGs, for plain images.")] = False,
    overwrite: options.Overwrite = False,
    checkpoint: options.Checkpoint = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Write maps on the input's grid. Builds the priors that they need. Run it again to continue."""
    from priorsam.model.inference.predict import Extras, predict
    from priorsam.model.inference.predictor import MapOptions
    from priorsam.pipeline.priors.build import BuildOptions

    how = MapOptions(priors, not no_priors, tta, overlap, BuildOptions(checkpoint, device, precision))
    extras = Extras(confidence, vector, simplify, png)
    with reporting() as progress:
        written = predict(
            run,
            source,
            out,
            root=root,
            split=split,
            nodata=nodata,
            extra=extra or (),
            options=how,
            extras=extras,
            overwrite=overwrite,
            progress=progress,
        )
    print(*written, sep="\n")


@app.command()
def export(
    run: options.Run,
    out: Annotated[Path, Option(metavar="M.onnx", help="The file to write.")],
    overwrite: options.Overwrite = False,
) -> None:
    """Write the network as one ONNX file. It has the normalisation inside."""
    from priorsam.model.inference.export import export_onnx

    with reporting():
        export_onnx(run, out, overwrite=overwrite)
    print(out)
