"""Scores of finished maps, whole objects, reports and samples."""

import json
import shutil
from dataclasses import asdict
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely
from affine import Affine
from helpers import CLASSES, COLOURS, NAMES, ORIGIN, blocks, picture, read, scene_table, write, write_manifest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.stats import binomtest
from sklearn import metrics as sk

import priorsam
from priorsam.model.scoring.estimates import allocate, estimate
from priorsam.model.scoring.objects import ObjectCounter
from priorsam.pipeline.geometry.tiles import Tiling

TRUTH = blocks(90, 120, seed=3)
GUESS = np.roll(TRUTH, 2, 1)


@pytest.fixture
def town(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.tif", picture(TRUTH))
    write("l.tif", TRUTH)
    return write_manifest(tmp_path, scene_table("a.tif", "l.tif", "test"))


def test_score_on_predicts_map_equals_evaluate_and_compare_finds_it(trained, tmp_path):
    runs = [shutil.copytree(trained.run, tmp_path / name, ignore=shutil.ignore_patterns("evaluation")) for name in "ab"]
    evaluated = priorsam.evaluate(runs[0], trained.manifest, objects="roof", options=trained.options())
    priorsam.predict(runs[0], trained.manifest, tmp_path / "maps", confidence=True, options=trained.options())
    scored, aside = (
        priorsam.score(tmp_path / "maps", trained.manifest, objects=["roof"]),
        dict.fromkeys(("tta", "priors", "weights", "report")),
    )
    assert asdict(scored) == asdict(evaluated) | aside and scored.objects["roof"].matched > 5
    assert json.loads((runs[0] / "evaluation/m-test/scores.json").read_text()) == asdict(evaluated)
    (record := runs[1] / "run.json").write_text(record.read_text().replace('"seed": 0', '"seed": 5'))
    compared = priorsam.compare(*runs)
    assert compared.settings == {"seed": [0, 5]} and compared.scores["m-test: mIoU"] == [evaluated.miou, None]


FOREIGN = {
    "values": lambda: write("maps/x.tif", GUESS),
    "colours": lambda: write("maps/x.tif", np.moveaxis(COLOURS[GUESS], 2, 0)),
    "by name": lambda: [write(f"maps/{name}_pred.png", each) for name, each in (("a", GUESS), ("b", TRUTH))],
    "finer": lambda: write("maps/x.tif", GUESS.repeat(2, 0).repeat(2, 1), transform=ORIGIN @ Affine.scale(0.5)),
    "in two sheets": lambda: [
        write(f"maps/{x}.tif", GUESS[:, x : x + 60], transform=ORIGIN @ Affine.translation(x, 0)) for x in (0, 60)
    ],
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_another_tools_map_is_scored_as_scikit_learn_does(town, kind):
    FOREIGN[kind]()
    result = priorsam.score("maps", town)
    assert result.confusion == sk.confusion_matrix(TRUTH.ravel(), GUESS.ravel()).tolist()
    for name, function in (("users_accuracy", sk.precision_score), ("producers_accuracy", sk.recall_score)):
        expected = function(TRUTH.ravel(), GUESS.ravel(), average=None)
        assert [getattr(each, name) for each in result.classes.values()] == pytest.approx(expected)


def test_holes_in_a_map_count_as_wrong_and_doubtful_values_are_asked_about(town):
    write("holed.tif", np.where(np.arange(120) < 30, np.uint8(255), TRUTH), nodata=255)
    assert priorsam.score("holed.tif", town).oa == 0.75
    with pytest.raises(priorsam.PriorsamError, match="No map lies on the scene 'a'"):
        priorsam.score(write("elsewhere.tif", TRUTH, place=3), town)
    town.write_text(
        town.read_text().replace("value = 1", "value = x").replace("value = 2", "value = 1").replace("= x", "= 2")
    )
    with pytest.raises(priorsam.PriorsamError, match="--values"):
        priorsam.score("l.tif", town)
    assert [priorsam.score("l.tif", town, values=each).oa for each in ("labels", "positions")] == [
        1,
        np.mean(TRUTH == 0),
    ]


@given(st.integers(0, 99), st.integers(7, 130))
def test_objects_are_counted_as_on_the_whole_scene(seed, block):
    truth = blocks(90, 120, seed)
    guess, counter, matched = np.roll(truth, seed % 9, 1), ObjectCounter([1]), 0
    for window in Tiling(truth.shape, block).windows():
        counter.add(window, truth[window.slices], guess[window.slices])
    (ours, true), (theirs, predicted) = ndimage.label(truth == 1), ndimage.label(guess == 1)
    for i, j in np.ndindex(true, predicted):
        matched += 2 * ((ours == i + 1) & (theirs == j + 1)).sum() >= ((ours == i + 1) | (theirs == j + 1)).sum()
    assert counter.counts().tolist() == [[true, predicted, matched]]


def test_the_report_stands_alone_and_names_stay_text(town):
    class Page(HTMLParser):
        tags, text = [], []

        def handle_starttag(self, tag, attributes):
            self.tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            self.text.append(data)

    write_manifest(
        Path(), scene_table("a.tif", "l.tif", "test"), head='name = "<b>"', classes=CLASSES.replace("roof", "<b>$'")
    )
    result = priorsam.score("l.tif", town, out="report")
    Page().feed(Path(result.report).read_text(encoding="utf-8") + result._repr_html_())
    links = [link for _, each in Page.tags for link in (each.get("src"), each.get("href")) if link]
    assert "b" not in dict(Page.tags) and "<b>$'" in Page.text and len(links) == 7
    assert all(link.startswith("data:") for link in links)


def test_the_estimators_reproduce_table_8_of_olofsson():
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    result = estimate(counts, np.array([200_000, 150_000, 3_200_000, 6_450_000]) * 0.09, "abcd")
    first = result.classes["a"]
    assert (round(first.area.estimate), round(first.area.margin)) == (21_158, 6_158)
    figures = [
        value for each in (result.oa, first.users_accuracy, first.producers_accuracy) for value in vars(each).values()
    ]
    assert figures == pytest.approx([0.9465, 0.0185, 0.880, 0.074, 0.749, 0.213], abs=6e-4)


def test_intervals_cover_the_true_areas_19_times_in_20():
    rng, hits = np.random.default_rng(0), []
    shares = np.array([[0.5, 0.06, 0.04], [0.05, 0.2, 0.02], [0.02, 0.02, 0.09]])
    for _ in range(1000):
        counts = rng.multinomial(allocate(shares.sum(1), 300), shares / shares.sum(1, keepdims=True))
        areas = [each.area for each in estimate(counts, shares.sum(1), "abc").classes.values()]
        hits += [abs(area.estimate - true) <= area.margin for area, true in zip(areas, shares.sum(0), strict=True)]
    assert counts.sum() == 300 and 0.93 < np.mean(hits) < 0.96


def test_a_class_with_no_error_in_the_sample_is_still_in_doubt():
    water = estimate(np.array([[30, 0], [0, 200]]), np.array([10.0, 90]), ["water", "land"]).classes["water"]
    bound = 1 - binomtest(30, 30, alternative="greater").proportion_ci(0.95).low
    assert (water.users_accuracy.margin, water.area.margin) == pytest.approx((bound, 10 * bound))


def filled(source, answer, path="filled.gpkg", change=lambda points: points):
    meta, _, wkb, columns = pyogrio.raw.read(source, layer=0)
    x, y = ~ORIGIN @ tuple(shapely.get_coordinates(points := shapely.from_wkb(wkb)).T)
    columns[list(meta["fields"]).index("reference")] = np.array(list(map(answer, y.astype(int), x.astype(int))), object)
    Path(path).unlink(missing_ok=True)
    pyogrio.raw.write(
        path, shapely.to_wkb(change(points)), columns, meta["fields"], crs=meta["crs"], geometry_type="Point"
    )
    return path, (y.astype(int), x.astype(int))


def test_a_filled_sample_gives_intervals_and_any_other_its_cause(trained, town):
    [path] = priorsam.predict(trained.run, "a.tif", "map.tif", options=trained.options(priors="s"))
    drawn = [priorsam.sample(path, f"{i}.gpkg", points=200, seed=seed) for i, seed in enumerate((0, 0, 1))]
    places = [np.array(filled(each, lambda y, x: "")[1]) for each in drawn]
    assert np.array_equal(places[0], places[1]) and not np.array_equal(places[0], places[2])

    def truth(y, x):
        return f" {NAMES[GUESS[y, x]].upper()}"

    checked, pixels = filled(drawn[0], truth)
    result = priorsam.score(shutil.copy(path, "copy.tif"), checked)
    assert (
        result.counts == sk.confusion_matrix(read(path)[pixels], GUESS[pixels]).tolist()
        and np.sum(result.counts) == 200
    )
    for i, each in enumerate(result.classes.values()):
        assert each.points >= 50 and abs(each.area.estimate - (i == GUESS).sum() / 4) < 2 * each.area.margin
    for arguments, message in (
        (lambda: (path, drawn[0]), "not filled in: 200 of 200"),
        (lambda: ("l.tif", checked), "drawn from another map"),
        (lambda: (path, filled(drawn[0], lambda y, x: "rof")[0]), "'rof', which is none of"),
        (
            lambda: (
                path,
                filled(drawn[0], truth, change=lambda points: shapely.transform(points, lambda xy: xy + 2))[0],
            ),
            "moved",
        ),
    ):
        with pytest.raises(priorsam.PriorsamError, match=message):
            priorsam.score(*arguments())
