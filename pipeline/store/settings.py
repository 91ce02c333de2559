"""What decides a prior. Stores and runs with different settings do not mix."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from priorsam.flags import SamModel
from priorsam.pipeline.basics.settings import Settings

Share = Annotated[float, Field(ge=0, le=1)]
Band = Annotated[int, Field(ge=1)]
PRESETS = {"paper": {"tile": 512, "points_per_side": 32, "predicted_iou": 0.88, "stability": 0.96}}


def with_preset(values: Mapping[str, Any]) -> dict[str, Any]:
    """A `preset` stands for its settings, which the others override. An unknown one stays, to be refused."""
    if (preset := values.get("preset")) not in tuple(PRESETS):
        return dict(values)
    return PRESETS[str(preset)] | {key: value for key, value in values.items() if key != "preset"}


def _from_commas(bands: Any) -> Any:
    if isinstance(bands, str) and len(bands := bands.split(",")) != 3:
        raise ValueError("give three band numbers, such as 1,2,3")
    return bands


class PriorSettings(Settings):
    """The defaults are loose: they cover more ground than the paper's, and voting makes up for impure objects."""

    model: SamModel = "vit_h"
    tile: int = Field(default=1024, ge=64, le=2048)
    """Pixels a side. SAM costs the same for any tile, so doubling this quarters the bill and loses small objects."""
    bands: Annotated[tuple[Band, Band, Band] | None, BeforeValidator(_from_commas)] = None
    """What SAM sees as red, green and blue. By default the colour tags decide."""
    stability: Share = 0.75
    """Lower keeps masks with softer edges, and covers more ground."""
    max_objects: int = Field(default=50, ge=1)
    """Per 256 x 256 px."""
    min_area: int = Field(default=50, ge=1)
    points_per_side: int = Field(default=16, ge=1, le=64)
    predicted_iou: Share = 0.7
    nms_iou: Share = 0.7

    @property
    def is_loose(self) -> bool:
        return self.stability <= PriorSettings.model_fields["stability"].default

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and "preset" in (values := with_preset(values)):
            raise ValueError(f"there is no preset '{values['preset']}'. There is {', '.join(PRESETS)}")
        return values
