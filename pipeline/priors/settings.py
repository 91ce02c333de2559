"""What decides a prior. Stores and runs with different settings do not mix."""

from typing import Annotated, Literal

from pydantic import Field

from priorsam.pipeline.settings import Settings

SamModel = Literal["vit_h", "vit_l", "vit_b"]
Share = Annotated[float, Field(ge=0, le=1)]
Band = Annotated[int, Field(ge=1)]


class PriorSettings(Settings):
    model: SamModel = "vit_h"
    tile: int = Field(default=512, ge=64, le=2048)
    """Pixels a side. SAM costs the same for any tile, so doubling this quarters the bill and loses small objects."""
    bands: tuple[Band, Band, Band] | None = None
    """What SAM sees as red, green and blue. By default the colour tags decide."""
    stability: Share = 0.96
    """Lower keeps masks with softer edges, and covers more ground."""
    max_objects: int = Field(default=50, ge=1)
    """Per 256 x 256 px."""
    min_area: int = Field(default=50, ge=1)
    points_per_side: int = Field(default=32, ge=1, le=64)
    predicted_iou: Share = 0.88
    nms_iou: Share = 0.7
