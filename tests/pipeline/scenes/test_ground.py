"""The same ground is never in two splits, however the frames are placed."""

import numpy as np
import pytest
from affine import Affine
from helpers import ORIGIN, TINY, UTM, blocks, picture, rpcs_at, scene_table, write, write_manifest
from rasterio.control import GroundControlPoint

from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.settings import TrainSettings
from priorsam.model.training.data import load_data
from priorsam.model.training.train import train
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.scenes.check import check_data

SITE = 'LOCAL_CS["{}",UNIT["metre",1]]'


def moved(left, top=0):
    return ORIGIN @ Affine.translation(left, top)


def control_points(left, top=0):
    points = [GroundControlPoint(y, x, *(moved(left, top) @ (x, y))) for y in (0, 64) for x in (0, 64)]
    return {"crs": UTM, "gcps": points}


PLACES = {
    "projected": lambda left, top=0: {"transform": moved(left, top)},
    "control points": control_points,
    "site grid": lambda left, top=0: {"crs": SITE.format("quarry"), "transform": moved(left, top)},
    "no CRS": lambda left, top=0: {"crs": None, "transform": moved(left, top)},
    "RPCs": lambda left, top=0: {"crs": None, "rpcs": rpcs_at(left, top)},
    "antimeridian": lambda left, top=0: {
        "crs": "EPSG:32660",
        "transform": Affine(0.5, 0, 833_960 + left / 2, 0, -0.5, 900 - top / 2),
    },
}


def frame(folder, name, split, where, seed=0):
    write(folder / f"{name}.tif", picture(blocks(64, 64), seed), **where)
    write(folder / f"{name}.png", blocks(64, 64))
    return scene_table(f"{name}.tif", f"{name}.png", split)


def leaks(folder, first, second):
    return check_data(
        write_manifest(folder, frame(folder, "a", "train", first), frame(folder, "b", "test", second, 1))
    ).faults


@pytest.mark.parametrize("kind", PLACES)
def test_frames_that_overlap_are_a_fault_and_neighbours_are_none(tmp_path, kind):
    assert "cover the same ground" in leaks(tmp_path, PLACES[kind](0), PLACES[kind](50))[0]
    assert leaks(tmp_path, PLACES[kind](0), PLACES[kind](64)) == []


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (PLACES["projected"](0), control_points(20), True),
        (PLACES["projected"](0), PLACES["no CRS"](20), True),
        (PLACES["site grid"](0), {"crs": SITE.format("harbour"), "transform": ORIGIN}, False),
        (PLACES["projected"](0), {"crs": "EPSG:32633", "transform": ORIGIN}, False),
        (PLACES["antimeridian"](0), {"crs": "EPSG:32632", "transform": Affine(0.5, 0, 5e5, 0, -0.5, 900)}, False),
        ({"crs": None, "transform": Affine(1, 0, 0, 0, -1, 64)},) * 2 + (False,),
    ],
)
def test_frames_placed_in_different_ways(tmp_path, first, second, shared):
    assert bool(leaks(tmp_path, first, second)) == shared


@pytest.mark.parametrize("kind", list(PLACES)[:5])
@pytest.mark.parametrize("corners", [[(0, 0)] * 3, [(0, 0), (100, 30), (210, -20)]], ids=["flights", "frames"])
def test_held_out_ground_is_held_out_of_every_frame(tmp_path, kind, corners):
    tables = []
    for i, (left, top) in enumerate(corners):
        rows, columns = np.indices((320, 384))
        write(
            tmp_path / f"{i}.tif",
            np.stack([rows + top + 20, columns + left, rows * 0 + i]).astype(np.uint16),
            **PLACES[kind](left, top),
        )
        write(tmp_path / f"{i}.png", blocks(320, 384))
        tables.append(scene_table(f"{i}.tif", f"{i}.png"))
    data = load_data(write_manifest(tmp_path, *tables), None, TrainSettings(fusion="none", jitter=0, **TINY))
    held_out, trained = np.zeros((2, 400, 600), bool)
    for seen, crops, count in ((held_out, data.validation, len(data.validation)), (trained, data.training, 600)):
        for image, label, *_ in map(crops.__getitem__, range(count)):
            seen[*image[:2, label != 255].long().numpy()] = True
    assert not (held_out & trained).any()
    assert 0.07 < held_out.sum() / (held_out | trained).sum() < 0.25 and trained.sum() > 0.7 * 320 * (384 + left)


@pytest.mark.parametrize("kind", ["site grid", "no CRS", "RPCs"])
def test_no_score_and_no_validation_on_ground_that_a_run_trained_on(tmp_path, kind):
    tables = [frame(tmp_path, "a", "train", PLACES[kind](0)), frame(tmp_path, "b", "val", PLACES[kind](200), 1)]
    train(write_manifest(tmp_path, *tables), tmp_path / "run", fusion="none", steps=1, **TINY)
    assert evaluate(tmp_path / "run", tmp_path / "m.toml", split="val").oa > 0
    for split in ("test", "val"):
        tables = [frame(tmp_path, "c", "train", PLACES[kind](400), 2), frame(tmp_path, "d", split, PLACES[kind](30), 3)]
        with pytest.raises(PriorsamError, match=f"has seen the ground of the {split} scene 'd'"):
            evaluate(tmp_path / "run", write_manifest(tmp_path, *tables), split=split)
    with pytest.raises(PriorsamError, match="has seen the ground"):
        train(tmp_path / "m.toml", tmp_path / "next", init=tmp_path / "run", steps=1)
