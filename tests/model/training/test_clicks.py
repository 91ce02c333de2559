"""From a layer of clicks to a corrected map."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio.warp
import shapely
import torch
from helpers import NAMES, ORIGIN, UTM, blocks, build, picture, read, scene_table, write, write_features, write_manifest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

import priorsam
from priorsam.model.network.vit import VitEncoder
from priorsam.model.run import Run
from priorsam.model.training.clicks.fitting import logistic
from priorsam.model.training.clicks.folds import NEAR, folds_of
from priorsam.model.training.clicks.samples import Sample, read_samples
from priorsam.pipeline.basics.progress import silent
from priorsam.pipeline.labels.reading import open_labels
from priorsam.pipeline.scenes.source import open_manifest

TINY = {
    "recipe": "frozen",
    "backbone": "test_vit",
    "pretrained": False,
    "crop": 64,
    "device": "cpu",
    "precision": "fp32",
}
TRUTH = blocks(150, 200, seed=2).repeat(2, 0).repeat(2, 1)


def clicks(count=25, seed=0):
    rng = np.random.default_rng(seed)
    inner = [np.argwhere(ndimage.binary_erosion(i == TRUTH, iterations=10)) for i in range(3)]
    return [
        point(y, x, name)
        for name, own in zip(NAMES, inner, strict=True)
        for y, x in rng.choice(own, count, replace=False)
    ]


def point(y, x, name):
    return shapely.Point(x + 0.5, y + 0.5), {"class": name}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("images/ortho.tif", picture(TRUTH))
    priorsam.draft_manifest("images", write_features(Path("clicks.geojson"), clicks()), "site.toml")
    build("site.toml", "priors.zarr", tile=256)

    def train(features=None, **settings):
        if features:
            write_features(Path("clicks.geojson"), features)
        return priorsam.train("site.toml", "run", priors="priors.zarr", cache="cache", **TINY | settings)

    return train


def test_clicks_give_an_ordinary_run(site, trained):
    import onnxruntime

    report = site()
    assert "sparse = true" in Path(
        "site.toml"
    ).read_text() and "not the map's accuracy" in report._repr_html_().replace("&#x27;", "'")
    assert [(each.labels, each.accuracy > 0.85) for each in report.fit.classes.values()] == [(25, True)] * 3
    assert priorsam.evaluate("run", trained.manifest, options=trained.options()).oa > 0.7
    [path] = priorsam.predict("run", "images", "maps", options=trained.options())
    assert np.mean(read(path) == TRUTH) > 0.9
    shutil.rmtree("cache")
    assert (
        np.mean(priorsam.Predictor("run", trained.options())(np.moveaxis(picture(TRUTH), 0, 2)) == read(path)) > 0.9995
    )

    priorsam.export_onnx("run", "m.onnx")
    image, none = picture(TRUTH)[None, :, :64, :64].astype(np.float32), np.zeros((1, 64, 64), np.int32)
    [logits] = onnxruntime.InferenceSession("m.onnx").run(None, {"image": image, "sgo": none, "sgb": none})
    assert logits == pytest.approx(Run.open("run").network()(torch.tensor(image)).detach().numpy(), abs=0.01)


def test_a_second_round_encodes_nothing_takes_corrections_and_keeps_the_first(site, trained, monkeypatch, caplog):
    site()
    first = read(priorsam.predict("run", "images", "maps", options=trained.options())[0])
    assert site().fit.round == 1
    monkeypatch.setattr(VitEncoder, "tokens", None)
    objects = ndimage.label(TRUTH[:256, :256] == 1)[0]
    largest = [np.argwhere(objects == i) for i in np.argsort(-np.bincount(objects.ravel())[1:])[:3] + 1]
    more = [
        point(*own[len(own) // 3], name)
        for own, name in zip(largest, ("Solar panel", "solarpanel ", " WATER"), strict=True)
    ]
    caplog.set_level("INFO")
    report = site(clicks() + more)
    assert list(report.fit.classes) == [*NAMES, "Solar panel"] and "new class 'Solar panel'" in caplog.text
    second = read(priorsam.predict("run", "images", "maps", options=trained.options())[0])
    assert [set(second[*own.T].tolist()) for own in largest] == [{3}, {3}, {2}]
    assert np.array_equal(read(priorsam.predict("run/rounds/1", "images", "old", options=trained.options())[0]), first)


def test_a_corrected_map_is_labels_and_init_says_what_it_matched(site, trained, caplog):
    site()
    caplog.set_level("INFO")
    for labels in priorsam.predict("run", "images", "map.tif", vector="map.gpkg", options=trained.options()):
        priorsam.draft_manifest("images", labels, manifest := f"{labels.suffix[1:]}.toml")
        assert {land.name for land in open_manifest(manifest)[1].classes} >= set(NAMES)
    manifest = write_manifest(
        Path(),
        scene_table("images/ortho.tif", "map.tif"),
        scene_table(*(str(trained.folder / n) for n in ("val.tif", "val-labels.tif")), "val"),
    )
    build(manifest, "priors.zarr", tile=256)
    assert priorsam.train(manifest, "dense", priors="priors.zarr", init="run", steps=1, **TINY).steps == 1
    assert "matches field, roof, water" in caplog.text


def test_mislabelled_and_lost_clicks_are_named(site, caplog):
    features = [*clicks(), point(-500, 10, "roof")]
    features[60] = features[60][0], {"class": "field"}
    [doubt] = [text for text in site(features).fit.doubtful if "feature 60 " in text]
    assert doubt == "clicks.geojson feature 60 is 'field', and looks like 'water'"
    assert re.search(r"1 of 76 points are left out.*clicks.geojson feature 75\.", caplog.text)


@pytest.mark.parametrize(
    ("features", "settings", "message"),
    [
        (clicks()[:25], {}, "give only 'field'"),
        (clicks()[:51], {}, "only one click of 'water'"),
        (
            [*clicks(), (clicks()[0][0], {"class": "roof"})],
            {},
            r"feature 0 \('field'\) and .* two classes on one pixel",
        ),
        (None, {"steps": 5}, "`steps` is for training in steps"),
    ],
)
def test_bad_clicks_are_refused(site, features, settings, message):
    with pytest.raises(priorsam.PriorsamError, match=message):
        site(features, **settings)
    assert not Path("run/run.json").exists()


@pytest.mark.parametrize("head", ["", "resolution = 2.0"])
def test_each_reference_point_counts_once_and_clicks_do_not_score_themselves(site, trained, head):
    Path("site.toml").write_text(f"{head}\n{Path('site.toml').read_text()}")
    build("site.toml", "priors.zarr", tile=256, options={"overwrite": True})
    site()
    write_features(Path("reference.geojson"), [*(points := clicks(8, seed=11)), points[0]])
    priorsam.draft_manifest("images", "reference.geojson", "reference.toml")
    result = priorsam.evaluate("run", "reference.toml", options=trained.options())
    assert np.sum(result.confusion, axis=1).tolist() == [9, 8, 8] and result.bf1 is None
    with pytest.raises(priorsam.PriorsamError, match=r"was trained on 75 of these points"):
        priorsam.evaluate("run", "site.toml", options=trained.options())


def test_a_long_scribble_and_a_large_sample_are_worth_a_few_clicks(site):
    more = [shapely.LineString([(0, 0), (400, 290)]), shapely.box(200, 0, 400, 100)]
    write_features(Path("clicks.geojson"), clicks() + [(shape, {"class": "roof"}) for shape in more])
    source, manifest = open_manifest("site.toml")
    shapes = [each for each in read_samples(source.scenes, manifest, "", silent) if not each.is_click]
    assert sum(each.weight for each in shapes) == pytest.approx(6) and len({each.label for each in shapes}) == 2
    assert shapely.dwithin(shapely.union_all(more), shapely.points([(s.column, s.row) for s in shapes]), 1).all()


def dms(degrees):
    return f"{int(degrees)}°{int(degrees * 60 % 60)}'{degrees * 3600 % 60:.4f}"


TABLES = {
    "plain": ("class,lon,lat\n", lambda x, y, lon, lat, name: f"{name},{lon},{lat}\n", "utf-8"),
    "German Excel": (
        "sep=;\r\nLatitude;Longitude;Klasse\r\n",
        lambda x, y, lon, lat, name: f"{lat};{lon};{name}\r\n;;\r\n".replace(".", ","),
        "utf-8-sig",
    ),
    "the image's CRS": (
        "Easting (m)\tNorthing (m)\tlabel\n",
        lambda x, y, lon, lat, name: f"{x:,}\t{y:,}\t{name}\n",
        "utf-16",
    ),
    "a GPS": (
        "Survey 7\nLat, Long, Type\n",
        lambda x, y, lon, lat, name: f"N{dms(lat)}, {dms(lon)} E, {name}\n",
        "utf-8",
    ),
    "swapped": ("class,lat,lon\n", lambda x, y, lon, lat, name: f"{name},{lon},{lat}\n", "utf-8"),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_points_of_a_layer(site, kind):
    heading, row, encoding = TABLES[kind]
    for shape, values in clicks():
        x, y = ORIGIN @ (shape.x, shape.y)
        heading += row(x, y, *np.ravel(rasterio.warp.transform(UTM, "EPSG:4326", [x], [y])), values["class"])
    Path("clicks.csv").write_bytes(heading.encode(encoding))
    if kind == "swapped":
        with pytest.raises(priorsam.PriorsamError, match="coordinates swapped"):
            priorsam.draft_manifest("images", "clicks.csv", "table.toml")
        return
    priorsam.draft_manifest("images", "clicks.csv", "table.toml")
    ours, theirs = (
        open_labels(source.scenes[0], each).points for source, each in map(open_manifest, ("table.toml", "site.toml"))
    )
    assert np.array_equal(ours.pixels, theirs.pixels) and np.array_equal(ours.classes, theirs.classes)


@given(st.integers(0, 99))
def test_neighbours_and_clicks_in_one_object_share_a_fold(seed):
    rng = np.random.default_rng(seed)
    places, objects = rng.uniform(0, 900, (80, 2)), rng.integers(-60, 30, 80).clip(-1)
    folds = folds_of([Sample(0, *place, i % 3, 1, ("", None, i, 0)) for i, place in enumerate(places)], objects, seed)
    alike = (np.linalg.norm(places[:, None] - places, axis=2) < NEAR) | ((objects[:, None] == objects) & (objects >= 0))
    assert (folds[:, None] == folds)[alike].all() and len(set(folds)) == 5


def test_the_fit_is_scikit_learns():
    rng = np.random.default_rng(0)
    classes, weights = rng.integers(3, size=60), rng.uniform(0.5, 2, 60)
    features = rng.normal(size=(60, 90)) + np.eye(3, 90)[classes]
    theirs = LogisticRegression(alpha=0.1 * weights.sum(), fit_intercept=False, tol=1e-8).fit(
        features, classes, weights
    )
    ours = logistic(torch.tensor(features).float(), torch.eye(3)[classes] * torch.tensor(weights).float()[:, None], 0.1)
    assert ours.T.numpy() == pytest.approx(theirs.coef_, abs=2e-3)
