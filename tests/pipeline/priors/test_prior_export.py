import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
import zarr
from helpers import ORIGIN, UTM, build, picture, read, write
from rasterio.features import rasterize
from rio_cogeo import cog_validate

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.export import export_priors


def exported(tmp_path, truth, tile=64, vector=False):
    build(write(tmp_path / "a.tif", picture(truth)), tmp_path / "s", tile=tile)
    return export_priors(tmp_path / "s", tmp_path / "out", vector=vector)


def test_objects_are_joined_across_seams_and_neighbours_stay_apart(tmp_path):
    objects = np.zeros((192, 192), np.uint8)
    objects[10:30, 50:80] = 1  # across a seam
    objects[50:80, 110:140] = 2  # across a corner of four tiles
    objects[100:110, 50:80], objects[110:120, 50:80] = 3, 4  # side by side
    objects[120:150, 150:185], objects[120:135, 160:175] = 5, 0  # a U, cut through its legs
    objects[140:150, 40:64], objects[147:170, 64:90] = 6, 7  # meet at a seam by a corner
    sgo, sgb, vector = exported(tmp_path, np.array([0, 1, 1, 1, 2, 1, 1, 2], np.uint8)[objects], vector=True)
    ids = read(sgo)
    assert len(np.unique(ids)) == len(np.unique(ids * 10 + objects)) == 8 and ids.max() == 7
    assert np.array_equal(read(sgb), zarr.open_array(tmp_path / "s/a/sgb")[:])
    with rasterio.open(sgo) as file:
        assert (file.crs, file.transform) == (UTM, ORIGIN)
    _, _, wkb, (numbers, _) = pyogrio.raw.read(vector)
    assert (4 * shapely.area(shapely.from_wkb(wkb))).tolist() == np.bincount(ids.ravel())[numbers].tolist()


def test_each_object_is_one_feature_however_the_blocks_and_batches_fall(tmp_path, monkeypatch):
    monkeypatch.setattr("priorsam.pipeline.maps.polygons.BLOCK", 48)
    monkeypatch.setattr("priorsam.pipeline.outputs.vectors.VERTICES", 100)
    truth = np.random.default_rng(0).integers(3, size=(15, 19), dtype=np.uint8).repeat(11, 0).repeat(9, 1)
    sgo, _, vector = exported(tmp_path, truth, vector=True)
    _, _, wkb, (numbers, _) = pyogrio.raw.read(vector)
    shapes = zip(shapely.from_wkb(wkb), numbers.tolist(), strict=True)
    assert sorted(numbers) == list(range(1, read(sgo).max() + 1)) and len(numbers) > 20
    assert np.array_equal(rasterize(shapes, truth.shape, transform=ORIGIN, dtype="int32"), read(sgo))


def test_more_objects_than_16_bits_hold(tmp_path):
    truth = np.zeros((600, 600), np.uint8)
    truth[::2, ::2] = 1
    sgo, sgb = exported(tmp_path, truth, tile=128)
    assert np.array_equal(np.sort(read(sgo)[truth > 0]), np.arange(1, 90_001))
    assert cog_validate(sgo, strict=True)[0] and cog_validate(sgb, strict=True)[0]


def test_a_scene_with_no_objects_exports_and_an_unfinished_one_does_not(tmp_path):
    sgo, _, vector = exported(tmp_path, np.zeros((64, 128), np.uint8), vector=True)
    assert not read(sgo).any() and pyogrio.read_info(vector)["features"] == 0
    (tmp_path / "s/a/sgo/c/0/1").unlink()
    with pytest.raises(PriorsamError, match="lacks tiles"):
        export_priors(tmp_path / "s", tmp_path / "other")
