"""Time tiles through priorsam and through the stock generator, and compare their masks.

    python benchmarks/priors.py IMAGE... [--model vit_h vit_b] [--peers] [--precision bf16 fp32] [--compile]

A shared machine's speed drifts. So priorsam runs just before and just after each rival, and a ratio is to their mean.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peers import peers, stock
from PIL import Image
from stock import object_agreement

from priorsam.pipeline.basics.devices import DTYPES, choose_device, choose_precision, describe_device
from priorsam.pipeline.basics.guest import keep_freed_memory
from priorsam.pipeline.priors.painting import paint_objects
from priorsam.pipeline.sam.generator import MaskGenerator
from priorsam.pipeline.store.settings import PriorSettings

ENCODER_FLOPS = {"vit_h": 5.65e12, "vit_l": 2.85e12, "vit_b": 0.95e12}  # in matrix products, for one tile


def matrix_rate(device, precision):
    """Operations a second in a large product."""
    side, timings = 1536 if device.type == "cpu" else 8192, []
    matrix = torch.ones(side, side, dtype=DTYPES[precision], device=device)
    for _ in range(3):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        timings.append(time.perf_counter() - start)
    return 2 * side**3 / min(timings)


def ours(settings, device, precision, options):
    generator = MaskGenerator.load(settings.model, device, DTYPES[precision], options.checkpoint, options.compile)
    return partial(paint_objects, generator, settings=settings)


def timed(objects, tile, device):
    """Every side ends by copying its result to the host, so no device work is left out."""
    times = []
    for _ in range(1 if device.type == "cpu" else 9):  # a GPU's first calls load or compile kernels
        start = time.perf_counter()
        ids = objects(tile)
        times.append(time.perf_counter() - start)
    return ids, statistics.median(times)


def race(label, tile, sides, rivals, settings, device, checkpoint):
    """Stock meets each of our precisions, and the other rivals meet the first."""
    before = {precision: timed(objects, tile, device)[1] for precision, objects in reversed(sides.items())}
    for name, load in rivals.items():
        their_ids, their_time = timed(load(settings, device, checkpoint), tile, device)
        print(f"{label}, {name}: {their_time:.3f} s, {their_ids.max()} objects")
        for precision in list(sides)[: None if load is stock else 1]:
            ids, after = timed(sides[precision], tile, device)
            limit = ENCODER_FLOPS[settings.model] / matrix_rate(device, precision)
            print(
                f"    priorsam in {precision}: {before[precision]:.3f} and {after:.3f} s,",
                f"{2 * their_time / (before[precision] + after):.1f}x,",
                f"agreement {object_agreement(ids, their_ids):.3f}, the encoder's products alone {limit:.3f} s",
                flush=True,
            )
            before[precision] = after


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, help="RGB images. The top left tile of each is used")
    parser.add_argument("--model", nargs="+", default=["vit_h", "vit_b"])
    parser.add_argument("--peers", action="store_true", help="also time the peers. Needs the `bench` extra")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--points-per-side", type=int, default=32)
    options = parser.parse_args()

    keep_freed_memory()
    device = choose_device(options.device)
    precisions = [choose_precision(name, device) for name in options.precision]
    rivals = {"stock": stock} | (peers(device) if options.peers else {})
    print(f"{describe_device(device, ', '.join(precisions))}, {torch.get_num_threads()} threads")
    for model in options.model:
        settings = PriorSettings(preset="paper", model=model, points_per_side=options.points_per_side)
        sides = {precision: ours(settings, device, precision, options) for precision in precisions}
        for path in options.images:
            tile = np.array(Image.open(path).convert("RGB"))[: settings.tile, : settings.tile]
            race(f"{model}, {path.name}", tile, sides, rivals, settings, device, options.checkpoint)


if __name__ == "__main__":
    main()
