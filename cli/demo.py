"""priorsam demo."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from priorsam.cli import options
from priorsam.cli.console import reporting
from priorsam.cli.mapping import print_scores

app = Typer()

NEXT_STEPS = """
The town is synthetic. On your own imagery and labels:
  priorsam data init IMAGES LABELS --out town.toml
  priorsam data check town.toml
  priorsam priors build town.toml --out priors.zarr
  priorsam train town.toml --priors priors.zarr --out run
  priorsam evaluate run town.toml
  priorsam predict run NEW.tif --out map.tif"""


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The folder to work in.")] = Path("priorsam-demo"),
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Run every stage on a small synthetic town."""
    from priorsam.model.demo.run import run_demo
    from priorsam.pipeline.priors.build import BuildOptions

    with reporting() as progress:
        result = run_demo(out, options=BuildOptions(device=device), overwrite=overwrite, progress=progress)
    print_scores(result.scores)
    print(f"Picture: {result.picture}\nMap: {result.map}\n{NEXT_STEPS}")
