"""Time each command and its Python function on a small scene and on one ten times as large, with peak memory.

    python benchmarks/commands.py

Each figure is a process of its own. A function's time leaves out its imports. This needs Linux and the `onnx` extra.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHAPES = {"1x": (1024, 1024), "10x": (2048, 5120)}
# The scene is drawn by another process, because a child's peak memory starts from its parent's.
DRAW = """
import numpy, rasterio
from priorsam.model.demo.town import draw_town
image, labels = draw_town({0}, {1}, seed=7)
place = dict(crs="EPSG:32632", transform=rasterio.Affine(0.3, 0, 5e5, 0, -0.3, 54e5), height={0}, width={1})
for name, bands in (("town.tif", image), ("labels.tif", labels[None])):
    with rasterio.open(name, "w", count=len(bands), dtype="uint8", tiled=True, **place) as file:
        file.write(bands)
"""
# Each command's words, its function's call, and what it writes. Each needs the outputs of those above it.
COMMANDS = {
    "data init": (
        "town.tif labels.tif --out m.toml",
        "draft_manifest('town.tif', 'labels.tif', 'm.toml')",
        "m.toml m.aoi",
    ),
    "data check": ("m.toml --out c.png", "check_data('m.toml', out='c.png')", "c.png"),
    "priors build": ("m.toml --out s --model vit_b", "build_priors('m.toml', 's', model='vit_b')", "s"),
    "priors status": ("s", "store_status('s')", ""),
    "priors preview": ("s --out p.png", "preview_priors('s', 'p.png')", "p.png"),
    "priors score": ("m.toml --priors s", "score_priors('m.toml', 's')", ""),
    "priors export": ("s --out e --vector", "export_priors('s', 'e', vector=True)", "e"),
    "train": ("m.toml --priors s --out r --steps 20", "train('m.toml', 'r', priors='s', steps=20)", "r"),
    "evaluate": ("r m.toml --split train", "evaluate('r', 'm.toml', split='train')", "r/evaluation"),
    "predict": ("r town.tif --out map.tif", "predict('r', 'town.tif', 'map.tif')", "map.tif"),
    "score": ("map.tif m.toml --split train", "score('map.tif', 'm.toml', split='train')", ""),
    "sample": ("map.tif --out k.gpkg", "sample('map.tif', 'k.gpkg')", "k.gpkg"),
    "compare": ("r r", "compare('r', 'r')", ""),
    "export": ("r --out r.onnx", "export_onnx('r', 'r.onnx')", "r.onnx"),
}
CLI = [str(Path(sys.executable).with_name("priorsam"))]


def run(words, folder, status=0, cwd=None):
    """Wall seconds, peak MiB, and the last line printed."""
    start, environment = time.perf_counter(), os.environ | {"PRIORSAM_CACHE": str(folder / "cache")}
    with subprocess.Popen(
        words, cwd=cwd or folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        printed = child.stdout.read().decode()
        _, ending, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(ending) != status:
        sys.exit(printed)
    return time.perf_counter() - start, usage.ru_maxrss >> 10, printed.strip().rpartition("\n")[2]


def clear(folder, names):
    for path in (folder / name for name in names):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def measure(name, folder):
    words, call, outputs = COMMANDS[name]
    clear(folder, [*outputs.split(), "cache"])
    seconds, memory, _ = run([*CLI, *name.split(), *words.split()], folder)
    clear(folder, [*outputs.split(), "cache"])
    code = f"import time, priorsam; priorsam.{call.partition('(')[0]}; t = time.time(); priorsam.{call}\n"
    code += "print(time.time() - t)"
    _, call_memory, call_seconds = run([sys.executable, "-c", code], folder)
    return [f"{seconds:.2f} s, {memory:,} MiB", f"{float(call_seconds):.2f} s, {call_memory:,} MiB"]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for size, shape in SHAPES.items():
            Path(scratch, size).mkdir()
            run([sys.executable, "-c", DRAW.format(*shape)], Path(scratch, size))
        for words, status in (("--help", 0), ("train --no-such-flag", 2)):
            times = sorted(run([*CLI, *words.split()], Path(scratch), status)[0] for _ in range(5))
            print(f"priorsam {words}: {times[2]:.2f} s")
        print("\n| | Command | Function | Command, 10x | Function, 10x |\n|---|---|---|---|---|")
        for name in COMMANDS:
            cells = [cell for size in SHAPES for cell in measure(name, Path(scratch, size))]
            print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
