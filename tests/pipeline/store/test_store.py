import errno
import json
import shutil

import numpy as np
import pytest
import rioxarray  # noqa: F401  (adds .rio)
import xarray as xr
import zarr
from affine import Affine
from helpers import ORIGIN, UTM, Regions, blocks, build, picture, scene_table, write, write_manifest

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Tiling
from priorsam.pipeline.priors.build import BuildOptions, priors_of_array
from priorsam.pipeline.priors.painting import boundaries
from priorsam.pipeline.priors.preview import preview_priors
from priorsam.pipeline.priors.status import store_status
from priorsam.pipeline.store.arrays import limit_objects

TRUTH = blocks(100, 150)


@pytest.fixture
def image(tmp_path):
    return write(tmp_path / "in/a.tif", picture(TRUTH))


@pytest.fixture
def store(image, tmp_path):
    build(image.parent, tmp_path / "s")
    return tmp_path / "s"


class Unusable(Regions):
    def prepare(self, settings):
        raise PriorsamError("no weights")


def test_arrays_hold_each_tiles_objects_and_boundaries(store):
    scene = zarr.open_group(store, mode="r")["a"]
    assert (scene["sgo"].dtype, scene["sgb"].dtype, scene["sgo"].chunks) == (np.uint16, np.uint8, (64, 64))
    assert np.array_equal(scene["sgo"][:] > 0, TRUTH > 0)
    for window in Tiling(TRUTH.shape, 64).windows():
        assert np.array_equal(scene["sgb"][window.slices], boundaries(TRUTH[window.slices]))
    assert (scene.attrs["priorsam"]["device"], scene.attrs["priorsam"]["precision"]) == ("cpu", "fp32")


@pytest.mark.parametrize("transform", [ORIGIN, ORIGIN @ Affine.rotation(20)])
def test_xarray_opens_a_scene_in_place(tmp_path, transform):
    write(tmp_path / "in/north/a b.tif", picture(TRUTH), transform=transform)
    build(tmp_path / "in", tmp_path / "s")
    scene = xr.open_zarr(tmp_path / "s", group="north/a b", consolidated=False)
    assert scene.sgo.rio.crs == UTM and scene.sgo.rio.transform().almost_equals(transform)
    assert np.array_equal(scene.sgo.values > 0, TRUTH > 0)


def test_a_build_makes_only_what_is_missing(image, store):
    assert build(image, store, Unusable()).tiles_built == 0
    (store / "a/sgb/c/1/2").unlink()
    write(image.with_name("b.tif"), picture(blocks(64, 64)))
    assert build(image.parent, store).tiles_built == 2
    status = store_status(store)
    assert (status.tiles_done, status.tiles_total) == (7, 7)
    assert status.scenes["a"].coverage == pytest.approx((TRUTH > 0).mean())


def test_a_tile_with_no_objects_is_done(tmp_path):
    path = write(tmp_path / "a.tif", picture(np.zeros((64, 64), np.uint8)))
    assert [build(path, tmp_path / "s").tiles_built for _ in range(2)] == [1, 0]


def test_a_renamed_image_keeps_its_priors(image, store, tmp_path):
    assert build(shutil.move(image, tmp_path / "other.tif"), store, Unusable()).tiles_built == 0


def test_other_settings_are_refused_by_name(image, store):
    with pytest.raises(PriorsamError, match=r"tile 64, not 128; stability 0\.75, not 0\.9"):
        build(image, store, tile=128, stability=0.9)


def test_changed_imagery_needs_overwrite_which_spares_other_scenes(image, store):
    write(image.parent / "a/inner.tif", picture(blocks(64, 64)))
    build(image.parent, store)
    write(image, picture(changed := blocks(64, 128, seed=5)))
    with pytest.raises(PriorsamError, match=r"'a' from other pixels.*--overwrite"):
        build(image.parent, store)
    assert build(image.parent, store, options={"overwrite": True}).tiles_built == 2
    assert np.array_equal(zarr.open_array(store / "a/sgo")[:] > 0, changed > 0)
    assert store_status(store).tiles_done == 3


