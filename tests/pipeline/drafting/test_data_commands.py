"""data init and data check."""

import numpy as np
import pytest
import shapely
from affine import Affine
from helpers import (
    COLOURS,
    ORIGIN,
    TINY,
    blocks,
    build,
    make_dataset,
    picture,
    polygons,
    scene_table,
    write,
    write_features,
    write_manifest,
)

from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.training.train import train
from priorsam.pipeline.drafting.draft import draft_manifest
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.scenes.check import check_data
from priorsam.pipeline.scenes.source import open_manifest


def test_one_mosaic_and_one_geojson_go_to_a_score_with_no_edit(tmp_path, trained):
    truth = blocks(260, 1200)
    surveyed = [(shape, kind) for shape, kind in polygons(truth[:, :600])]
    draft_manifest(
        write(tmp_path / "ortho.tif", picture(truth)),
        write_features(tmp_path / "l.geojson", surveyed),
        manifest := tmp_path / "out/m.toml",
    )
    source, contents = open_manifest(manifest)
    assert [land.name for land in contents.classes] == ["background", "roof", "water"]
    covered = sum(scene.valid(Window(0, 0, 260, 1200)).astype(int) for scene in source.scenes)
    assert covered.max() == 1 and covered[:, :600].mean() > 0.95 and not covered[:, 640:].any()
    assert check_data(manifest).faults == []

    assert build(manifest, tmp_path / "s").tiles_total == 5 * 10
    train(manifest, tmp_path / "run", priors=tmp_path / "s", steps=100, **TINY)
    assert evaluate(tmp_path / "run", manifest, options=trained.options()).miou > 0.7


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("img/{}.tif", "gt/{}.png"),
        ("img/area{}_RGB.tif", "gt/mask_{}.png"),
        ("img/city {}/ortho.tif", "gt/city {}/truth.png"),
        ("img/{}.tif", "img/gt/{}.png"),
    ],
)
def test_folders_are_paired_and_split(tmp_path, image, label):
    for i in range(11):
        truth = blocks(40, 60, seed=i)
        write(tmp_path / image.format(i), picture(truth), place=i)
        if i < 10:
            write(tmp_path / label.format(i), np.moveaxis(COLOURS[truth], 2, 0))
    draft_manifest(tmp_path / "img", tmp_path / label[: label.index("gt") + 2], tmp_path / "m.toml")
    source, contents = open_manifest(tmp_path / "m.toml")
    expected = {
        (tmp_path / image.format(i)).as_posix(): (tmp_path / label.format(i)).as_posix() if i < 10 else None
        for i in range(11)
    }
    assert {scene.image: scene.label for scene in source.scenes} == expected
    assert {land.color for land in contents.classes} == {f"#{bytes(colour).hex()}" for colour in COLOURS}
    report = check_data(tmp_path / "m.toml")
    assert {split: summary.scenes for split, summary in report.splits.items()} == {
        "train": 7,
        "val": 1,
        "test": 2,
        "predict": 1,
    }
    assert report.faults == []
    with pytest.raises(PriorsamError, match="may hold your edits"):
        draft_manifest(tmp_path / "img", None, tmp_path / "m.toml")


def test_overlapping_images_are_cut_along_the_same_lines(tmp_path):
    for i in range(2):
        place = {"transform": ORIGIN @ Affine.translation(200 * i, 0)}
        write(tmp_path / f"img/{i}.tif", picture(blocks(130, 500, i)), **place)
        write(tmp_path / f"gt/{i}.tif", blocks(130, 500, i), **place)
    draft_manifest(tmp_path / "img", tmp_path / "gt", tmp_path / "m.toml")
    report = check_data(tmp_path / "m.toml")
    assert report.faults == []
    assert sum(sum(split.pixels.values()) for split in report.splits.values()) == 2 * 130 * 500


def test_class_names_stay_text(tmp_path):
    name = 'a "b" \\n $x^ [red]\n# é'
    features = [(shapely.box(x, 10, x + 20, 40), {"class": name}) for x in range(0, 300, 30)]
    draft_manifest(
        write(tmp_path / "a.tif", picture(blocks(64, 300))),
        write_features(tmp_path / "l.geojson", features),
        tmp_path / "m.toml",
    )
    report = check_data(tmp_path / "m.toml", out=tmp_path / "sheet.png")
    assert sum(split.pixels[name] for split in report.splits.values()) == 10 * 20 * 30


def test_check_counts_classes_and_draws_a_sheet(tmp_path):
    report = check_data(make_dataset(tmp_path), out=tmp_path / "sheet.png")
    assert list(report.splits["val"].pixels.values()) == np.bincount(blocks(200, 230, seed=1).ravel()).tolist()
    assert report.faults == [] and report.sheet.stat().st_size > 10_000


def test_check_reports_every_fault_at_once(tmp_path):
    truth = blocks(40, 40)
    for i, name in enumerate("abcde"):
        write(tmp_path / f"{name}.tif", picture(truth, seed=i), place=min(i, 3))
    for name, label in (("b", truth[:9]), ("c", truth + 7), ("d", truth), ("e", truth)):
        write(tmp_path / f"{name}.png", label)
    tables = [scene_table(f"{name}.tif", f"{name}.png", "test" if name == "e" else "train") for name in "abcdef"]
    faults = check_data(write_manifest(tmp_path, *tables)).faults
    expected = [
        "no image matches 'f.tif'",
        "nothing matches 'a.png'",
        "40 x 9 px",
        "does not know: 7",
        "cover the same ground",
    ]
    assert len(faults) == len(expected) and all(part in fault for part, fault in zip(expected, faults, strict=True))


def test_interlocking_flights_are_not_the_same_ground(tmp_path):
    truth, west = blocks(128, 128), np.tri(128, dtype=bool)
    write(tmp_path / "l.tif", truth)
    for name, mask in (("a", west), ("b", ~west)):
        write(tmp_path / f"{name}.tif", picture(truth), mask=mask)
    assert (
        check_data(
            write_manifest(tmp_path, scene_table("a.tif", "l.tif"), scene_table("b.tif", "l.tif", "test"))
        ).faults
        == []
    )


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("spacenet/pan_uint16.tif", "spacenet/pan_uint16.geojson"),
        ("spacenet/planet_int16.tif", "spacenet/planet_int16.geojson"),
        ("nrcan/tiled_image_1.tif", "nrcan/tiled_label_1.tif"),
        ("potsdam/2_10_RGBIR.tif", "potsdam/2_10_label.tif"),
        ("vaihingen/area1.png", "vaihingen/area1_ids.png"),
        ("loveda/images_png", "loveda/masks_png"),
    ],
)
def test_real_labelled_samples_go_from_a_draft_to_a_score(shared, tmp_path, trained, image, label):
    draft_manifest(shared / "data/samples" / image, shared / "data/samples" / label, manifest := tmp_path / "m.toml")
    report = check_data(manifest)
    assert report.faults == []
    build(manifest, tmp_path / "s", tile=256)
    train(manifest, tmp_path / "run", priors=tmp_path / "s", steps=2, **TINY)
    scores = evaluate(tmp_path / "run", manifest, options=trained.options())
    assert {name: each.pixels for name, each in scores.classes.items()} == report.splits["test"].pixels
