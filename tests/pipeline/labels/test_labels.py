import numpy as np
import pytest
import shapely
from affine import Affine
from helpers import (
    CLASSES,
    COLOURS,
    ORIGIN,
    blocks,
    picture,
    polygons,
    scene_table,
    write,
    write_features,
    write_layer,
    write_manifest,
)
from PIL import Image

from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.geometry.tiles import Tiling
from priorsam.pipeline.labels.reading import open_labels, stray_labels
from priorsam.pipeline.scenes.source import open_manifest

TRUTH = blocks(100, 130)
IN_COLOUR = np.moveaxis(COLOURS[TRUTH], 2, 0)
BY_NAME = '[[classes]]\nname = "field"\nbackground = true\n[[classes]]\nname = "roof"\n[[classes]]\nname = "water"\n'
VECTOR = {"classes": BY_NAME, "aoi": "all", "label_field": "kind"}


def labels(path, classes=CLASSES, head="", image=None, **keys):
    image = image or write(path.parent / "image.tif", picture(TRUTH))
    source, manifest = open_manifest(
        write_manifest(path.parent, scene_table(image.name, path.name, **keys), classes=classes, head=head)
    )
    [scene] = source.labelled("train")
    opened, result = open_labels(scene, manifest), np.zeros(scene.imagery.grid.shape, np.uint8)
    raise_all(stray_labels([opened]))
    for window in Tiling(result.shape, 48).windows():
        result[window.slices] = np.where(scene.valid(window), opened.read(window), 255)
    return result


RASTERS = {
    "ids": lambda d: write(d / "l.tif", TRUTH),
    "ids tagged nodata=0": lambda d: write(d / "l.tif", TRUTH, nodata=0),
    "float ids": lambda d: write(d / "l.tif", TRUTH.astype(np.float32)),
    "ids saved as RGB": lambda d: write(d / "l.png", np.stack([TRUTH] * 3)),
    "colours": lambda d: write(d / "l.png", IN_COLOUR),
    "colours with alpha": lambda d: write(d / "l.png", np.concatenate([IN_COLOUR, np.full_like(TRUTH, 255)[None]])),
    "palette": lambda d: write(d / "l.png", TRUTH + 5, palette=np.concatenate([np.zeros((5, 3), np.uint8), COLOURS])),
    "a finer, larger grid": lambda d: write(
        d / "l.tif",
        np.pad(TRUTH.repeat(3, 0).repeat(3, 1), 6),
        nodata=0,
        transform=ORIGIN @ Affine.translation(-2, -2) @ Affine.scale(1 / 3),
    ),
}


@pytest.mark.parametrize("form", RASTERS)
def test_raster_labels_in_any_form_give_the_same_classes(tmp_path, form):
    assert np.array_equal(labels(RASTERS[form](tmp_path)), TRUTH)


def test_polygons_in_another_crs_give_the_same_classes(tmp_path):
    features = [*polygons(TRUTH), (None, {"kind": "roof"})]
    assert np.array_equal(labels(write_features(tmp_path / "l.geojson", features), **VECTOR), TRUTH)


@pytest.mark.parametrize("name", ["l.shp", "l.gpkg"])
def test_a_numeric_field_matches_class_values(tmp_path, name):
    shapes, kinds = zip(*polygons(TRUTH), strict=True)
    path = write_layer(tmp_path / name, shapes, code=[1.0 if kind["kind"] == "roof" else 2.0 for kind in kinds])
    classes = CLASSES.replace("value = 0", "background = true")
    assert np.array_equal(labels(path, classes, aoi="all", label_field="code"), TRUTH)


def test_a_value_picks_its_features_with_no_field_named(tmp_path):
    path = write_features(tmp_path / "l.geojson", polygons(TRUTH))
    classes = '[[classes]]\nname = "other"\nbackground = true\n[[classes]]\nname = "house"\nvalue = "roof"\n'
    assert np.array_equal(labels(path, classes, head='ignore = ["water"]', aoi="all"), np.array([0, 1, 255])[TRUTH])


def test_a_thin_unknown_class_is_no_soft_edge(tmp_path):
    greys = np.array([0, 255, 255], np.uint8)[TRUTH]
    greys[50] = 128
    classes = '[[classes]]\nname = "no"\nvalue = 0\n[[classes]]\nname = "yes"\nvalue = 255\n'
    with pytest.raises(PriorsamError, match="does not know: 128"):
        labels(write(tmp_path / "l.png", greys), classes)


