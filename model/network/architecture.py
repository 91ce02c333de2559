"""What decides a network's shape. It loads no torch, so that a run's record opens at once."""

from dataclasses import dataclass
from typing import Literal

from priorsam.flags import FusionKind

DINOV2_S = "vit_small_patch14_reg4_dinov2.lvd142m"
SWIN_S = "swin_small_patch4_window7_224.ms_in22k_ft_in1k"
# Window 7 would pad every map of a 256 px crop, cost a quarter more, and let opposite edges attend to each other.
SWIN_WINDOW = 8
# How deep the blocks lie whose tokens are read. Early ones hold texture, which takes dense labels to learn from.
LATE_DEPTHS, SPREAD_DEPTHS = (0.5, 0.75, 1.0), (0.15, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Architecture:
    classes: int
    bands: int = 3
    backbone: str = SWIN_S
    fusion: FusionKind = "acmf"
    ssp: Literal["shared", "independent"] = "shared"
    width: int = 256
    size: int = 256  # of the input. A Swin's windows are laid out for one size
    swin_window: int = SWIN_WINDOW
    object_pooling: bool = False  # these two are not in the paper
    object_edges: bool = False
    colours: tuple[int, ...] = (0, 1, 2)  # the bands that a plain ViT sees
    depths: tuple[float, ...] = LATE_DEPTHS  # of its blocks that are read
    frozen: bool = False
    linear: bool = False  # for clicks. Priors then act only through voting


def is_plain_vit(name: str) -> bool:
    if name == DINOV2_S:  # timm takes seconds to import
        return True
    from timm.models import is_model_in_modules

    return is_model_in_modules(name, ("vision_transformer", "eva", "beit", "deit"))
