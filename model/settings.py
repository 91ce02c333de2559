"""What decides a training run, and the two recipes."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, model_validator

from priorsam.model.network.acmf import FusionKind
from priorsam.model.network.encoder import SWIN_S
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.settings import Settings


class TrainSettings(Settings):
    """The defaults are the default recipe's. Another `recipe` supplies its own."""

    recipe: Literal["default", "paper"] = "default"

    backbone: str = SWIN_S
    """Any timm model with maps at strides 4 to 32."""
    pretrained: bool = True
    fusion: FusionKind = "acmf"
    ssp: Literal["shared", "independent"] = "shared"
    object_pooling: bool = True
    """Before the head, each pixel also sees the mean features of its object."""
    object_edges: bool = True
    """Outside training, logits are enlarged without blurring across the edges of objects."""
    width: int = Field(default=256, ge=8)
    """Channels of the fused maps and the decoder."""
    crop: Literal[64, 128, 256, 512] = 256

    epochs: int = Field(default=60, ge=1)
    """An epoch draws as many pixels as are labelled."""
    steps: int | None = Field(default=None, ge=1)
    """The whole run's length in optimiser steps. Overrides `epochs`."""
    batch_size: int = Field(default=8, ge=1)
    """Crops in one optimiser step, over all processes."""
    accumulate: int = Field(default=1, ge=1)
    """Passes that each process splits its part of a batch into, to save memory."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = Field(default=1e-3, gt=0)
    backbone_rate: float = Field(default=0.15, ge=0)
    """The backbone's learning rate, as a share of `learning_rate`."""
    weight_decay: float = Field(default=0.01, ge=0)
    schedule: Literal["cosine", "constant"] = "cosine"
    clip: float | None = Field(default=5.0, gt=0)
    """The largest norm of the gradient."""
    select: Literal["miou", "loss"] = "miou"
    """The validation figure that picks the best weights."""
    patience: int = Field(default=15, ge=1)
    """Validations without a new best before the run stops."""

    class_balance: float = Field(default=0.33, ge=0, le=1)
    """Cross-entropy weighs a class by its share of pixels to the minus this power."""
    object_loss: float = Field(default=0.0, ge=0)
    boundary_loss: float = Field(default=0.0, ge=0)
    prior_dropout: float = Field(default=0.15, ge=0, lt=1)
    """The share of crops that the network sees without priors, so that it can also map without them."""
    jitter: float = Field(default=0.1, ge=0, le=1)
    """How far brightness, contrast and colour vary."""

    fraction: float = Field(default=1.0, gt=0, le=1)
    """The part of the labelled ground to train on. It is the same part for every seed."""
    seed: int = Field(default=0, ge=0, lt=2**31)

    @model_validator(mode="before")
    @classmethod
    def _from_recipe(cls, values: Any) -> Any:
        return {**_recipe(values), **values} if isinstance(values, Mapping) else values


PAPER_RECIPE = {
    "object_pooling": False,
    "object_edges": False,
    "epochs": 200,
    "batch_size": 16,
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "backbone_rate": 1.0,
    "weight_decay": 5e-4,
    "schedule": "constant",
    "clip": None,
    "select": "loss",
    "class_balance": 0.0,
    "object_loss": 1.0,
    "boundary_loss": 0.1,
    "prior_dropout": 0.0,
    "jitter": 0.0,
}


PRIOR_SETTINGS = ("ssp", "object_loss", "boundary_loss", "prior_dropout")


def choose_settings(
    inherited: Mapping[str, Any], stored: TrainSettings | None, *stated: tuple[Mapping[str, Any], object]
) -> TrainSettings:
    """Each of these overrides the one before: what `--init` passes on, the recipe, the run's own settings, and each
    of the `stated` values, which come with their origin.
    """
    given: dict[str, Any] = {}
    for values, origin in stated:
        TrainSettings.parse(values, origin)
        if values.get("steps") is not None and "epochs" in values:
            raise PriorsamError(f"{origin}: `steps` and `epochs` both give the run's length. Leave one out.")
        given |= {"steps": None, **values} if "epochs" in values else values
        usual = TrainSettings(recipe=given.get("recipe", "default"))
        idle = [key for key in PRIOR_SETTINGS if values.get(key) and values[key] != getattr(usual, key)]
        if idle and given.get("fusion") == "none":
            raise PriorsamError(f"{origin}: `{idle[0]}` needs priors, and `fusion` is none. Leave one out.")
    kept = stored.model_dump() if stored and given.get("recipe", stored.recipe) == stored.recipe else {}
    return TrainSettings.parse({**inherited, **_recipe(given), **kept, **given}, "Training settings")


def _recipe(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return PAPER_RECIPE if values.get("recipe") == "paper" else {}
