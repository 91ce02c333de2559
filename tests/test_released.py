"""What release 0.1.0 stored opens whole. released/write_0_1_0.py says how the files were made."""

import csv
import tarfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import zarr
from helpers import Regions, add_overviews, build, read, scene_table, write_manifest

from priorsam.model.inference.predict import Extras, predict
from priorsam.model.inference.predictor import MapOptions
from priorsam.model.run import Run
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.training.train import train
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.priors.status import store_status

BUILD = BuildOptions(segmenter=Regions(), device="cpu", precision="fp32")
OPTIONS = MapOptions(priors="priors.zarr", build=BUILD)


@pytest.fixture(autouse=True, params=["as stored", "with overviews added"])
def released(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("released") / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for split in ("train", "val", "test") if "overviews" in request.param else ():
        add_overviews(f"{split}.tif")
        add_overviews(f"{split}-labels.tif")


def rows(path):
    with Path(path).open() as file:
        return np.array(list(csv.reader(file))[1:], float)


def test_the_store_is_complete_and_holds_the_priors_of_today():
    assert build_priors("m.toml", "priors.zarr", options=BUILD).tiles_built == 0
    assert store_status("priors.zarr", verify=True).tiles_done == 18
    build("m.toml", "new.zarr", preset="paper", stability=0.9)
    for array in ("train/sgo", "val/sgb", "test/sgo"):
        assert np.array_equal(*(zarr.open_array(f"{store}.zarr/{array}")[:] for store in ("priors", "new")))


def test_the_finished_run_gives_the_same_map_and_the_old_one_is_kept():
    classes, confidence = read("map.tif"), read("map.confidence.tif")
    with rasterio.open("map.tif", "r+", IGNORE_COG_LAYOUT_BREAK="YES") as file:
        file.update_tags(NOTE="checked on site")
    edited = Path("map.tif").read_bytes()
    predict("finished", "test.tif", "map.tif", options=OPTIONS, extras=Extras(confidence=True))
    assert np.array_equal(read("map.tif"), classes)
    assert np.abs(read("map.confidence.tif") - confidence.astype(int)).max() <= 1
    assert Path("map.tif.0.1.0").read_bytes() == edited
    assert evaluate("finished", "m.toml", options=OPTIONS).miou == pytest.approx(0.922526, abs=1e-4)


def test_the_finished_run_knows_its_ground_and_can_be_made_longer():
    leak = write_manifest(Path(), scene_table("val.tif", "val-labels.tif", "test"), name="leak.toml")
    with pytest.raises(PriorsamError, match="has seen the ground"):
        evaluate("finished", leak, options=OPTIONS)
    assert train("m.toml", "finished", priors="priors.zarr", device="cpu", steps=61).steps == 61
    assert Run.open("finished").record.version == 2


def test_the_half_finished_run_ends_where_the_release_would_have():
    train("no-val.toml", "half", priors="priors.zarr", device="cpu", precision="fp32")
    assert rows("half/metrics.csv") == pytest.approx(rows("half-when-finished.csv"), abs=5e-3)


def test_the_half_finished_run_refuses_changed_labels():
    with rasterio.open("train-labels.tif", "r+") as file:
        file.write(np.full((1, 9, 9), 2, np.uint8), window=((0, 9), (0, 9)))
    with pytest.raises(PriorsamError, match="have changed"):
        train("no-val.toml", "half", priors="priors.zarr")
