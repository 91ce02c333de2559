"""Time and peak memory on large inputs, with a stand-in for SAM. Each measurement is a process of its own.

python benchmarks/scale.py [planning] [polygons] [tiles] [maps] [loader]
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import shapely

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import helpers

from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.priors.workers import Workers
from priorsam.pipeline.scenes.tiles import Tiling

SQUARES = np.kron(np.arange(64, dtype=np.uint16).reshape(8, 8), np.ones((64, 64), np.uint16))


class Constant(helpers.Regions):
    """Costs nothing, so that all the time is the driver's and the store's."""

    def __call__(self, tile, settings):
        return SQUARES[: tile.shape[0], : tile.shape[1]]


def _measured(function, arguments):
    start = time.perf_counter()
    note = function(*arguments)
    # ru_maxrss would include the parent's peak, which survives exec.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    cpu = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
    mebibytes = int(peak.split()[1]) >> 10
    return f"{time.perf_counter() - start:.1f} s (process CPU {cpu:.1f} s), {mebibytes:,} MiB. {note or ''}"


def measure(name, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"{name}: {pool.submit(_measured, function, arguments).result()}", flush=True)


def mosaic(folder, side, places, source_side=2000):
    part = helpers.write(
        folder / f"part{source_side}.tif", helpers.picture(helpers.blocks(source_side, source_side)), tiled=True
    )
    return helpers.write_vrt(
        folder / f"city{side}.vrt", (side, side), [(part, *place, source_side) for place in places]
    )


def plan(source, store):
    """One shard of very many, so that the scenes are recorded and a single tile is built."""
    report = build_priors(source, store, options=BuildOptions(device="cpu", segmenter=Constant(), shard=(0, 10**9)))
    return f"{report.tiles_total:,} tiles"


def planning(folder):
    places = np.random.default_rng(0).integers(0, 198_000, (100, 2)).tolist()
    measure("Plan a 200,000 px VRT with 100 sources of 2,000 px", plan, mosaic(folder, 200_000, places), folder / "a")
    for i in range(20_000):
        helpers.write(folder / f"images/{i}.tif", np.random.default_rng(i).integers(0, 255, (3, 64, 64), np.uint8))
        (folder / f"images/{i}.png").touch()
    manifest = helpers.write_manifest(folder, helpers.scene_table("images/{n}.tif", "images/{n}.png"))
    measure("Plan a manifest of 20,000 scenes", plan, manifest, folder / "b")


def burn(manifest):
    from priorsam.pipeline.scenes.labels import open_labels
    from priorsam.pipeline.scenes.source import open_manifest

    source, contents = open_manifest(manifest)
    labels = open_labels(source.scenes[0], contents)
    windows = Tiling(source.scenes[0].imagery.grid.shape, 1024).windows()
    return f"{sum(np.count_nonzero(labels.read(window)) for window in windows):,} pixels"


def polygons(folder):
    from priorsam.pipeline.scenes.raster import Raster
    from priorsam.pipeline.scenes.vectors import write_polygons

    classes = '[[classes]]\nname = "no"\nbackground = true\n[[classes]]\nname = "roof"\n'
    for count in (10_000, 100_000):
        side = int(50 * count**0.5)
        image, (x, y) = (
            helpers.write_vrt(folder / "a.vrt", (side, side), []),
            np.random.default_rng(0).uniform(0, side, (2, count)),
        )
        write_polygons(folder / "l.geojson", shapely.box(x, y, x + 20, y + 15), {}, Raster(str(image)).grid, "")
        manifest = helpers.write_manifest(folder, helpers.scene_table("a.vrt", "l.geojson", aoi="all"), classes=classes)
        measure(f"Read, reproject and burn {count:,} polygons", burn, manifest)


def build(source, store, tile, workers):
    memory, started = {}, []

    def progress(stage, done, total):
        if stage == "Building priors" and done in (1, total // 10, total // 2, total):
            started.append(time.perf_counter())
            memory[done] = psutil.Process().memory_info().rss >> 20

    how = BuildOptions(device="cpu", segmenter=Constant(), workers=Workers(workers))
    built = build_priors(source, store, options=how, progress=progress, tile=tile).tiles_built
    return (
        f"{built:,} tiles at {built / (started[-1] - started[0]):.0f}/s. MiB by tiles done: {memory}"
        if built
        else "Nothing to do"
    )


def tiles(folder, count=100_000, tile=512):
    side = (int(count**0.5) + 1) * tile
    image = folder / "blank.tif"
    with helpers.open_dataset(
        str(image),
        "w",
        driver="GTiff",
        height=side,
        width=side,
        count=3,
        dtype="uint8",
        tiled=True,
        sparse_ok=True,
        blockxsize=tile,
        blockysize=tile,
    ):
        pass
    measure(f"Build {tile} px tiles on 2 local workers", build, image, folder / "s", tile, 2)
    measure("Resume that finished store", build, image, folder / "s", tile, 2)


def small_run(folder):
    from priorsam.model.training.train import train

    helpers.build(manifest := helpers.make_dataset(folder, ("train", "val"), (256, 256)), folder / "s", tile=512)
    train(
        manifest,
        folder / "run",
        priors=folder / "s",
        steps=20,
        batch_size=2,
        **helpers.TINY | {"crop": 256, "width": 8},
    )


def write_map(folder, image):
    from priorsam.model.inference.predict import predict
    from priorsam.model.inference.predictor import MapOptions

    predict(folder / "run", image, folder / "map.tif", options=MapOptions(priors=image.with_suffix(".zarr")))


def export(folder, image):
    from priorsam.pipeline.priors.export import export_priors

    export_priors(image.with_suffix(".zarr"), folder / "export")


def maps(folder):
    measure("Train a small network", small_run, folder)
    for side in (2000, 20_000):
        image = mosaic(folder, side, [(y, x) for y in range(0, side, 2000) for x in range(0, side, 2000)])
        helpers.build(image, image.with_suffix(".zarr"), Constant(), tile=512)
        measure(f"predict, {side:,} px a side", write_map, folder, image)
        measure(f"priors export, {side:,} px a side", export, folder, image)


def crops(manifest, store):
    from priorsam.model.training.data import load_data

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    training, start = load_data(manifest, store).training, time.perf_counter()
    for i in range(500):
        training[i]
    return f"{500 / (time.perf_counter() - start):.0f} crops/s on one core"


def loader(folder):
    truth = helpers.blocks(2048, 2048)
    helpers.write(folder / "l.png", truth)
    helpers.write_features(folder / "l.geojson", helpers.polygons(truth))
    classes = helpers.CLASSES.replace("value = 0", "background = true")
    by_name = classes.replace("value = 1", "").replace("value = 2", "")
    for image, label in (("a.png", "l.png"), ("b.tif", "l.png"), ("b.tif", "l.geojson")):
        helpers.write(folder / image, helpers.picture(truth))
        table = helpers.scene_table(image, label, aoi="all", label_field="kind")
        manifest = helpers.write_manifest(folder, table, classes=by_name if "json" in label else helpers.CLASSES)
        helpers.build(manifest, folder / "s", tile=512)
        measure(f"Load crops of {image} and {label}", crops, manifest, folder / "s")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (planning, polygons, tiles, maps, loader)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}. By default all")
    for name in parser.parse_args().cases or cases:
        os.environ["PRIORSAM_CACHE"] = scratch = tempfile.mkdtemp()
        try:
            cases[name](Path(scratch))
        finally:
            shutil.rmtree(scratch)
