"""Imagery as people have it, seen through the priors that it gives."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import zarr
from affine import Affine
from helpers import Regions, blocks, build, picture, write, write_vrt
from PIL import Image

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.priors.status import store_status
from priorsam.pipeline.rasters import rows
from priorsam.pipeline.scenes.bands import matching
from priorsam.pipeline.scenes.scene import Scene

CLASSES = blocks(150, 150)
PIXELS = picture(CLASSES)
OPAQUE = np.full((1, 150, 150), 255, np.uint8)
INSIDE = np.add.outer(np.arange(150), np.arange(150)) > 130


def imagery(path, resolution=None):
    return Scene("a", path.as_posix(), resolution=resolution).imagery


class Watch(Regions):
    """Keeps the tiles that SAM would have been shown."""

    def __init__(self):
        object.__setattr__(self, "tiles", [])

    def __call__(self, tile, settings):
        self.tiles.append(tile)
        return super().__call__(tile, settings)


def shown(path, store, **settings):
    build(path, store, watch := Watch(), **settings)
    return np.array(watch.tiles)


FORMS = {
    "tiled": lambda d: write(d / "a.tif", PIXELS, tiled=True, blockxsize=32, blockysize=32, compress="lzw"),
    "cog": lambda d: write(d / "a.tif", PIXELS, driver="COG"),
    "vrt": lambda d: write_vrt(d / "a.vrt", (150, 150), [(write(d / "b.tif", PIXELS), 0, 0, 150)]),
    "png": lambda d: write(d / "a.png", PIXELS),
    "bgr": lambda d: write(d / "a.tif", PIXELS[::-1], tags="blue green red", photometric="minisblack"),
    "opaque alpha": lambda d: write(d / "a.tif", np.concatenate([PIXELS, OPAQUE]), tags="red green blue alpha"),
    "infrared tagged alpha": lambda d: write(
        d / "a.tif", np.concatenate([PIXELS, PIXELS[:1] // 40]), tags="red green blue alpha"
    ),
    "untagged, 8 bands": lambda d: write(d / "a.tif", np.concatenate([PIXELS, PIXELS[::-1], PIXELS[:2]])),
    "wrong suffix, accents": lambda d: write(d / "été 1/vue aérienne.JPG", PIXELS, driver="PNG"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_pixels_in_any_form_give_the_same_priors(tmp_path, form):
    tiling, path = Tiling((150, 150), 64), FORMS[form](tmp_path)
    expected = [np.moveaxis(PIXELS, 0, 2)[tiling.view(*tile).slices] for tile in np.ndindex(3, 3)]
    assert np.array_equal(shown(path, tmp_path / "s"), expected)
    assert np.array_equal(zarr.open_array(tmp_path / "s" / path.stem / "sgo")[:] > 0, CLASSES > 0)


MASKS = {
    "nodata": lambda d: write(d / "a.tif", PIXELS * INSIDE, nodata=0),
    "white nodata": lambda d: write(d / "a.tif", np.where(INSIDE, PIXELS, 255), nodata=255),
    "alpha": lambda d: write(d / "a.tif", np.concatenate([PIXELS, OPAQUE * INSIDE]), tags="red green blue alpha"),
    "alpha after four bands": lambda d: write(
        d / "a.tif", np.concatenate([PIXELS, PIXELS[:1], OPAQUE * INSIDE]), tags="red green blue undefined alpha"
    ),
    "mask": lambda d: write(d / "a.tif", PIXELS, mask=INSIDE),
    "nan": lambda d: write(d / "a.tif", np.where(INSIDE, PIXELS / 255, np.nan).astype(np.float32)),
    "int16": lambda d: write(d / "a.tif", np.where(INSIDE, PIXELS.astype(np.int16) * 9 - 50, -9999), nodata=-9999),
}


@pytest.mark.parametrize("kind", MASKS)
def test_ground_with_no_imagery_has_no_objects_and_costs_no_sam(tmp_path, kind):
    assert len(shown(MASKS[kind](tmp_path), tmp_path / "s")) == 8
    sgo = zarr.open_array(tmp_path / "s/a/sgo")[:]
    assert (sgo[:64, :64] == 65535).all()
    assert np.array_equal((sgo > 0) & (sgo < 65535), (CLASSES > 0) & INSIDE)


@pytest.mark.parametrize("nodata", [0, 255])
def test_a_few_saturated_pixels_are_no_hole_in_any_window(tmp_path, nodata):
    pixels = np.where(INSIDE, PIXELS, nodata).astype(np.uint8)
    pixels[:, 126:130, 100:104] = pixels[0, 80:120, 80:120] = nodata
    image = imagery(write(tmp_path / "a.tif", pixels, nodata=nodata))
    for window in Tiling((150, 150), 32).windows():
        assert np.array_equal(image.valid(window), INSIDE[window.slices])


def test_one_stretch_serves_the_whole_scene(tmp_path):
    ramp = np.tile(np.arange(1000, 3560, 10, dtype=np.uint16), (64, 1))
    tiles = shown(write(tmp_path / "a.tif", ramp), tmp_path / "s")
    low, high = np.percentile(ramp, (2, 98))
    assert np.abs(np.hstack(tiles) - (255 * (ramp - low) / (high - low)).clip(0, 255)[..., None]).max() < 1.5


def test_a_palette_image_is_seen_in_its_colours_and_bands_can_be_chosen(tmp_path):
    palette = np.array([[9, 8, 7], [200, 1, 2], [3, 4, 250]], np.uint8)
    path = write(tmp_path / "a.png", CLASSES[:64, :64], palette=palette)
    assert np.array_equal(shown(path, tmp_path / "s", bands=(3, 1, 1))[0], palette[CLASSES[:64, :64]][..., [2, 0, 0]])


def test_resampled_windows_agree_with_the_whole(tmp_path):
    image = imagery(write(tmp_path / "a.tif", PIXELS, mask=INSIDE), resolution=0.8)
    assert image.grid.shape == (94, 94)
    whole, valid = image.read(Window(0, 0, 94, 94), [1, 2, 3])
    assert valid.mean() == pytest.approx(INSIDE.mean(), abs=0.01)
    assert whole[:, valid].mean(1) == pytest.approx(PIXELS[:, INSIDE].mean(1), abs=1)
    for window in Tiling((94, 94), 40).windows():
        assert np.abs(image.read(window, [1, 2, 3])[0].astype(int) - whole[:, *window.slices]).max() <= 1


def test_a_large_reduction_is_read_in_parts_that_agree_with_pillow(tmp_path, monkeypatch):
    monkeypatch.setattr("priorsam.pipeline.geometry.tiles.SOURCE_SIDE", 40)
    pixels, _ = imagery(write(tmp_path / "a.tif", PIXELS), resolution=2.5).read(Window(0, 0, 30, 30), [1])
    expected = Image.fromarray(PIXELS[0].astype(np.float32)).resize((30, 30), Image.Resampling.BICUBIC)
    assert np.abs(pixels[0] - np.array(expected)).max() <= 0.51


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_windows_of_a_raster_stored_in_rows_are_right_in_any_order(tmp_path, monkeypatch, name):
    for constant, value in (("STRIP_BYTES", 2000), ("KEPT_BYTES", 0), ("KEPT_ROWS", 30)):
        monkeypatch.setattr(rows, constant, value)
    image = imagery(write(tmp_path / name, PIXELS))
    image.raster._by_rows = True
    for top, left in np.random.default_rng(0).integers(0, 110, (30, 2)).tolist():
        window = Window(top, left, 40, 40)
        assert np.array_equal(image.read(window, [1, 2, 3])[0], PIXELS[:, *window.slices])


def test_a_program_that_leaves_rasters_open_exits_in_silence(tmp_path):
    write(path := tmp_path / "a.tif", PIXELS)
    program = f"""
