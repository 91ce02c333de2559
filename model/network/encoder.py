"""The main encoder: a timm backbone with maps at strides 4, 8, 16 and 32."""

import warnings
from typing import Any

import timm
from torch import Tensor, nn

STRIDES = (4, 8, 16, 32)


class Encoder(nn.Module):
    def __init__(self, backbone: str, bands: int, size: int, swin_window: int, pretrained: bool) -> None:
        super().__init__()
        options: dict = {"features_only": True, "in_chans": bands}
        if backbone.startswith("swin"):
            options |= {"img_size": size, "window_size": swin_window}
        elif getattr(timm.get_pretrained_cfg(backbone), "fixed_input_size", False):
            options |= {"img_size": size}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # timm's, on resizing a Swin's windows
            self.backbone = timm.create_model(backbone, pretrained=pretrained, **options)

        maps: Any = self.backbone.feature_info
        strides, channels = maps.reduction(), maps.channels()
        if not set(STRIDES) <= set(strides):
            raise ValueError(f"its maps are at strides {strides}, not {list(STRIDES)}")
        self.levels = [strides.index(stride) for stride in STRIDES]
        self.channels = [channels[level] for level in self.levels]
        self.channels_last = getattr(self.backbone, "output_fmt", None) == "NHWC"

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.backbone(image)
        return [maps[level].permute(0, 3, 1, 2) if self.channels_last else maps[level] for level in self.levels]
