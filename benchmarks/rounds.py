"""Time `train` and `predict` on simulated clicks, and again after 20 more. SAM is not counted.

    python benchmarks/rounds.py MANIFEST STORE

STORE holds the priors of the manifest's training scenes, which are the ones that are mapped.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from clicks import simulated, sparse_manifest
from commands import CLI, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("manifest", "store"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()

    first, more = (simulated(options.manifest, 30, draw) for draw in range(2))
    with tempfile.TemporaryDirectory() as scratch:
        for number, clicks in enumerate(
            (first, np.concatenate([first, np.random.default_rng(0).choice(more, 20, False)])), 1
        ):
            manifest = sparse_manifest(options.manifest, clicks, folder := Path(scratch))
            training = run([*CLI, "train", manifest, "--priors", options.store.absolute(), "--out", "run"], folder)
            mapping = run([*CLI, "predict", "run", manifest, "--split", "train", "--out", "maps"], folder)
            print(
                f"Round {number}:", *(f"{s:.1f} s, {memory:,} MiB." for s, memory, _ in (training, mapping)), flush=True
            )


if __name__ == "__main__":
    main()