def test_overwriting_a_name_rebuilds_the_copy_that_relied_on_it(image, store):
    shutil.move(image, image.with_name("old.tif"))
    write(image, picture(blocks(64, 64)))
    build(image.parent, store, options={"overwrite": True})
    assert np.array_equal(zarr.open_array(store / "old/sgo")[:] > 0, TRUTH > 0)


def test_a_folder_that_is_no_store_is_left_alone(image):
    with pytest.raises(PriorsamError, match="not a prior store"):
        build(image, image.parent, options={"overwrite": True})
    assert list(image.parent.iterdir()) == [image]


def test_a_newer_format_is_refused(store):
    metadata = json.loads((store / "zarr.json").read_text())
    metadata["attributes"]["priorsam"]["version"] = 99
    (store / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(PriorsamError, match="newer priorsam"):
        store_status(store)


def test_a_dry_run_writes_nothing(image, tmp_path):
    assert build(image, tmp_path / "s", Unusable(), options={"dry_run": True}).tiles_built == 6
    assert not (tmp_path / "s").exists()


def test_a_wider_area_of_interest_adds_its_tiles(image, tmp_path):
    manifest = write_manifest(image.parent, scene_table("a.tif", aoi=[*(ORIGIN @ (0, 60)), *(ORIGIN @ (70, 0))]))
    assert [build(source, tmp_path / "s").tiles_built for source in (manifest, image, manifest)] == [2, 4, 0]


def test_verify_drops_damaged_tiles_and_the_next_build_makes_just_those(image, store):
    (store / "a/sgo/c/0/0").write_bytes(b"")
    (chunk := store / "a/sgb/c/1/1").write_bytes(chunk.read_bytes()[:-2] + b"\0\1")
    assert store_status(store).tiles_damaged >= 1
    assert (store / "a/sgo/c/0/0").exists()
    assert store_status(store, verify=True).tiles_damaged == 2
    assert build(image, store).tiles_built == 2
    assert store_status(store, verify=True).tiles_damaged == 0


def test_a_failing_tile_is_retried_and_reported_while_the_rest_go_on(image, tmp_path, caplog):
    attempts = []

    class Flaky(Regions):
        def __call__(self, tile, settings):
            attempts.append(key := int(tile.sum()))
            if key == int(picture(TRUTH)[:, :64, 64:128].sum()) or attempts.count(key) == 1:
                raise RuntimeError("cosmic ray")
            return super().__call__(tile, settings)

    with pytest.raises(PriorsamError, match="1 of 6 tiles failed"):
        build(image, tmp_path / "s", Flaky())
    assert "'a', x 64, y 0, 64 x 64 px: cosmic ray" in caplog.text
    assert (store_status(tmp_path / "s").tiles_done, len(attempts)) == (5, 5 * 2 + 3)


def test_a_full_disk_or_missing_weights_stop_the_build_at_once(image, tmp_path):
    calls = []

    class Full(Regions):
        def __call__(self, tile, settings):
            calls.append(1)
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        build(image, tmp_path / "s", Full())
    assert calls == [1]
    with pytest.raises(PriorsamError, match="no weights"):
        build(image, tmp_path / "s", Unusable())


def test_preview_replaces_only_its_own_pictures_and_outlives_the_imagery(image, store, tmp_path):
    preview_priors(store, out := tmp_path / "p.png")
    with_imagery = out.stat().st_size
    image.unlink()
    preview_priors(store, out, scene="a")
    assert 0 < out.stat().st_size < with_imagery
    with pytest.raises(PriorsamError, match="priorsam did not write it"):
        preview_priors(store, write(tmp_path / "mine.png", TRUTH))


def test_priors_of_an_array_number_each_tiles_objects_apart():
    sgo, sgb = priors_of_array(np.moveaxis(picture(TRUTH), 0, 2), options=BuildOptions(segmenter=Regions()), tile=64)
    assert np.array_equal(sgo > 0, TRUTH > 0) and sgb.any()
    assert not set(np.unique(sgo[:, :64])) & set(np.unique(sgo[:, 64:])) - {0}


def test_a_crowded_window_keeps_its_largest_objects():
    ids = np.concatenate([np.arange(3000), np.full(50, 2500)]).astype(np.int32)
    limited = limit_objects(ids)
    assert limited.max() == 1023 and len(np.unique(limited)) == 1024 and limited[-1] > 0
