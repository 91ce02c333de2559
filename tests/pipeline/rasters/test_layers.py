"""Fill, units, stacks of bands and extra layers."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from helpers import ORIGIN, TINY, blocks, build, picture, read, scene_table, write, write_manifest, write_vrt

from priorsam.model.inference.predict import predict
from priorsam.model.inference.predictor import Predictor
from priorsam.model.training.train import train
from priorsam.pipeline.drafting.draft import draft_manifest
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.priors.build import build_priors
from priorsam.pipeline.scenes.check import check_data
from priorsam.pipeline.scenes.source import open_source

TRUTH = blocks(150, 170)
PIXELS = picture(TRUTH)
ROWS, COLUMNS = np.indices(TRUTH.shape)
FLOWN = np.abs(ROWS - 75) + np.abs(COLUMNS - 85) < 90
WHOLE = Window(0, 0, *TRUTH.shape)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def valid(source, **more):
    [scene] = open_source(source, **more).scenes
    out = np.zeros(TRUTH.shape, bool)
    for window in Tiling(TRUTH.shape, 48).windows():
        out[window.slices] = scene.valid(window)
    return out


def filled(value, dtype=np.uint8):
    return np.where(FLOWN, PIXELS.astype(dtype), np.array(value, dtype).reshape(-1, 1, 1))


def own_tags():
    path = write_vrt(Path("a.vrt"), (170, 170), [(write("b.tif", filled([1, 2, 3])), 0, 0, 170)])
    text = path.read_text().replace('rasterYSize="170"', 'rasterYSize="150"')
    for value, colour in enumerate(("Red", "Green", "Blue"), 1):
        text = text.replace(f"{colour}</ColorInterp>", f"{colour}</ColorInterp><NoDataValue>{value}</NoDataValue>")
    path.write_text(text)
    return path


FILLS = {
    "black collar": lambda: write("a.png", filled(0)),
    "16-bit white collar": lambda: write("a.tif", filled(65535, np.uint16)),
    "-32768": lambda: write("a.tif", filled(-32768, np.int16)),
    "largest float": lambda: write("a.tif", filled(np.finfo(np.float32).max, np.float32)),
    "rounded tag": lambda: write("a.tif", filled(-999.9876, np.float64), nodata=-999.988),
    "each band's tag": own_tags,
}


@pytest.mark.parametrize("kind", FILLS)
def test_fill_is_no_imagery(kind):
    assert np.array_equal(valid(FILLS[kind]()), FLOWN)


@pytest.mark.parametrize("value", [0, 255])
def test_a_jpeg_collar_has_no_fringe(value):
    assert np.mean(valid(write("a.jpg", filled(value), quality=85)) == FLOWN) > 0.985


def test_nodata_names_a_fill_or_denies_one_and_reaches_priors_and_maps(trained):
    write("a.tif", filled([255, 0, 255]))
    write("white.tif", filled(255))
    assert valid("a.tif").all() and valid("white.tif", nodata="none").all()
    assert np.array_equal(valid("a.tif", nodata="255,0,255"), FLOWN)
    assert build("a.tif", "s", tile=64, nodata="#ff00ff").tiles_built == 8
    assert build_priors("a.tif", "s", options=trained.options().build).tiles_built == 0
    for nodata in (None, [255, 0, 255]):
        predict(trained.run, "a.tif", "map.tif", nodata=nodata, options=trained.options(use_priors=False))
        assert np.array_equal(read("map.tif") != 255, FLOWN | (nodata is None))


def test_a_white_roof_in_a_corner_is_imagery_and_is_noted():
    pixels = PIXELS.copy()
    pixels[:, :20, :20] = 255
    write("l.tif", TRUTH)
    report = check_data(write_manifest(Path(), scene_table(str(write("a.tif", pixels)), "l.tif")))
    assert valid("a.tif").all() and "a corner, taken as imagery" in report.notes[0]


@pytest.mark.parametrize(
    ("names", "rgb"),
    [
        (["T32_B02_10m", "T32_B03_10m", "T32_B04_10m", "T32_B11_20m"], (2, 1, 0)),
        (["LT05_SR_B1", "LT05_SR_B2", "LT05_SR_B3", "LT05_SR_B10"], (2, 1, 0)),
        (["red", "green", "blue", "nir"], (0, 1, 2)),
    ],
)
def test_a_file_for_each_band_is_one_scene_in_true_colour(names, rgb):
    for band, i in enumerate(rgb):
        write(f"in/{names[i]}.tif", PIXELS[band] * np.uint16(40))
    write(f"in/{names[3]}.tif", np.full((75, 85), 900, np.uint16), transform=ORIGIN @ Affine.scale(2))
    write("in/T32_TCI.tif", PIXELS)
    draft_manifest("in", write("l.tif", TRUTH), "m.toml")
    assert (
        check_data("m.toml").faults == [] and build("in", "s").tiles_built == 9 and not build("m.toml", "s").tiles_built
    )
    [scene] = open_source("in").scenes
    by_tag = {tag: scene.read(WHOLE, [band])[0][0] for band, tag in scene.imagery.tags.items()}
    assert np.array_equal([by_tag[tag] for tag in ("red", "green", "blue")], PIXELS * np.uint16(40))
    assert (by_tag["other"] == 900).all()


def test_chips_named_like_bands_stay_chips_and_a_netcdf_is_one_scene():
    for i in (1, 2):
        write(f"in/B0{i}.tif", PIXELS[i], place=i)
    assert len(open_source("in").scenes) == 2
    rasterio.shutil.copy(write("a.tif", PIXELS.astype(np.int16)), "a.nc", driver="netCDF")
    [scene] = open_source("a.nc").scenes
    assert np.array_equal(scene.read(WHOLE, [1, 2, 3])[0], PIXELS) and scene.imagery.grid.transform.almost_equals(
        ORIGIN
    )


@pytest.mark.parametrize(("band", "bands"), [(PIXELS[0], 4), (np.where(FLOWN, 255, 0), 3)])
def test_a_band_of_one_value_is_alpha_if_its_fellows_are(band, bands):
    for i, fourth in enumerate((band, band, band * 0, band * 0 + 255)):
        write(f"in/{i}.tif", np.concatenate([PIXELS, [fourth]]).astype(np.uint8), tags="red green blue alpha")
    assert {len(scene.imagery.tags) for scene in open_source("in").scenes} == {bands}


def test_one_band_in_other_units_is_named_by_check_train_and_predict():
    def scene(i, change=lambda band: band):
        rng = np.random.default_rng(i)
        write(f"{i}.tif", np.concatenate([PIXELS * (1 + i / 2), change(rng.normal(10, 2, (1, *TRUTH.shape)))]), place=i)
        return scene_table(f"{i}.tif", "l.png")

    write("l.png", TRUTH)
    train(write_manifest(Path(), scene(0), scene(1), scene(2)), "run", fusion="none", steps=1, **TINY)
    for change in (lambda band: band + 320, lambda band: band / 1000):
        manifest = write_manifest(Path(), scene(0), scene(1), scene(2), scene(3, change))
        [fault] = check_data(manifest).faults
        assert "3.tif has values" in fault and "in band 4" in fault
        for call in (
            lambda m=manifest: train(m, "other", fusion="none", **TINY),
            lambda: predict("run", "3.tif", "map.tif"),
        ):
            with pytest.raises(PriorsamError, match=r"3\.tif has values .* in band 4"):
                call()


def test_even_ground_in_twice_the_light_is_not_in_other_units():
    write("l.png", TRUTH)
    for i in (1, 2):
        write(f"{i}.tif", (i * (1000 + PIXELS / 10)).astype(np.uint16), place=i)
    assert not check_data(write_manifest(Path(), scene_table("*.tif", "l.png"))).faults


def test_the_one_8_bit_scene_is_named_even_if_it_comes_first():
    write("l.png", TRUTH)
    for i in range(3):
        write(f"{i}.tif", picture(TRUTH, i) * np.array(40 if i else 1, np.uint16 if i else np.uint8), place=i)
    [fault] = check_data(write_manifest(Path(), scene_table("*.tif", "l.png"))).faults
    assert "0.tif has uint8 pixels" in fault


def test_a_run_learns_from_a_dsm_and_maps_a_higher_town_with_voids(trained):
    def town(name, seed, elevation):
        roofs = blocks(256, 256, seed) == 1
        write(f"{name}/rgb/a{seed}.tif", picture(roofs * np.uint8(0), seed), place=seed)
        write(f"{name}/labels/a{seed}.tif", roofs.view(np.uint8), place=seed)
        surface = np.pad(elevation + 8 * roofs + np.arange(256) / 200, 4, mode="edge").repeat(2, 0).repeat(2, 1)
        surface[:60, :60] = -9999
        grid = Affine.translation(20_000 * seed, 0) @ ORIGIN @ Affine.translation(-4, -4) @ Affine.scale(0.5)
        write(f"{name}/surface/dsm_{seed}.tif", surface.astype(np.float32), transform=grid)
        return roofs, surface[8:-8:2, 8:-8:2]

    for seed in range(2):
        town("low", seed, 30)
    draft_manifest("low/rgb", "low/labels", "m.toml", extra=["low/surface"])
    build("low/rgb", "s")
    train("m.toml", "run", priors="s", steps=60, **TINY)
    roofs, surface = town("high", 5, 1400)
    options = trained.options(priors="s")
    [path] = predict("run", "high/rgb", "maps", extra=["high/surface"], options=options)
    assert read(path).max() == 1 and np.mean((read(path) == roofs)[30:]) > 0.95
    array = np.dstack([*picture(roofs * np.uint8(0), 5), surface]).astype(np.float32)
    assert np.mean(Predictor("run", options)(array) == read(path)) > 0.98
    with pytest.raises(PriorsamError, match="--extra"):
        predict("run", "high/rgb", "maps", options=options)
    with pytest.raises(PriorsamError, match="does not lie on"):
        predict("run", "high/rgb", "maps", extra=["low/surface/dsm_0.tif"], options=options)
