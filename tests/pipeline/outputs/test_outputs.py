"""No output replaces a user's work, and each is whole or absent."""

import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
from helpers import TINY, blocks, cli, disk_full_at, picture, read, scene_table, write, write_manifest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from priorsam.model.inference.predict import Extras, predict
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.training.train import train
from priorsam.pipeline.basics.files import full_disk
from priorsam.pipeline.drafting.draft import draft_manifest
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.outputs import in_use
from priorsam.pipeline.priors.export import export_priors
from priorsam.pipeline.priors.preview import preview_priors
from priorsam.pipeline.scenes.check import check_data

TRUTH = blocks(70, 90, seed=3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.tif", picture(TRUTH), place=9)
    write("a.png", picture(TRUTH))


@pytest.fixture
def mapped(trained):
    def run(source="a.tif", out="map.tif", overwrite=False, tta=False, progress=lambda *_: None, **extras):
        options = trained.options(use_priors=False, tta=tta)
        return predict(
            trained.run, source, out, options=options, extras=Extras(**extras), overwrite=overwrite, progress=progress
        )

    return run


@pytest.fixture
def commands(trained, mapped):
    """Each output, and a call that writes it."""

    def draft(**more):
        Path("d.toml").unlink(missing_ok=True)
        draft_manifest(trained.folder / "test.tif", trained.folder / "test-labels.tif", "d.toml", **more)

    return {
        "map.tif": mapped,
        "map.confidence.tif": lambda **more: mapped(confidence=True, **more),
        "v.gpkg": lambda **more: mapped(vector="v.gpkg", **more),
        "v.geojson": lambda **more: mapped(vector="v.geojson", **more),
        "map.png": lambda **more: mapped("a.png", "map.png", **more),
        "s.zip": lambda **more: mapped("a.png", "s.zip", **more),
        "e/worst.png": lambda **more: evaluate(trained.run, trained.manifest, out="e", **more),
        "p.png": lambda **more: preview_priors(trained.store, "p.png", **more),
        "x/val.sgo.tif": lambda **more: export_priors(trained.store, "x", **more),
        "x/val.objects.gpkg": lambda **more: export_priors(trained.store, "x", vector=True, **more),
        "sheet.png": lambda **more: check_data(trained.manifest, out="sheet.png", **more),
        "d.aoi/val/test.gpkg": draft,
    }


RASTERS = ["map.tif", "map.confidence.tif", "map.png", "x/val.sgo.tif"]
VECTORS = ["v.gpkg", "v.geojson", "x/val.objects.gpkg", "d.aoi/val/test.gpkg"]


@pytest.mark.parametrize("name", [*RASTERS, *VECTORS, "s.zip", "e/worst.png", "p.png", "sheet.png"])
def test_a_changed_output_is_refused_until_overwrite(commands, name):
    command, path = commands[name], Path(name)
    command()
    command()
    if path.suffix == ".png":
        Image.open(path).verify()  # the seal leaves each chunk's checksum right
    path.write_bytes(edited := path.read_bytes() + b" ")
    with pytest.raises(PriorsamError, match=f"{name} has been changed"):
        command()
    assert path.read_bytes() == edited
    command(overwrite=True)
    assert path.read_bytes() != edited
    command()


def contents(path):
    if path.name in [Path(name).name for name in VECTORS]:
        return pyogrio.raw.read(path)[2].tolist()
    return zipfile.ZipFile(path).read("a.png") if path.suffix == ".zip" else read(path).tolist()


@pytest.mark.parametrize("name", [*RASTERS, *VECTORS, "s.zip", "p.png"])
def test_a_full_disk_at_any_byte_leaves_a_whole_file_or_none(commands, name):
    commands[name]()
    whole, size = contents(path := Path(name)), path.stat().st_size
    for limit in (*np.linspace(1, size - 1, 3 if name == "p.png" else 7, dtype=int).tolist(), size - 9):
        path.unlink()
        with pytest.raises(OSError) as failure, disk_full_at(limit):
            commands[name]()
        assert full_disk(failure.value) and not path.exists()
        commands[name]()
        assert contents(path) == whole
    assert {path.name for path in Path().rglob(".*")} <= {".priorsam"} and not list(Path().rglob("*.blocks"))


@pytest.mark.parametrize("size", [200, 1500, 3_000_000])
def test_a_full_disk_is_one_line_and_the_same_command_then_works(trained, size):
    Path("tiny.toml").write_text('pretrained = false\nbackbone = "test_resnet"\nwidth = 8\ncrop = 64\nsteps = 1')
    words = ["train", trained.manifest, "--out", "run", "--fusion", "none", "--config", "tiny.toml"]
    if size == 1500:
        words = ["predict", trained.run, "a.tif", "--out", "map.tif", "--no-priors"]
    with disk_full_at(size):
        result = cli(*words)
    *notes, last = result.stderr.splitlines()
    assert result.returncode == 1 and last.startswith("Error: Cannot write") and len(notes) <= 2, result.stderr
    assert cli(*words).returncode == 0


def test_only_the_same_source_replaces_a_map(mapped, trained):
    write("south/a.tif", picture(TRUTH[::-1]), place=8)
    [path] = mapped(out="maps")
    first = path.read_bytes()
    area = scene_table("a.tif", split="test", aoi=[680_000, 5_399_980, 680_020, 5_400_000])
    for other in ("south/a.tif", write_manifest(Path(), area)):
        with pytest.raises(PriorsamError, match=r"a\.tif was made from another source"):
            mapped(other, "maps")
    assert path.read_bytes() == first
    mapped(shutil.copy("a.tif", "south/a.tif"), "maps", tta=True)
    assert path.read_bytes() != first


def test_overwrite_spares_foreign_files_and_inputs(mapped):
    mapped()
    Path("mine.tif").write_text("years of work")
    for arguments in ({"out": "mine.tif"}, {"source": "map.tif", "out": "./map.tif"}):
        with pytest.raises(PriorsamError, match="priorsam did not write it"):
            mapped(overwrite=True, **arguments)
    write("in/a.tif", picture(TRUTH))
    write("in/a.confidence.tif", picture(TRUTH))
    with pytest.raises(PriorsamError, match="Two outputs would both be"):
        mapped("in", "maps", confidence=True)


@contextmanager
def held_open(path):
    code = "import sys; file = open(sys.argv[1]); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as viewer:
        viewer.stdout.readline()
        in_use._open_files.cache_clear()
        yield


def test_an_open_map_is_skipped_if_done_and_refused_if_not(mapped):
    mapped()
    with held_open("map.tif"):
        mapped()
        with pytest.raises(PriorsamError, match=r"map\.tif is open in another program"):
            mapped(tta=True)
        mapped(tta=True, overwrite=True)


def test_overwriting_an_open_geopackage_keeps_it_and_the_gis_in_step(mapped):
    mapped(vector="v.gpkg")
    with closing(sqlite3.connect("v.gpkg", isolation_level=None)) as gis:
        gis.execute("PRAGMA journal_mode = WAL")
        gis.execute("CREATE TABLE notes AS SELECT zeroblob(20000)")
        with pytest.raises(PriorsamError, match=r"v\.gpkg is open"):
            mapped(vector="v.gpkg")
        mapped(vector="v.gpkg", simplify=2, overwrite=True)
        assert gis.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        assert not gis.execute("SELECT * FROM sqlite_master WHERE name = 'notes'").fetchall()
    mapped(vector="fresh/v.gpkg", simplify=2)
    assert contents(Path("v.gpkg")) == contents(Path("fresh/v.gpkg"))


def test_a_geopackage_that_was_only_looked_at_is_still_ours(mapped):
    mapped(vector="v.gpkg")
    before = Path("v.gpkg").read_bytes()
    with closing(sqlite3.connect("v.gpkg")) as gis:
        for mode in ("WAL", "DELETE"):
            gis.execute(f"PRAGMA journal_mode = {mode}")
    assert Path("v.gpkg").read_bytes() != before
    mapped(vector="v.gpkg", simplify=1)


def test_a_name_taken_while_the_map_is_made_is_left_alone(mapped):
    write("b.tif", picture(TRUTH[::-1]), place=8)

    def neighbour(stage, done, total):
        if stage == "Mapping blocks" and not done:
            mapped("b.tif")

    with pytest.raises(PriorsamError, match="while this command ran"):
        mapped(progress=neighbour)
    assert np.mean(read("map.tif") == TRUTH[::-1]) > 0.85


@pytest.mark.parametrize("name", ["metrics.csv", "curves.png", "samples.png", "weights.safetensors"])
def test_a_longer_run_keeps_edits_to_its_files(trained, name):
    settings = {"fusion": "none", **TINY}
    train(trained.manifest, "run", steps=1, **settings)
    (path := Path("run", name)).write_bytes(edited := path.read_bytes() + b" ")
    with pytest.raises(PriorsamError, match=f"{name} has been changed"):
        train(trained.manifest, "run", steps=2)
    assert path.read_bytes() == edited
    assert train(trained.manifest, "run", steps=2, overwrite=True).steps == 2
    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("val_miou")] == [1, 2]


def test_every_file_follows_the_umask(trained, commands):
    before = os.umask(0o002)
    try:
        train(trained.manifest, "run", steps=1, priors=trained.store, cache="cache", **TINY)
        for name in ("v.gpkg", "s.zip", "x/val.sgo.tif"):
            commands[name]()
    finally:
        os.umask(before)
    modes = {path.stat().st_mode & 0o777 for path in Path().rglob("*") if path.stem != "a"}
    assert modes == {0o664, 0o775}
