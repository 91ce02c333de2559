"""priorsam train, and priorsam weights fetch."""

import os
from pathlib import Path
from typing import Annotated, Unpack

from typer import Option, Typer

import priorsam
from priorsam.cli import options
from priorsam.cli.console import reporting, show
from priorsam.flags import SamModel, TrainFlags

app = Typer()
weights = Typer(help="Manage pretrained weights.", no_args_is_help=True)


@app.command()
@options.expanded
def train(
    manifest: options.Manifest,
    out: Annotated[Path, Option(metavar="RUN", help="The run folder.")],
    priors: Annotated[
        str | None, Option(metavar="STORE", help="The prior store. Not needed with --fusion none.")
    ] = None,
    root: options.Root = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML. Flags override it.")] = None,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from this run's weights.")] = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="Where imagery is staged.", show_default="~/.cache/priorsam/staged")
    ] = None,
    overwrite: options.Overwrite = False,
    **flags: Unpack[TrainFlags],
) -> None:
    """Train on labels or on clicks. Run it again to continue, or after adding clicks."""
    with reporting() as progress:
        report = priorsam.train(
            manifest,
            out,
            priors=priors,
            root=root,
            config=config,
            init=init,
            cache=cache,
            overwrite=overwrite,
            progress=progress,
            **flags,
        )
    if os.environ.get("RANK", "0") == "0":
        show(report)


@weights.command()
def fetch(
    model: Annotated[SamModel | None, Option(help="SAM's size.", show_default="vit_h")] = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="A timm model.", show_default="DINOv2-S")] = None,
) -> None:
    """Download SAM and the backbone, ahead of work with no network."""
    print(f"The weights are in {priorsam.fetch_weights(**options.given(model=model, backbone=backbone))}.")
