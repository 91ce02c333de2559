"""What decides a training run, and the recipes."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from priorsam.flags import FusionKind
from priorsam.model.network.architecture import DINOV2_S, SWIN_S, is_plain_vit
from priorsam.pipeline.basics.settings import Settings
from priorsam.pipeline.errors import PriorsamError


class TrainSettings(Settings):
    """The defaults are those of the recipe `full`. Another `recipe`, named or implied, supplies its own."""

    recipe: Literal["frozen", "full", "paper"] = "frozen"

    backbone: str = SWIN_S
    """A plain ViT, or any timm model with maps at strides 4 to 32."""
    pretrained: bool = True
    fusion: FusionKind = "acmf"
    ssp: Literal["shared", "independent"] = "shared"
    object_pooling: bool = True
    """Before the head, each pixel also sees the mean features of its object."""
    object_edges: bool = True
    """Outside training, logits are enlarged without blurring across the edges of objects."""
    voting: bool = True
    """In a map, each pixel also hears the mean of its whole object, as far as validation has learnt to trust it."""
    smoothing: bool = False
    """In a map, each pixel also hears the ground nearby that looks like it, unless validation shows that to harm."""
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
    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    learning_rate: float = Field(default=1e-3, gt=0)
    backbone_rate: float = Field(default=0.15, ge=0)
    """The backbone's learning rate, as a share of `learning_rate`."""
    weight_decay: float = Field(default=0.01, ge=0)
    schedule: Literal["cosine", "constant"] = "cosine"
    clip: float | None = Field(default=5.0, gt=0)
    """The largest norm of the gradient."""
    select: Literal["miou", "loss", "last"] = "miou"
    """The validation figure that picks the best weights. A short run's last are its best, and small splits mislead."""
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
        if not isinstance(values, Mapping):
            return values
        length = {"steps": None} if "epochs" in values else {}
        return {**RECIPES.get(recipe := _recipe_of(values), {}), **length, **values, "recipe": recipe}

    @model_validator(mode="after")
    def _can_be_frozen(self) -> Self:
        if self.recipe == "frozen" and (self.backbone_rate or not is_plain_vit(self.backbone)):
            raise ValueError("the recipe `frozen` needs a plain ViT and no `backbone_rate`. Use `full`")
        return self


FROZEN_RECIPE = {
    "backbone": DINOV2_S,
    "backbone_rate": 0.0,
    "object_pooling": False,
    "smoothing": True,
    "width": 32,
    "batch_size": 16,
    "steps": 800,
    "optimizer": "muon",
    "select": "last",
}
PAPER_RECIPE = {
    "voting": False,
    "smoothing": False,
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
RECIPES: dict[str, Mapping[str, Any]] = {"frozen": FROZEN_RECIPE, "paper": PAPER_RECIPE}
CLICK_SETTINGS = {"recipe", "backbone", "pretrained", "fusion", "voting", "smoothing", "crop", "seed"}
"""Those that apply to sparse labels, which are fitted directly and not in steps."""
PRIOR_SETTINGS = ("ssp", "object_loss", "boundary_loss", "prior_dropout")


def choose_settings(
    inherited: Mapping[str, Any], stored: TrainSettings | None, *stated: tuple[Mapping[str, Any], object]
) -> TrainSettings:
    """Each of these overrides the one before: what `--init` passes on, the recipe, the run's own settings, and each
    of the `stated` values, which come with their origin.
    """
    given: dict[str, Any] = {}
    for values, origin in stated:
        TrainSettings.parse({**values, "recipe": "full"}, origin)
        if values.get("steps") is not None and "epochs" in values:
            raise PriorsamError(f"{origin}: `steps` and `epochs` both give the run's length. Leave one out.")
        given |= {"steps": None, **values} if "epochs" in values else values
        usual = TrainSettings.parse({"recipe": given.get("recipe", "full")}, origin)
        idle = [key for key in PRIOR_SETTINGS if values.get(key) and values[key] != getattr(usual, key)]
        if idle and given.get("fusion") == "none":
            raise PriorsamError(f"{origin}: `{idle[0]}` needs priors, and `fusion` is none. Leave one out.")
    if given.get("recipe") == "default":
        del given["recipe"]
    # A run that has yet to save anything may be given a backbone that implies another recipe.
    implied = _recipe_of(given) if "recipe" in given or _recipe_of(given) == "full" else None
    if stored and "recipe" not in given and stored.recipe != "frozen":
        implied = None
    kept = stored.model_dump() if stored and implied in (None, stored.recipe) else {}
    paper = PAPER_RECIPE if given.get("recipe") == "paper" else {}
    return TrainSettings.parse({**inherited, **paper, **kept, **given}, "Training settings")


def _recipe_of(values: Mapping[str, Any]) -> Any:
    """Unless one is named, `frozen` wherever it can honour the other settings."""
    if values.get("recipe", "default") != "default":
        return values["recipe"]
    trains_backbone = values.get("backbone_rate") or values.get("pretrained") is False
    return "frozen" if is_plain_vit(str(values.get("backbone", DINOV2_S))) and not trains_backbone else "full"
