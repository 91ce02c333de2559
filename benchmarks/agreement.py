"""Agreement of bf16 priors with fp32 ones, on any CPU.

    python benchmarks/agreement.py IMAGE... [--model vit_h]

Where a CPU has no bf16 unit, products take bf16 inputs, sum in float32 and round to bf16, as such a unit does.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from stock import object_agreement
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from priorsam.pipeline.basics.devices import choose_precision
from priorsam.pipeline.priors.painting import boundaries, paint_objects
from priorsam.pipeline.sam.generator import MaskGenerator
from priorsam.pipeline.store.settings import PriorSettings

CPU = torch.device("cpu")
PRODUCTS = {"linear", "matmul", "einsum", "baddbmm_", "scaled_dot_product_attention"}


class Bf16Unit(TorchDispatchMode):
    """The same rounding as torch's own fallback, at the speed of float32."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__.split(".")[0], kwargs or {}
        first = args[1][0] if name == "einsum" else args[0] if args else None
        if name not in PRODUCTS or first.dtype != torch.bfloat16:
            return function(*args, **kwargs)
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        result = function(*wide_args, **wide_kwargs)
        return first.copy_(result) if name.endswith("_") else result.bfloat16()


def boundary_agreement(ids, reference):
    """F1 of boundary pixels, within one pixel."""
    ours, theirs, square = boundaries(ids), boundaries(reference), np.ones((3, 3))
    precision, recall = (
        ndimage.binary_dilation(theirs, square)[ours].mean(),
        ndimage.binary_dilation(ours, square)[theirs].mean(),
    )
    return 2 * precision * recall / (precision + recall)


def agreement(ids, reference):
    return f"objects {object_agreement(ids, reference):.3f}, boundaries {boundary_agreement(ids, reference):.3f}"


def read_case(path, settings):
    """A tile, and its objects in fp32."""
    tile, stored = np.array(Image.open(path).convert("RGB")), path.with_suffix(f".{settings.model}.png")
    if stored.exists():
        return tile, np.array(Image.open(stored))
    return tile, paint_objects(MaskGenerator.load(settings.model, CPU, torch.float32), tile, settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", help="RGB tiles. NAME.MODEL.png beside one is taken as its fp32 SGO")
    parser.add_argument("--model", default="vit_h")
    options = parser.parse_args()
    settings = PriorSettings(preset="paper", model=options.model)
    rounded = MaskGenerator.load(options.model, CPU, torch.bfloat16)
    for path in map(Path, options.images):
        tile, reference = read_case(path, settings)
        with nullcontext() if choose_precision("auto", CPU) == "bf16" else Bf16Unit():
            ids = paint_objects(rounded, tile, settings)
        print(f"{path.stem}: {agreement(ids, reference)}", flush=True)


if __name__ == "__main__":
    main()