import sys
from priorsam.pipeline.rasters import raster
image = raster.Raster({str(path)!r})
image._by_rows = True
print(image.read(raster.Window(0, 0, 2, 2)).sum())
sys.held = raster._handle, raster._rows  # as pytest holds them, until rasterio is gone
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{PIXELS[:, :2, :2].sum()}\n", "")


def test_pixel_size_is_measured_on_the_ground(tmp_path):
    at_60_north = {"EPSG:3857": Affine(1, 0, 0, 0, -1, 8399738), "EPSG:4326": Affine(1e-5, 0, 0, 0, -1e-5, 60)}
    sizes = [
        imagery(write(tmp_path / f"{crs[5:]}.tif", PIXELS, crs=crs, transform=t)).grid.pixel_size
        for crs, t in at_60_north.items()
    ]
    assert sizes == [pytest.approx((0.5, 0.5), abs=0.003), pytest.approx((1.114, 0.558), abs=0.003)]


def test_bands_match_by_tag_and_doubt_is_refused(tmp_path):
    rgb, untagged = {1: "red", 2: "green", 3: "blue"}, dict.fromkeys((1, 2, 3), "other")
    bgr = imagery(FORMS["bgr"](tmp_path))
    assert matching(bgr, rgb, [1, 2, 3]) == [3, 2, 1]
    for tags in (untagged, rgb | {4: "other"}):
        with pytest.raises(PriorsamError, match="has the bands"):
            matching(bgr, tags, list(tags))


