"""`data init` and `data check` on a small and a large data set in each format. Each figure is a whole command.

python benchmarks/drafting.py [--sizes 1000 10000] [FORMAT...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import shapely

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import helpers

SIDE, NAMES = 64, ("roof", "water")
RINGS = np.array([[4, 4, 30, 6, 28, 30, 6, 26], [36, 30, 60, 34, 50, 60, 34, 50]])


def masks(folder, count):
    for i in range(count):
        helpers.write(folder / f"labels/{i}.png", helpers.blocks(SIDE, SIDE, i))
    return "images", "labels"


def geojson(folder, count):
    (folder / "labels").mkdir()
    for i in range(count):
        shapes = shapely.polygons(RINGS.reshape(2, -1, 2) + np.array(corner(i)))
        helpers.write_features(
            folder / f"labels/{i}.geojson", [(s, {"kind": name}) for s, name in zip(shapes, NAMES, strict=True)]
        )
    return "images", "labels"


def coco(folder, count):
    contents = {
        "images": [{"id": i, "file_name": f"{i}.tif", "width": SIDE, "height": SIDE} for i in range(count)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": i, "category_id": number, "segmentation": [ring]}
            for i in range(count)
            for number, ring in enumerate(RINGS.tolist())
        ],
    }
    (folder / "coco.json").write_text(json.dumps(contents))
    return ("coco.json",)


def labelme(folder, count):
    shapes = [{"label": name, "points": ring.reshape(-1, 2).tolist()} for name, ring in zip(NAMES, RINGS, strict=True)]
    for i in range(count):
        contents = {"shapes": shapes, "imagePath": f"{i}.tif", "imageWidth": SIDE, "imageHeight": SIDE}
        (folder / f"images/{i}.json").write_text(json.dumps(contents))
    return ("images",)


def yolo(folder, count):
    (folder / "labels").mkdir()
    for i in range(count):
        rows = (" ".join(map(str, [number, *ring / SIDE])) for number, ring in enumerate(RINGS))
        (folder / f"labels/{i}.txt").write_text("\n".join(rows))
    (folder / "data.yaml").write_text(f"train: images\nnames: {list(NAMES)}")
    return ("data.yaml",)


def cvat(folder, count):
    shapes = "".join(
        f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in ring.reshape(-1, 2))}"/>'
        for name, ring in zip(NAMES, RINGS, strict=True)
    )
    images = "".join(f'<image name="{i}.tif" width="{SIDE}" height="{SIDE}">{shapes}</image>' for i in range(count))
    (folder / "annotations.xml").write_text(f"<annotations>{images}</annotations>")
    return ("annotations.xml",)


def corner(number):
    return 100 * (number % 100), 100 * (number // 100)


def seconds(folder, *words):
    start, environment = time.perf_counter(), os.environ | {"PRIORSAM_CACHE": str(folder / ".cache")}
    subprocess.run(helpers.command(*words), cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def measure(make, count):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for i in range(count):
            place = helpers.ORIGIN @ helpers.Affine.translation(*corner(i))
            helpers.write(folder / f"images/{i}.tif", helpers.picture(np.zeros((SIDE, SIDE), int), i), transform=place)
        return seconds(folder, "data", "init", *make(folder, count), "--out", "m.toml"), seconds(
            folder, "data", "check", "m.toml"
        )


if __name__ == "__main__":
    formats = {make.__name__: make for make in (masks, geojson, coco, labelme, yolo, cvat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"of {', '.join(formats)}. By default all")
    parser.add_argument("--sizes", type=int, nargs=2, default=(1000, 10_000), help="chips")
    options = parser.parse_args()
    for name in options.formats or formats:
        small, large = (measure(formats[name], count) for count in options.sizes)
        cells = [f"{a:.1f} s, {b:.1f} s: {b / a:.1f}x" for a, b in zip(small, large, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
