"""This checkout against an older one, side by side: a tile at the paper's settings, and `predict` with the defaults.

    git worktree add ../old 99959d8
    python benchmarks/speed.py ../old IMAGE [--only tile predict]
    python benchmarks/speed.py ../old IMAGE --train MANIFEST --priors STORE --out RUN

IMAGE is 8-bit RGB, and is mirrored to the size that is needed. Each figure is a process of its own. The networks train
for one step, since their weights do not change their speed. `--train` instead times a whole run, in old steps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import numpy as np
import torch
from PIL import Image
from priors import ENCODER_FLOPS, matrix_rate

from priorsam.pipeline.basics.devices import DTYPES, choose_precision

FOLDERS = ("cli", "model", "pipeline", "data_manifests")
TILE = """
import sys, time, numpy, torch
from PIL import Image
from priorsam.pipeline.sam.generator import MaskFilters, MaskGenerator, to_frame

dtype, options = getattr(torch, sys.argv[1]), dict.fromkeys(sys.argv[2:], True)
if "{side}" == "new":
    from priorsam.pipeline.basics.guest import keep_freed_memory
    keep_freed_memory()
generator = MaskGenerator.load("vit_h", torch.device("cpu"), dtype, **options)
tile = to_frame(numpy.array(Image.open("tile.png")))
start = time.perf_counter()
embedding, encoder = generator.embed(tile), time.perf_counter() - start
for _ in range(1 + ("compiled" in options)):
    start = time.perf_counter()
    generator.decode(embedding, (512, 512), MaskFilters())
print(f"encoder {{encoder:.1f}} s, decoder {{time.perf_counter() - start:.1f}} s")
"""
MANIFEST = """
classes = [{ name = "dark", value = 0 }, { name = "light", value = 1 }]
scenes = [{ image = "tile.png", label = "labels.png" }]
"""
NO_BF16 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def run(folder, side, *words, **variables):
    """Seconds, and what it printed."""
    start, environment = (
        time.perf_counter(),
        os.environ | variables | {"PYTHONPATH": str(folder / side) * (side == "old")},
    )
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout.strip()


def tiles(folder):
    native = choose_precision("auto", cpu := torch.device("cpu"))
    dtype = str(DTYPES[native]).removeprefix("torch.")
    print(f"The encoder's products in {native}: {ENCODER_FLOPS['vit_h'] / matrix_rate(cpu, native):.1f} s")
    rows = [("old", [dtype], {}), *(("new", [dtype, *more], {}) for more in ([], ["compiled"], ["int8"]))]
    if native == "bf16":
        rows += [("old", ["float32"], NO_BF16), ("new", ["float32", "int8"], NO_BF16)]
    for side, words, variables in rows:
        printed = run(folder, side, "-c", TILE.format(side=side), *words, **variables)[1]
        print(f"{side}, {' '.join(words)}{', AVX2 only' * bool(variables)}: {printed}", flush=True)


def maps(folder, image, megapixels, old_megapixels):
    """The old release's SAM may be given less imagery. Its time is then scaled up from the tiles that it built."""

    def command(side, *words):
        return run(folder, side, "-m", "priorsam.cli", *words)[0]

    for name, count in (("whole", megapixels), ("part", old_megapixels)):
        height = 1024 * (2 - count % 2)
        width = 2**20 * count // height
        Image.fromarray(np.pad(image, [(0, height), (0, width), (0, 0)], "symmetric")[:height, :width]).save(
            folder / f"{name}.tif"
        )
    seconds = {}
    for name, side, flags in (("new", "new", []), ("vit_b", "new", ["--model", "vit_b"]), ("old", "old", [])):
        command(side, "priors", "build", "m.toml", "--out", f"{name}.zarr", *flags)
        command(
            side, "train", "m.toml", "--priors", f"{name}.zarr", "--out", f"run-{name}", "--steps", 1, "--batch-size", 2
        )
        mapping = "predict", f"run-{name}", "part.tif" if side == "old" else "whole.tif", "--out"
        seconds[name] = [command(side, *mapping, f"{name}-{turn}.tif") for turn in range(2)]
    # With no priors the old network does the same work on a blank layer, which is no slower.
    stored = command("old", "predict", "run-old", "whole.tif", "--out", "old-2.tif", "--no-priors")
    fresh = stored + (seconds["old"][0] - seconds["old"][1]) * megapixels / old_megapixels
    print(f"old: {fresh:.0f} s with SAM, from {seconds['old'][0]:.0f} s on {old_megapixels} MP. {stored:.1f} s without")
    for name in ("new", "vit_b"):
        first, again = seconds[name]
        print(f"{name}: {first:.1f} s, {fresh / first:.1f}x. With stored priors {again:.1f} s, {stored / again:.1f}x")


def training(folder, words):
    """The old steps read no priors, which makes them quicker. Its first run only fills the caches."""
    old = "-m", "priorsam.cli", "train", "m.toml", "--fusion", "none", "--out"
    _, short, long = (run(folder, "old", *old, i, "--steps", steps)[0] for i, steps in enumerate((1, 2, 8)))
    seconds, memory, _ = commands.run([*commands.CLI, "train", *words], folder, cwd=Path())
    step = (long - short) / 6
    print(f"{seconds:.0f} s in {memory:,} MiB: {seconds / step:.0f} old steps of {step:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="a checkout of release 0.1.0")
    parser.add_argument("image")
    parser.add_argument("--only", nargs="+", choices=["tile", "predict"], default=["tile", "predict"])
    parser.add_argument("--megapixels", type=int, default=10)
    parser.add_argument("--old-megapixels", type=int, help="fewer, for the old release's SAM")
    parser.add_argument("--train", nargs=argparse.REMAINDER, help="the arguments of `priorsam train`")
    options = parser.parse_args()

    image = np.array(Image.open(options.image).convert("RGB"))
    with tempfile.TemporaryDirectory() as scratch:
        (package := (folder := Path(scratch)) / "old/priorsam").mkdir(parents=True)
        (package / "__init__.py").touch()
        for name in FOLDERS:
            (package / name).symlink_to(options.old.absolute() / name)
        Image.fromarray(tile := image[:512, :512]).save(folder / "tile.png")
        Image.fromarray(np.uint8(tile[..., 0] > np.median(tile))).save(folder / "labels.png")
        (folder / "m.toml").write_text(MANIFEST)
        if options.train:
            training(folder, options.train)
            return
        if "tile" in options.only:
            tiles(folder)
        if "predict" in options.only:
            maps(folder, image, options.megapixels, options.old_megapixels or options.megapixels)


if __name__ == "__main__":
    main()
