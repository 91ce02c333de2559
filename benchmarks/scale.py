"""Time and peak memory on large inputs, with a stand-in for SAM. Each measurement is a process of its own.

python benchmarks/scale.py [planning] [polygons] [tiles] [maps] [loader] [growth]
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
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import shapely
from affine import Affine
from scipy import ndimage

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import helpers

from priorsam.pipeline.geometry.tiles import Tiling
from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.priors.workers import Workers

SQUARES = np.kron(np.arange(64, dtype=np.uint16).reshape(8, 8), np.ones((64, 64), np.uint16))
ROOFS = '[[classes]]\nname = "no"\nbackground = true\n[[classes]]\nname = "roof"\n'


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
    return time.perf_counter() - start, cpu, int(peak.split()[1]) >> 10, note


def measure(name, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, cpu, mebibytes, note = pool.submit(_measured, function, arguments).result()
    print(f"{name}: {seconds:.1f} s (process CPU {cpu:.1f} s), {mebibytes:,} MiB. {note or ''}", flush=True)
    return seconds, mebibytes


def mosaic(folder, side, places, source_side=2000):
    part = helpers.write(
        folder / f"part{source_side}.tif", helpers.picture(helpers.blocks(source_side, source_side)), tiled=True
    )
    return helpers.write_vrt(
        folder / f"city{side}.vrt", (side, side), [(part, *place, source_side) for place in places]
    )


def plan(source, store):
    """One shard of very many, so that the scenes are recorded and a single tile is built."""
    report = build_priors(
        source, store, options=BuildOptions(device="cpu", segmenter=Constant(), shard=(0, 10**9)), tile=512
    )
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
    from priorsam.pipeline.labels.reading import open_labels
    from priorsam.pipeline.scenes.source import open_manifest

    source, contents = open_manifest(manifest)
    labels = open_labels(source.scenes[0], contents)
    windows = Tiling(source.scenes[0].imagery.grid.shape, 1024).windows()
    return f"{sum(np.count_nonzero(labels.read(window)) for window in windows):,} pixels"


def polygons(folder):
    for count in (10_000, 100_000):
        side = int(50 * count**0.5)
        helpers.write_vrt(folder / "a.vrt", (side, side), [])
        x, y = np.random.default_rng(0).uniform(0, side, (2, count))
        helpers.write_features(folder / "l.geojson", [(box, {}) for box in shapely.box(x, y, x + 20, y + 15)])
        manifest = helpers.write_manifest(folder, helpers.scene_table("a.vrt", "l.geojson", aoi="all"), classes=ROOFS)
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


def small_run(folder, steps=20, crop=256):
    from priorsam.model.training.train import train

    helpers.build(manifest := helpers.make_dataset(folder, ("train", "val"), (256, 256)), folder / "s", tile=512)
    train(
        manifest,
        folder / "run",
        priors=folder / "s",
        steps=steps,
        batch_size=2,
        **helpers.TINY | {"crop": crop, "width": 8},
    )


def write_map(folder, image):
    from priorsam.model.inference.predict import predict
    from priorsam.model.inference.predictor import MapOptions

    predict(folder / "run", image, image.with_suffix(".map.tif"), options=MapOptions(priors=image.with_suffix(".zarr")))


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


def check(manifest):
    from priorsam.pipeline.scenes.check import check_data

    assert not (faults := check_data(manifest).faults), faults


def write_layer(path, shapes):
    import pyogrio.raw

    placed = shapely.transform(shapes, lambda xy: np.column_stack(helpers.ORIGIN @ tuple(xy.T)))
    pyogrio.raw.write(path, shapely.to_wkb(placed), [], [], geometry_type="Polygon", crs=helpers.UTM)


def resampled(folder, times):
    side = round(4000 * times**0.5)
    for name, pixels in (("a", np.full((3, side, side), 90, np.uint8)), ("l", np.ones((side, side), np.uint8))):
        helpers.write(folder / f"{name}.tif", pixels, tiled=True, compress="deflate", nodata=255)
    return check, helpers.write_manifest(folder, helpers.scene_table("a.tif", "l.tif"), head="resolution = 5")


def country(folder, times, suffix=".gpkg"):
    y, x = 200 * np.array(np.divmod(np.arange(50_000 * times), 700))
    write_layer(folder / f"l{suffix}", shapely.box(x, y, x + 40, y + 40))
    helpers.write(folder / "a.tif", helpers.picture(helpers.blocks(512, 512)))
    return check, helpers.write_manifest(folder, helpers.scene_table("a.tif", f"l{suffix}", aoi="all"), classes=ROOFS)


def forest(folder, times):
    write_layer(folder / "l.gpkg", np.array([shapely.Point(0, 0).buffer(40_000, quad_segs=50_000)]))
    for i in range(50 * times):
        helpers.write(
            folder / f"{i}.tif",
            np.full((3, 128, 128), 90, np.uint8),
            transform=helpers.ORIGIN @ Affine.translation(128 * i, 0),
        )
    return check, helpers.write_manifest(folder, helpers.scene_table("*.tif", "l.gpkg", aoi="all"), classes=ROOFS)


def corridor(folder, times):
    classes = np.tile(helpers.blocks(1024, 1000), 12 * times)
    for name in ("a", "l"):
        helpers.write(folder / f"{name}.png", np.moveaxis(helpers.COLOURS[classes], 2, 0), zlevel=1)
    return check, helpers.write_manifest(folder, helpers.scene_table("a.png", "l.png"))


def simplify(folder):
    from priorsam.model.inference.predict import Extras, predict
    from priorsam.model.inference.predictor import MapOptions

    extras, options = Extras(vector=folder / "map.gpkg", simplify=2), MapOptions(use_priors=False)
    predict(folder.parent / "run", folder / "a.tif", folder / "map.tif", options=options, extras=extras)


def woodland(folder, times):
    """Blobs with winding outlines, in one background polygon."""
    side = round(2000 * times**0.5)
    field = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((side, side), np.float32), 10)
    helpers.write(folder / "a.tif", helpers.picture((field > field.std()).view(np.uint8)), tiled=True)
    return simplify, folder


def growth(folder):
    """Ten times the input may take 1.3 times the memory and 12 times the time."""
    small_run(folder, steps=100, crop=64)
    cases = {
        "Resample a scene and its labels tenfold": resampled,
        "A country's features around a small image, GeoPackage": country,
        "The same in GeoJSON": partial(country, suffix=".geojson"),
        "One polygon of 200,000 vertices under many chips": forest,
        "A very wide PNG": corridor,
        "predict --vector --simplify": woodland,
    }
    for number, (name, make) in enumerate(cases.items()):
        figures = []
        for times in (1, 10):
            (own := folder / f"{number}-{times}").mkdir()
            figures.append(measure(f"{name}, {times}x", *make(own, times)))
        print("    {:.1f}x the time, {:.2f}x the memory".format(*np.divide(*figures[::-1])))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (planning, polygons, tiles, maps, loader, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}. By default all")
    for name in parser.parse_args().cases or cases:
        os.environ["PRIORSAM_CACHE"] = scratch = tempfile.mkdtemp()
        try:
            cases[name](Path(scratch))
        finally:
            shutil.rmtree(scratch)
