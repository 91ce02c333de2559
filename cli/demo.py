"""priorsam demo."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Option, Typer

import priorsam
from priorsam.cli import options
from priorsam.cli.console import reporting, show
from priorsam.flags import DeviceFlags

app = Typer()

NEXT_STEPS = """
The town is synthetic. On your own imagery, with labels or a few hundred clicks:
  priorsam data init IMAGES LABELS --out town.toml
  priorsam priors build town.toml --out priors.zarr
  priorsam train town.toml --priors priors.zarr --out run
  priorsam predict run IMAGES --out maps"""


@app.command()
@options.expanded
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The folder to work in.")] = Path("priorsam-demo"),
    overwrite: options.Overwrite = False,
    **flags: Unpack[DeviceFlags],
) -> None:
    """Run every stage on a small synthetic town."""
    with reporting() as progress:
        result = priorsam.run_demo(out, overwrite=overwrite, progress=progress, **flags)
    show(result)
    print(NEXT_STEPS)
