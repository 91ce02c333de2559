"""priorsam train, and priorsam weights fetch."""

import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from priorsam.cli import options
from priorsam.cli.console import reporting

app = Typer()
weights = Typer(help="Manage pretrained weights.", no_args_is_help=True)

Backbone = Annotated[str | None, Option(metavar="NAME", help="A timm model.", show_default="DINOv2-S")]


@app.command()
def train(
    manifest: options.Manifest,
    out: Annotated[Path, Option(metavar="RUN", help="The run folder.")],
    priors: Annotated[
        str | None, Option(metavar="STORE", help="The prior store. Not needed with --fusion none.")
    ] = None,
    root: options.Root = None,
    recipe: Annotated[
        Literal["default", "frozen", "full", "paper"] | None,
        Option(help="The defaults of the settings below.", show_default="frozen"),
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML. Flags override it.")] = None,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from this run's weights.")] = None,
    backbone: Backbone = None,
    fusion: Annotated[
        Literal["acmf", "residual", "concat", "none"] | None,
        Option(help="How priors join the image.", show_default="acmf"),
    ] = None,
    ssp: Annotated[
        Literal["shared", "independent"] | None, Option(help="One adapter, or one a scale.", show_default="shared")
    ] = None,
    width: Annotated[int | None, Option(help="The decoder's channels.", show_default="64")] = None,
    crop: Annotated[int | None, Option(help="64, 128, 256 or 512 px.", show_default="256")] = None,
    epochs: Annotated[int | None, Option(help="The run's length.")] = None,
    steps: Annotated[
        int | None, Option(help="The run's length in optimiser steps, in place of epochs.", show_default="600")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Crops a step, over all processes.", show_default="8")] = None,
    accumulate: Annotated[int | None, Option(help="Passes a step, to save memory.", show_default="1")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak rate.", show_default="0.002")] = None,
    object_loss: Annotated[float | None, Option(help="Its weight. The paper's is 1.", show_default="0")] = None,
    boundary_loss: Annotated[float | None, Option(help="Its weight. The paper's is 0.1.", show_default="0")] = None,
    prior_dropout: Annotated[float | None, Option(help="Share of crops shown no priors.", show_default="0.15")] = None,
    fraction: Annotated[float | None, Option(help="The part of the ground to train on.", show_default="1")] = None,
    seed: Annotated[int | None, Option(help="Of the weights and the crops.", show_default="0")] = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="Where imagery is staged.", show_default="~/.cache/priorsam/staged")
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    compiled: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train PriorSAM-DBNet, and keep the weights that validate best. Run it again to continue."""
    from priorsam.model.training.train import train

    settings = options.given(
        recipe=recipe,
        backbone=backbone,
        fusion=fusion,
        ssp=ssp,
        width=width,
        crop=crop,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        accumulate=accumulate,
        learning_rate=learning_rate,
        object_loss=object_loss,
        boundary_loss=boundary_loss,
        prior_dropout=prior_dropout,
        fraction=fraction,
        seed=seed,
    )
    with reporting() as progress:
        report = train(
            manifest,
            out,
            priors=priors,
            root=root,
            config=config,
            init=init,
            cache=cache,
            device=device,
            precision=precision,
            compiled=compiled,
            overwrite=overwrite,
            progress=progress,
            **settings,
        )
    if os.environ.get("RANK", "0") == "0":
        print(f"{out}: validation mIoU {report.val_miou:.3f} at step {report.best_step} of {report.steps}.")


@weights.command()
def fetch(model: options.Model = None, backbone: Backbone = None) -> None:
    """Download SAM and the backbone, ahead of work with no network."""
    from priorsam.model.weights import fetch_weights

    print(f"The weights are in {fetch_weights(**options.given(model=model, backbone=backbone))}.")
