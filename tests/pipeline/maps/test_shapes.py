"""Sieving, tracing and squaring, against GDAL, scipy and shapely on the whole raster."""

import numpy as np
import pytest
import rasterio.features
import shapely
from affine import Affine
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from priorsam.pipeline.maps import polygons, sieve, squaring
from priorsam.pipeline.maps.walls import squared
from priorsam.pipeline.rasters.raster import Raster

PIXEL = 0.25 / 0.9996**2  # square metres, on UTM's central meridian


def speckled(seed):
    rng = np.random.default_rng(seed)
    values = np.kron(rng.choice([0, 1, 2, 0, 1, 2, 255], size=(9, 11)), np.ones((4, 3))).astype(np.uint8)
    values[rng.random(values.shape) < 0.1] = rng.integers(3)
    return values


def raster_of(values, folders):
    return Raster(str(write(folders.mktemp("map") / "a.tif", values, nodata=255)))


def patches(values):
    for value in set(np.unique(values)) - {255}:
        numbers, count = ndimage.label(values == value)
        yield from (numbers == i for i in range(1, count + 1))


@given(st.integers(0, 999), st.integers(5, 40), st.sampled_from([0, 0.8, 2.5]))
def test_polygons_do_not_depend_on_blocks_and_are_a_coverage(tmp_path_factory, seed, block, tolerance):
    raster = raster_of(values := speckled(seed), tmp_path_factory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(polygons, "BLOCK", block)
        regions = list(polygons.trace(raster, tolerance, raster))
    shapes = [region.shape for region in regions]
    gdals = [shapely.geometry.shape(shape) for shape, _ in rasterio.features.shapes(values, values != 255)]
    assert len(shapes) == len(gdals) and all(region.mean == region.value for region in regions)
    assert shapely.is_valid(shapes).all() and shapely.coverage_is_valid(shapes)
    assert [region.area for region in regions] == pytest.approx(shapely.area(shapes) * PIXEL, rel=1e-5)
    assert shapely.area(shapes).sum() == pytest.approx((values != 255).sum())
    assert tolerance or all(shapely.equals(shapes, shape).any() for shape in gdals)


@given(st.integers(0, 999), st.integers(5, 20), st.sampled_from([2, 13, 60, 5000]))
def test_sieving_leaves_no_small_patch_and_no_large_one_changed(tmp_path_factory, seed, block, pixels):
    raster, results = raster_of(values := speckled(seed), tmp_path_factory), []
    for side in (block, 1024):
        results.append(np.full_like(values, 255))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sieve, "BLOCK", side)
            for window, part in sieve.sieved(raster, pixels * 0.25):
                results[-1][window.slices] = part
    assert np.array_equal(*results) and np.array_equal(results[0] == 255, values == 255)
    assert all((results[0] == values)[patch].all() for patch in patches(values) if patch.sum() >= pixels)
    for patch in patches(results[0]):
        assert patch.sum() >= pixels or (values[ndimage.binary_dilation(patch) & ~patch] == 255).all()


def test_a_small_patch_joins_the_neighbour_with_the_longest_border(tmp_path_factory):
    values = np.zeros((20, 40), np.uint8)
    values[:, 30:] = 1
    values[5:8, 29:34] = 2
    [(_, result)] = sieve.sieved(raster_of(values, tmp_path_factory), 10)
    assert (result[5:8, 29:34] == 1).all()


def outline(shape, side=160):
    pixels = rasterio.features.rasterize([shape], (side, side), transform=Affine.identity())
    return next(shapely.geometry.shape(found) for found, value in rasterio.features.shapes(pixels) if value)


def turns(shape):
    x, y = np.diff(shapely.get_coordinates(shape.exterior), axis=0).T
    return np.abs(np.angle((x + 1j * y) / np.roll(x + 1j * y, 1), deg=True))


@given(st.integers(0, 90), st.booleans())
def test_a_rounded_house_gets_its_corners_back_at_any_angle(degrees, has_wing):
    house = shapely.box(40, 60, 120, 100) | (shapely.box(90, 90, 120, 125) if has_wing else shapely.Polygon())
    house = shapely.affinity.rotate(house, degrees, (80, 80))
    result = squared(outline(house.buffer(-3).buffer(3)))
    assert turns(result) == pytest.approx([90] * (6 if has_wing else 4))
    assert (result & house).area / (result | house).area > 0.96


def test_walls_that_are_not_square_stay_so():
    for shape in (shapely.Point(80, 80).buffer(50), shapely.Polygon([(20, 30), (140, 30), (90, 100), (20, 100)])):
        result = squared(outline(shape))
        assert (result & shape).area / (result | shape).area > 0.93


@given(st.integers(0, 999), st.sampled_from([24, 50, 512]), st.sampled_from([0, 1.5]))
def test_squared_polygons_are_still_a_coverage_of_the_same_ground(tmp_path_factory, seed, block, tolerance):
    rng = np.random.default_rng(seed)
    noise = (
        ndimage.gaussian_filter(rng.normal(size=(4, 90, 100)), (0, 4, 4)) + np.array([0, 0, 0, -0.08])[:, None, None]
    )
    raster = raster_of(values := np.uint8([0, 1, 2, 255])[noise.argmax(0)], tmp_path_factory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(polygons, "BLOCK", block)
        table, scratch = np.arange(256, dtype=np.uint8), tmp_path_factory.mktemp("scratch")
        regions = list(squaring.trace_squared(raster, [1], scratch, tolerance, raster, table, 4))
    shapes = np.array([region.shape for region in regions])
    assert shapely.is_valid(shapes).all() and shapely.coverage_is_valid(shapes)
    assert shapely.area(shapes).sum() == pytest.approx((values != 255).sum())
    burned = rasterio.features.rasterize([(r.shape, r.value) for r in regions], values.shape, fill=255)
    assert np.mean(burned == values) > 0.88
