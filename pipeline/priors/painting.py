"""From SAM's masks to one tile's objects (SGO), and from objects to boundaries (SGB)."""

import math
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np

from priorsam.pipeline.basics.guest import reusing_memory
from priorsam.pipeline.store.settings import PriorSettings

if TYPE_CHECKING:
    from priorsam.pipeline.sam.generator import MaskGenerator


def paint_objects(generator: "MaskGenerator", tile: np.ndarray, settings: PriorSettings) -> np.ndarray:
    """The largest masks of a (height, width, 3) uint8 tile, as ids from 1. Small objects lie on top."""
    from priorsam.pipeline.basics.devices import TURN, stopping_if_dead
    from priorsam.pipeline.sam.generator import MaskFilters, to_frame

    filters = MaskFilters(settings.points_per_side, settings.predicted_iou, settings.stability, settings.nms_iou)
    limit = math.ceil(settings.max_objects * tile.shape[0] * tile.shape[1] / 256**2)
    framed = to_frame(tile)  # takes milliseconds, for which a GPU should not stand idle
    with TURN, stopping_if_dead(), reusing_memory() if generator.device.type == "cpu" else nullcontext():
        masks = generator.generate(framed, tile.shape[:2], filters)
        areas, order = masks.areas.sort(descending=True, stable=True)
        # Small masks come last and are emptied, since counting them would wait for the device.
        logits = masks.logits[order[:limit]].masked_fill_(areas[:limit, None, None] < settings.min_area, -1)
        return masks.resize.overlay(logits).cpu().numpy().astype(np.uint16)


def boundaries(ids: np.ndarray, valid: np.ndarray | None = None) -> np.ndarray:
    """Pixels that differ from one of their four neighbours. Edges of the array and of `valid` are no boundary."""
    down, right = ids[1:] != ids[:-1], ids[:, 1:] != ids[:, :-1]
    if valid is not None:
        down &= valid[1:] & valid[:-1]
        right &= valid[:, 1:] & valid[:, :-1]
    edges = np.zeros(ids.shape, bool)
    edges[1:] |= down
    edges[:-1] |= down
    edges[:, 1:] |= right
    edges[:, :-1] |= right
    return edges
