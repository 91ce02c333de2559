"""Would int8 products in the encoder pay? Times them against the default precision, and compares the masks.

    python benchmarks/int8.py IMAGE... [--model vit_h]

This needs an x86 CPU.
"""

import argparse
import time
from pathlib import Path

import torch
from agreement import CPU, agreement, read_case
from scipy.linalg import hadamard
from torch import nn

from priorsam.pipeline.basics.devices import DTYPES, choose_precision
from priorsam.pipeline.priors.painting import paint_objects
from priorsam.pipeline.sam.generator import MaskGenerator
from priorsam.pipeline.sam.weights import load_sam
from priorsam.pipeline.store.settings import PriorSettings

# Turning each run of 64 channels spreads SAM's outliers, and changes no product.
TURN = torch.tensor(hadamard(64) / 8, dtype=torch.float32)
# Without VNNI, pairs of products are summed in 16 bits, so one side has to give up a bit.
WEIGHT_LEVELS = 127 if torch.cpu.get_capabilities().get("avx512_vnni") else 63


def quantise(rows, levels):
    rows = (rows.float().reshape(-1, 64) @ TURN).view(-1, rows.shape[-1])
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / levels
    return rows.div_(scales), scales


class Int8Linear(nn.Module):
    """oneDNN's kernel, with one scale for each output channel and one for each token."""

    def __init__(self, linear):
        super().__init__()
        weight, scales = quantise(linear.weight, WEIGHT_LEVELS)
        self.packed = torch.ops.onednn.qlinear_prepack(weight.round_().to(torch.int8), None)
        self.scales, self.zeros = scales[:, 0], torch.zeros(len(scales), dtype=torch.long)
        self.bias, self.out_features = linear.bias.float(), linear.out_features

    def forward(self, x):
        tokens, scales = quantise(x, 127)
        weight = self.packed, self.scales, self.zeros
        tokens = tokens.add_(128.5).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(tokens, 1.0, 128, *weight, None, 1.0, 0, torch.float32, "none", [], "")
        return torch.addcmul(self.bias, y, scales, out=y).view(*x.shape[:-1], -1).to(x.dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", help="RGB tiles. NAME.MODEL.png beside one is taken as its fp32 SGO")
    parser.add_argument("--model", default="vit_h")
    options = parser.parse_args()
    settings, dtype, sam = (
        PriorSettings(preset="paper", model=options.model),
        DTYPES[choose_precision("auto", CPU)],
        load_sam(options.model),
    )
    for block in sam.image_encoder.blocks:
        for name in ("attn.qkv", "attn.proj", "mlp.lin1", "mlp.lin2"):
            block.set_submodule(name, Int8Linear(block.get_submodule(name)))
    int8, default = MaskGenerator(sam, CPU, dtype), MaskGenerator.load(options.model, CPU, dtype)
    for path in map(Path, options.images):
        tile, reference = read_case(path, settings)
        start = time.perf_counter()
        ids = paint_objects(int8, tile, settings)
        middle = time.perf_counter()
        paint_objects(default, tile, settings)
        ratio = (time.perf_counter() - middle) / (middle - start)
        print(f"{path.stem}: {middle - start:.1f} s, {ratio:.2f}x, {agreement(ids, reference)}", flush=True)


if __name__ == "__main__":
    main()
