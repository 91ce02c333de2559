"""Other commands, scratch cleaners and a GIS's overviews do no harm."""

import shutil

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import zarr
from helpers import TINY, add_overviews, blocks, build, make_dataset, picture, read, write, write_vrt

from priorsam.model.inference.predict import Extras, predict
from priorsam.model.settings import TrainSettings
from priorsam.model.training.data import load_data
from priorsam.model.training.train import train
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.build import build_priors
from priorsam.pipeline.scenes.scene import Scene

PIXELS = picture(blocks(300, 300))
SETTINGS = TrainSettings(fusion="none", **TINY)


def once_at(stage, action, count=0):
    """A progress callback that lets a neighbour act in the middle of a command."""
    waiting = [action]
    return lambda name, done, total: waiting.pop()() if waiting and (name, done) == (stage, count) else None


@pytest.mark.parametrize(
    "make",
    [
        lambda d: write(d / "a.tif", PIXELS),
        lambda d: write(d / "a.tif", PIXELS, mask=np.tri(300, dtype=bool), tiled=True, compress="jpeg", bigtiff="yes"),
        lambda d: write(d / "a.img", PIXELS, driver="HFA", crs="EPSG:32632", transform=rasterio.Affine.scale(2)),
        lambda d: write_vrt(d / "a.vrt", (300, 300), [(write(d / "b.tif", PIXELS), 0, 0, 300)]),
    ],
)
def test_overviews_and_statistics_change_no_fingerprint_and_a_pixel_does(tmp_path, make):
    path = make(tmp_path)
    before = Scene("a", str(path)).fingerprint
    for file in [path, *tmp_path.glob("b.tif")]:
        add_overviews(file)
        with rasterio.open(file, "r+") as dataset:
            dataset.update_tags(ns="rio_overview", resampling="nearest")
            dataset.stats()
    assert Scene("a", str(path)).fingerprint == before
    with rasterio.open(file, "r+") as dataset:
        dataset.write(np.zeros((3, 8, 8), np.uint8), window=((200, 208), (0, 8)))
    assert Scene("a", str(path)).fingerprint != before


def test_overviews_change_neither_the_hold_out_nor_a_run_nor_a_map(tmp_path):
    manifest = make_dataset(tmp_path, ["train"])
    cells = load_data(manifest, None, SETTINGS).validation.cells
    train(manifest, tmp_path / "run", fusion="none", steps=1, **TINY)
    [path] = predict(tmp_path / "run", tmp_path / "train.tif", tmp_path / "map.tif")
    written = path.stat().st_mtime_ns
    for name in ("train.tif", "train-labels.tif"):
        add_overviews(tmp_path / name)
    predict(tmp_path / "run", tmp_path / "train.tif", path)
    assert path.stat().st_mtime_ns == written and load_data(manifest, None, SETTINGS).validation.cells == cells
    assert train(manifest, tmp_path / "run", steps=2).steps == 2


@pytest.mark.parametrize("victim", ["image/c/0/0/0", "label/c/0/0", "summary.npz"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:9])])
def test_a_damaged_cache_is_made_again(trained, tmp_path, victim, damage):
    crop = load_data(trained.manifest, None, SETTINGS, cache=tmp_path).training[0]
    for path in tmp_path.glob(f"*/{victim}"):
        damage(path)
    assert all(map(np.array_equal, crop, load_data(trained.manifest, None, SETTINGS, cache=tmp_path).training[0]))


@pytest.mark.parametrize("pattern", ["cache/*/label/c/*/*", "s/*/sgo/c/*/*"])
def test_chunks_deleted_during_training_are_an_error(trained, tmp_path, pattern):
    store = shutil.copytree(trained.store, tmp_path / "s")
    crops = load_data(trained.manifest, store, TrainSettings(**TINY), cache=tmp_path / "cache").training
    for path in tmp_path.glob(pattern):
        path.unlink()
    with pytest.raises(PriorsamError, match="damaged"):
        crops[0]


def test_two_maps_of_one_name_at_once_each_use_their_own_priors(trained, tmp_path):
    def mapped(year, out, store, **more):
        options, extras = trained.options(priors=tmp_path / store), Extras(confidence=True)
        return read(
            predict(trained.run, tmp_path / f"{year}/a.tif", tmp_path / out, options=options, extras=extras, **more)[1]
        )

    for year in (1, 2):
        write(tmp_path / f"{year}/a.tif", picture(blocks(70, 70, seed=year)))
    together = {}
    progress = once_at("Finding tiles", lambda: together.update({2: mapped(2, "2.tif", "s")}), count=1)
    together[1] = mapped(1, "1.tif", "s", progress=progress)
    assert all(np.array_equal(together[year], mapped(year, f"alone{year}.tif", f"s{year}")) for year in (1, 2))


def test_a_build_stops_when_its_scene_is_rebuilt_from_other_pixels(tmp_path, trained):
    first, second = (write(tmp_path / f"{seed}/a.tif", picture(blocks(64, 192, seed))) for seed in (1, 2))
    progress = once_at("Building priors", lambda: build(second, tmp_path / "s", options={"overwrite": True}), count=1)
    build(first, tmp_path / "s", options={"shard": (0, 3)})
    (tmp_path / "s/a/sgo/c/0/0").unlink()

    def dropping(stage, done, total):
        progress(stage, done, total)
        (tmp_path / "s/a/sgo/c/0/1").unlink(missing_ok=True)  # as if the other build had not got there yet

    with pytest.raises(PriorsamError, match="Another command rebuilt"):
        build_priors(first, tmp_path / "s", options=trained.options().build, progress=dropping)
    build(second, tmp_path / "s")
    assert np.array_equal(zarr.open_array(tmp_path / "s/a/sgo")[:] > 0, blocks(64, 192, 2) > 0)


def test_two_stores_begun_at_once_do_not_mix(tmp_path, trained):
    image = write(tmp_path / "a.tif", PIXELS[:, :64, :64])
    progress = once_at("Finding tiles", lambda: build(image, tmp_path / "s", stability=0.5))
    with pytest.raises(PriorsamError, match=r"stability 0\.5"):
        build_priors(image, tmp_path / "s", options=trained.options().build, progress=progress, tile=64)


def test_a_run_that_came_and_went_while_another_staged_is_kept(trained, tmp_path):
    def run(**more):
        return train(trained.manifest, tmp_path / "run", fusion="none", steps=1, **TINY, **more)

    with pytest.raises(PriorsamError, match="Another process"):
        run(seed=1, progress=once_at("Comparing splits", run))
    assert run().steps == 1
