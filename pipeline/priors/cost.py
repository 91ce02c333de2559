"""What a build will cost, without loading any weights."""

import time
from dataclasses import dataclass

import torch

from priorsam.pipeline.devices import DTYPES, choose_device, choose_precision, describe_device
from priorsam.pipeline.priors.settings import PriorSettings

# Matrix operations for one tile. The decoder's are for one prompt, if two in three prompts are upscaled.
ENCODER_FLOPS = {"vit_h": 5.65e12, "vit_l": 2.85e12, "vit_b": 0.95e12}
PROMPT_FLOPS = 0.75e9
BYTES_PER_PIXEL = 0.05  # both layers, compressed, on aerial imagery


@dataclass(frozen=True)
class Cost:
    seconds: float
    """A lower bound for one device: the arithmetic at its measured matrix rate."""
    bytes: float
    device: str


def estimate_cost(tiles: int, settings: PriorSettings, device: str = "auto", precision: str = "auto") -> Cost:
    where = choose_device(device)
    precision = choose_precision(precision, where)
    flops = ENCODER_FLOPS[settings.model] + PROMPT_FLOPS * settings.points_per_side**2
    seconds = tiles * flops / matrix_rate(where, precision)
    return Cost(seconds, tiles * settings.tile**2 * BYTES_PER_PIXEL, describe_device(where, precision))


def matrix_rate(device: torch.device, precision: str) -> float:
    """Operations a second in a large product."""
    side = 1536 if device.type == "cpu" else 8192
    matrix = torch.ones(side, side, dtype=DTYPES[precision], device=device)
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        timings.append(time.perf_counter() - start)
    return 2 * side**3 / min(timings)
