"""Time one tile through priorsam and through the stock generator, and compare their masks.

python benchmarks/priors.py IMAGE [--model vit_h vit_b] [--device auto] [--precision auto]
"""

import argparse
import time

import numpy as np
import torch
from PIL import Image
from stock import object_agreement, stock_objects

from priorsam.pipeline.devices import DTYPES, choose_device, choose_precision, describe_device
from priorsam.pipeline.priors.painting import paint_objects
from priorsam.pipeline.priors.settings import PriorSettings
from priorsam.pipeline.sam.generator import MaskGenerator
from priorsam.pipeline.sam.weights import load_sam


def timed(function, device, *arguments):
    """Both sides end by copying their result to the host, so no device work is left out."""
    if device.type != "cpu":
        function(*arguments)  # kernels load on first use
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="an RGB image. Its top left tile is used")
    parser.add_argument("--model", nargs="+", default=["vit_h", "vit_b"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()

    device = choose_device(options.device)
    precision = choose_precision(options.precision, device)
    print(f"{describe_device(device, precision)}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for model in options.model:
        settings = PriorSettings(model=model)
        tile = np.array(Image.open(options.image).convert("RGB"))[: settings.tile, : settings.tile]
        generator = MaskGenerator(load_sam(model), device, DTYPES[precision])
        ours, our_time = timed(paint_objects, device, generator, tile, settings)
        del generator
        theirs, stock_time = timed(stock_objects, device, load_sam(model).to(device), tile, settings)
        print(
            f"{model}: stock {stock_time:.2f} s, priorsam {our_time:.2f} s, {stock_time / our_time:.1f}x. "
            f"{theirs.max()} objects, agreement {object_agreement(ours, theirs):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
