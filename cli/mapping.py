"""priorsam predict and export."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Option, Typer

import priorsam
from priorsam.cli import options
from priorsam.cli.console import reporting, show
from priorsam.flags import PredictFlags

app = Typer()


@app.command()
@options.expanded
def predict(
    run: options.Run,
    source: options.Source,
    out: Annotated[
        Path, Option(metavar="MAP.tif|DIR", help="A .tif or .png, a folder, or a .zip for LoveDA's server.")
    ],
    split: options.Split = None,
    root: options.Root = None,
    nodata: options.Nodata = None,
    extra: options.Extra = None,
    overwrite: options.Overwrite = False,
    **flags: Unpack[PredictFlags],
) -> None:
    """Write maps on the input's grid, with their legends and areas. Run it again to continue."""
    with reporting() as progress:
        maps = priorsam.predict(
            run,
            source,
            out,
            root=root,
            split=split,
            nodata=nodata,
            extra=extra or (),
            overwrite=overwrite,
            progress=progress,
            **flags,
        )
    show(maps)


@app.command()
def export(
    run: options.Run,
    out: Annotated[Path, Option(metavar="M.onnx", help="The file to write.")],
    overwrite: options.Overwrite = False,
) -> None:
    """Write the network as one ONNX file. It has the normalisation inside."""
    with reporting():
        priorsam.export_onnx(run, out, overwrite=overwrite)
    print(out)