def test_a_fingerprint_follows_contents_and_not_names_or_statistics(tmp_path):
    path = write(tmp_path / "a.tif", PIXELS)
    copy = tmp_path / shutil.copy(path, tmp_path / "b.tif")
    aux = tmp_path / "b.tif.aux.xml"
    aux.write_text('<PAMDataset><Metadata><MDI key="STATISTICS_MEAN">3</MDI></Metadata></PAMDataset>')
    assert Scene("a", copy.as_posix()).fingerprint == Scene("a", path.as_posix()).fingerprint
    aux.write_text('<PAMDataset><PAMRasterBand band="1"><NoDataValue>3</NoDataValue></PAMRasterBand></PAMDataset>')
    assert Scene("a", copy.as_posix()).fingerprint != Scene("a", path.as_posix()).fingerprint
    mosaic = write_vrt(tmp_path / "a.vrt", (150, 150), [(path, 0, 0, 150)])
    before = Scene("a", mosaic.as_posix()).fingerprint
    write(path, PIXELS[::-1])
    assert Scene("a", mosaic.as_posix()).fingerprint != before


def test_a_sparse_mosaic_needs_only_the_tiles_under_its_sources(tmp_path):
    part = write(tmp_path / "part.tif", PIXELS)
    mosaic = write_vrt(
        tmp_path / "city.vrt", (200_000, 200_000), [(part, 0, 0, 150), (part, 150_000, 512 * 99 - 10, 150)]
    )
    assert build(mosaic, tmp_path / "s", tile=512).tiles_built == 5


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
def test_a_truncated_file_is_named_before_any_work(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", PIXELS)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(PriorsamError, match=f"a{suffix} is damaged"):
        build(path, tmp_path / "s")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda d: d, {}, "holds no files that end in"),
        (lambda d: d / "nothing.tif", {}, "nothing.tif does not exist"),
        (FORMS["png"], {"bands": (1, 2, 4)}, "there is no band 4"),
        (FORMS["opaque alpha"], {"bands": (1, 2, 4)}, "band 4 is transparency"),
        (FORMS["png"], {"tile": 4096}, "tile: .* 2048"),
        (lambda d: write(d / "a.tif", np.zeros((33, 4, 4), np.uint8)), {}, "1 to 32 bands"),
        (lambda d: write_vrt(d / "a.vrt", (9, 2_000_001), []), {}, "2,000,000 px a side"),
        (lambda d: write_vrt(d / "a.vrt", (9, 9), [(d / "gone.tif", 0, 0, 9)]), {}, "gone.tif"),
        (lambda d: (FORMS["png"](d), FORMS["cog"](d), d)[-1], {}, "would both be the scene 'a'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, make, settings, message):
    with pytest.raises(PriorsamError, match=message):
        build(make(tmp_path), tmp_path / "s", **settings)
    assert not (tmp_path / "s").exists()


def test_every_real_sample_builds(shared, tmp_path):
    build(shared / "data/samples", tmp_path / "s", tile=256)
    scenes = store_status(tmp_path / "s").scenes
    assert all(scene.tiles_done == scene.tiles_total for scene in scenes.values())
    assert [name for name, scene in scenes.items() if not scene.tiles_total] == ["rasterio/all-nodata"]
    assert len(imagery(shared / "data/samples/potsdam/2_10_RGBIR.tif").tags) == 4
    assert len(imagery(shared / "data/samples/rasterio/RGBA.uint16.tif").tags) == 3
    for kind in ("alpha", "mask", "extmask", "nodata"):
        with rasterio.open(path := shared / f"data/samples/masks/ortho_{kind}.tif") as file:
            gdals = file.dataset_mask() > 0
        assert gdals.mean() < 0.99 and np.mean(imagery(path).valid(Window(0, 0, 232, 383)) == gdals) > 0.999
