"""Time one tile through priorsam and through the stock generator, and compare their masks.

python benchmarks/priors.py IMAGE [--model vit_h vit_b] [--peers] [--device auto] [--precision bf16 fp32]
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import torch
from peers import peers, stock
from PIL import Image
from stock import object_agreement

from priorsam.pipeline.devices import DTYPES, choose_device, choose_precision, describe_device
from priorsam.pipeline.priors.cost import ENCODER_FLOPS, matrix_rate
from priorsam.pipeline.priors.painting import paint_objects
from priorsam.pipeline.priors.settings import PriorSettings
from priorsam.pipeline.sam.generator import MaskGenerator
from priorsam.pipeline.sam.weights import load_sam


def ours(settings, device, precision):
    return partial(paint_objects, MaskGenerator(load_sam(settings.model), device, DTYPES[precision]), settings=settings)


def timed(objects, tile, device):
    """Every side ends by copying its result to the host, so no device work is left out."""
    times = []
    for _ in range(1 if device.type == "cpu" else 7):  # a GPU's first calls load or compile kernels
        start = time.perf_counter()
        ids = objects(tile)
        times.append(time.perf_counter() - start)
    return ids, statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="an RGB image. Its top left tile is used")
    parser.add_argument("--model", nargs="+", default=["vit_h", "vit_b"])
    parser.add_argument("--peers", action="store_true", help="also time the peers. Needs the `bench` extra")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", nargs="+", default=["auto"])
    options = parser.parse_args()

    device = choose_device(options.device)
    precisions = [choose_precision(name, device) for name in options.precision]
    print(f"{describe_device(device, ', '.join(precisions))}, {torch.get_num_threads()} threads")
    for model in options.model:
        settings, results = PriorSettings(model=model), {}
        tile = np.array(Image.open(options.image).convert("RGB"))[: settings.tile, : settings.tile]
        for precision in precisions:
            ids, seconds = results[precision] = timed(ours(settings, device, precision), tile, device)
            limit = f"the encoder's products alone {ENCODER_FLOPS[model] / matrix_rate(device, precision):.3f} s"
            print(f"{model}, priorsam in {precision}: {seconds:.3f} s, {ids.max()} objects, {limit}", flush=True)
        for name, load in ({"stock": stock} | (peers(device) if options.peers else {})).items():
            ids, seconds = timed(load(settings, device), tile, device)
            figures = [
                f"{precision} {seconds / our_time:.1f}x, agreement {object_agreement(our_ids, ids):.3f}"
                for precision, (our_ids, our_time) in results.items()
            ]
            print(f"{model}, {name}: {seconds:.3f} s", *figures, sep="; ", flush=True)


if __name__ == "__main__":
    main()
