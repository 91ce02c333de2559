"""Time drone frames from file to map with the defaults, on a host with no network.

    python benchmarks/frame.py IMAGE CHECKPOINT FOLDER [--model vit_h] [--frames 24] [--side 2048]

Each frame repeats IMAGE. The network starts from random weights, which do not change its speed. FOLDER keeps a
manifest and its priors, which network.py can use.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image

import priorsam

MANIFEST = """
classes = [{ name = "dark", value = 0 }, { name = "light", value = 1 }]
scenes = [{ image = "scene.png", label = "labels.png" }]
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("image", "checkpoint", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="vit_h")
    parser.add_argument("--frames", type=int, default=24)
    parser.add_argument("--side", type=int, default=2048)
    parser.add_argument("--points-per-side", type=int, default=16)
    options = parser.parse_args()

    folder, side = options.folder, options.side
    frame = np.pad(np.array(Image.open(options.image)), [(0, side), (0, side), (0, 0)], "wrap")[:side, :side]
    for i in range(options.frames + 1):
        (path := folder / ("frames" if i else "first") / f"{i}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(frame, i, 1)).save(path, quality=90)
    Image.fromarray(frame).save(folder / "scene.png")
    Image.fromarray(np.uint8(frame[..., 0] > np.median(frame))).save(folder / "labels.png")
    (manifest := folder / "m.toml").write_text(MANIFEST)

    sam = {"model": options.model, "checkpoint": options.checkpoint, "points_per_side": options.points_per_side}
    priorsam.build_priors(manifest, store := folder / "priors.zarr", **sam)
    priorsam.train(manifest, run := folder / "run", priors=store, recipe="frozen", pretrained=False, steps=1)
    priorsam.predict(run, folder / "first", folder / "warm")
    for what in ("SAM included", "with stored priors"):
        start = time.perf_counter()
        maps = priorsam.predict(run, folder / "frames", folder / what)
        print(f"A {side} px frame, {what}: {(time.perf_counter() - start) / len(maps):.2f} s", flush=True)


if __name__ == "__main__":
    main()
