"""What the steps after the network cost, and how right they are.

python benchmarks/delivery.py cost MAP.tif              time and memory at 4, 40 and 400 megapixels of such a map
python benchmarks/delivery.py intervals MAPS MANIFEST   how often 95% intervals cover the test split's true areas
python benchmarks/delivery.py squares RUN MANIFEST CLASS   polygons against the test split's outlines
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import shapely

import priorsam
from priorsam.model.inference.delivery import KINDS, Finish
from priorsam.model.scoring.estimates import allocate, estimate
from priorsam.pipeline.geometry.grid import Grid
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.labels.legends import legend_of
from priorsam.pipeline.manifests.manifest import LandClass
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.scenes.source import open_manifest
from priorsam.pipeline.vectors.features import features_on

STEPS = {
    "the map alone": (),
    "legend, areas and --min-area 5": ("legend", "areas"),
    "those and --vector": ("legend", "areas", "vector"),
}
ENDINGS = {"map": "tif", "legend": "tif.aux.xml", "areas": "csv", "vector": "gpkg"}


def deliver(path, side, kinds):
    source = Raster(path)
    classes = [LandClass(name=entry.name) for entry in legend_of(source).values()]
    tile, grid = source.band(Window(0, 0, 1024, 1024)), Grid((side, side), source.grid.transform, source.grid.wkt)
    block = np.stack([np.pad(tile, [(0, 2048 - n) for n in tile.shape], "symmetric")] * 2)
    pieces = ((window, block[:, : window.height, : window.width]) for window in Tiling(grid.shape, 2048).windows())
    with tempfile.TemporaryDirectory() as folder:
        outputs = {
            kind: KINDS.get(kind, Output)(Path(folder, f"m.{ENDINGS[kind]}"), Origin()) for kind in ("map", *kinds)
        }
        finish, start = Finish(classes, 5 * bool(kinds), 0, range(len(classes)), (), None), time.perf_counter()
        finish.write_map(pieces, grid, outputs)
        finish.write_sidecars(outputs)
    return f"{time.perf_counter() - start:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:,} MiB"


def cost(path, *sides):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, kinds in STEPS.items():
            cells = [pool.submit(deliver, path, int(side), kinds).result() for side in sides or (2000, 6325, 20000)]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


def intervals(maps, manifest):
    """A stratified sample of pixels is a multinomial draw from each row of the map's confusion matrix."""
    scores, rng = priorsam.score(maps, manifest), np.random.default_rng(0)
    pixels = np.array(scores.confusion).T
    for points in (300, 1000, 3000):
        hits = []
        for _ in range(2000):
            counts = rng.multinomial(allocate(pixels.sum(1), points), pixels / pixels.sum(1, keepdims=True))
            areas = [each.area for each in estimate(counts, pixels.sum(1), list(scores.classes)).classes.values()]
            hits.append(
                [abs(area.estimate - true) <= area.margin for area, true in zip(areas, pixels.sum(0), strict=True)]
            )
        by_class = ", ".join(
            f"{name} {share:.0%}" for name, share in zip(scores.classes, np.mean(hits, 0), strict=True)
        )
        print(f"{points} points: {np.mean(hits):.1%} ({by_class})")


def squares(run, manifest, land):
    [scene] = open_manifest(manifest)[0].split("test")
    truth = features_on(scene.label, None, scene.imagery).shapes
    print(f"The labels: {shapely.count_coordinates(truth) / len(truth):.1f} vertices a polygon")
    for name, flags in (("as traced", {}), ("--simplify 3", {"simplify": 3}), ("--square", {"square": land})):
        with tempfile.TemporaryDirectory() as folder:
            _, layer = priorsam.predict(
                run, scene.image, f"{folder}/m.tif", vector=f"{folder}/m.gpkg", classes=land, min_area=5, **flags
            )
            ours = features_on(str(layer), None, scene.imagery).shapes
        a, b = shapely.union_all(ours), shapely.union_all(truth)
        vertices = shapely.count_coordinates(ours) / len(ours)
        print(f"{name}: IoU {(a & b).area / (a | b).area:.3f}, {vertices:.1f} vertices a polygon")


if __name__ == "__main__":
    if not (work := {"cost": cost, "intervals": intervals, "squares": squares}.get("".join(sys.argv[1:2]))):
        sys.exit(__doc__)
    work(*sys.argv[2:])