def test_layers_lines_and_broken_polygons(tmp_path):
    bow_tie = shapely.Polygon([(0, 0), (40, 40), (40, 0), (0, 40)])
    write_layer(
        tmp_path / "l.gpkg",
        [bow_tie, shapely.MultiPolygon([shapely.box(50, 45, 60, 70), shapely.box(70, 0, 80, 10)])],
        "roofs",
    )
    path = write_layer(tmp_path / "l.gpkg", [shapely.LineString([(-50, 50), (300, 50)])], "streams")
    classes = BY_NAME.replace('"roof"', '"roof"\nlayer = "roofs"').replace('"water"', '"water"\nlayer = "streams"')
    with pytest.raises(PriorsamError, match="lines or points of the class 'water'"):
        labels(path, classes, aoi="all")
    result = labels(path, classes + "width = 3.0\n", aoi="all")
    assert (result[47:53] == 2).all() and (result == 2).sum() == 6 * 130
    assert result[20, 2] == result[20, 38] == result[60, 55] == result[5, 75] == 1 and result[2, 20] == 0


def test_ground_outside_the_area_of_interest_counts_for_nothing(tmp_path):
    path, expected = write_features(tmp_path / "l.geojson", polygons(TRUTH)), np.full_like(TRUTH, 255)
    expected[10:60, 20:90] = TRUTH[10:60, 20:90]
    write_features(tmp_path / "aoi.geojson", [(shapely.box(20, 10, 90, 60), {})])
    for aoi in ("aoi.geojson", [*(ORIGIN @ (20, 60)), *(ORIGIN @ (90, 10))]):
        assert np.array_equal(labels(path, **VECTOR | {"aoi": aoi}), expected)


def test_binary_masks_and_ignored_values(tmp_path):
    classes = '[[classes]]\nname = "no"\ncolor = "#000000"\n[[classes]]\nname = "yes"\ncolor = "#FFFFFF"\n'
    path = write(tmp_path / "l.png", np.array([0, 255, 7], np.uint8)[TRUTH])
    assert np.array_equal(labels(path, classes, head="ignore = [7]"), np.array([0, 1, 255])[TRUTH])


def test_labels_follow_the_manifests_resolution(tmp_path):
    assert np.array_equal(
        labels(write(tmp_path / "l.png", TRUTH), head="resolution = 0.25"), TRUTH.repeat(2, 0).repeat(2, 1)
    )


def test_an_unknown_value_is_named_with_its_share(tmp_path):
    pixels = IN_COLOUR.copy()
    pixels[:, 90:] = np.array([252, 255, 0])[:, None, None]
    with pytest.raises(PriorsamError, match=r"l\.png .* #fcff00 \(10% of pixels\)"):
        labels(write(tmp_path / "l.png", pixels))


@pytest.mark.parametrize(
    ("make", "keys", "message"),
    [
        (lambda d: write(d / "l.png", TRUTH[:50]), {}, "130 x 50 px but .* 130 x 100 px"),
        (lambda d: write(d / "l.tif", TRUTH, place=1), {}, "wholly outside"),
        (lambda d: write(d / "l.png", TRUTH, palette=COLOURS[::-1]), {}, "different meanings"),
        (lambda d: d / "l.png", {}, "nothing matches 'l.png'"),
        (lambda d: write_features(d / "l.geojson", polygons(TRUTH)), {"classes": BY_NAME}, "needs an `aoi`"),
        (
            lambda d: write_features(d / "l.geojson", polygons(TRUTH)),
            VECTOR | {"label_field": "Kind"},
            "no field 'Kind'.*: kind",
        ),
        (
            lambda d: write_features(d / "l.geojson", [(shapely.box(0, 0, 9, 9), {"kind": "pool"})]),
            VECTOR,
            r"'pool' \(1 of 1",
        ),
        (
            lambda d: write_features(d / "l.geojson", [(shapely.box(9000, 0, 9009, 9), {"kind": "roof"})]),
            VECTOR,
            "wholly outside",
        ),
        (
            lambda d: write_layer(d / "l.geojson", [shapely.box(0, 0, 9, 9)], crs="EPSG:4326"),
            VECTOR,
            "cannot be in its CRS",
        ),
    ],
)
def test_faulty_labels_are_refused_with_their_cause(tmp_path, make, keys, message):
    with pytest.raises(PriorsamError, match=message):
        labels(make(tmp_path), **keys)


def test_an_exif_rotation_is_refused_only_where_it_is_ambiguous(tmp_path):
    def photo(orientation):
        (exif := Image.Exif())[274] = orientation
        Image.fromarray(COLOURS[TRUTH]).save(path := tmp_path / f"{orientation}.jpg", exif=exif)
        return path

    assert np.array_equal(labels(write(tmp_path / "l.png", TRUTH), image=photo(6)), TRUTH)
    for orientation, label in ((3, TRUTH), (6, TRUTH.T)):
        with pytest.raises(PriorsamError, match="EXIF rotation"):
            labels(write(tmp_path / "l.png", label), image=photo(orientation))
