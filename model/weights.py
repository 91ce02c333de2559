"""Pretrained weights by name, with errors that a user can act on."""

from pathlib import Path

import timm
from huggingface_hub.constants import HF_HUB_CACHE

from priorsam.flags import SamModel
from priorsam.model.network.architecture import DINOV2_S, Architecture
from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.files import full_disk
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.sam.weights import fetch_sam


@command
def fetch_weights(model: SamModel = "vit_h", backbone: str = DINOV2_S) -> Path:
    """Fill the Hugging Face cache with SAM and a backbone, and return that folder."""
    new_network(Architecture(classes=2, backbone=backbone), pretrained=True)
    fetch_sam(model)
    return Path(HF_HUB_CACHE)


def check_backbone(name: str, pretrained: bool) -> None:
    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False) if timm.is_model(name) else None
    except RuntimeError:
        config = None
    if config is None:
        raise PriorsamError(
            f"timm has no backbone called '{name}'. Try resnet18, or one from `timm.list_pretrained()`."
        )
    if pretrained and not config.has_weights:
        raise PriorsamError(f"timm has no pretrained weights for '{name}'. Choose another, or set pretrained = false.")


def new_network(architecture: Architecture, pretrained: bool) -> PriorSamDBNet:
    """With `pretrained`, the backbone has timm's weights, downloaded on first use."""
    name = architecture.backbone
    check_backbone(name, pretrained)
    try:
        return PriorSamDBNet(architecture, pretrained)
    except OSError as error:
        if full_disk(error):
            raise
        raise PriorsamError(
            f"Could not download the backbone {name} ({type(error).__name__}). "
            f"Run `priorsam weights fetch --backbone {name}` where there is a network."
        ) from error
    except (RuntimeError, TypeError, ValueError) as error:
        raise PriorsamError(f"{name} cannot be the backbone: {error}.") from error
