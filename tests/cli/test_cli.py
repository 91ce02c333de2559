import json
import os
import subprocess
import sys

import pytest
from helpers import Regions, cli
from typer.testing import CliRunner

from priorsam.cli.main import app
from priorsam.model.demo import run as demo
from priorsam.pipeline.priors.build import BuildOptions


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    "module",
    [
        "priorsam.model.scoring.compare",
        "priorsam.model.scoring.priors",
        "priorsam.cli.main",
        "priorsam.pipeline.priors.status",
        "priorsam.pipeline.priors.build",
    ],
)
def test_light_commands_import_neither_torch_nor_pyogrio(module):
    code = f"import sys, {module}; sys.exit('torch' in sys.modules or 'pyogrio' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["priors", "build", "none.tif", "--out", "s"], "none.tif does not exist"),
        (["priors", "build", "none.tif", "--out", "s", "--shard", "3/3"], "no shard 3/3"),
        (["priors", "status", "s"], "no prior store at s"),
        (["predict", "run", "a.tif", "--out", "m.tif"], "run is not a run"),
    ],
)
def test_a_mistake_ends_in_one_line(tmp_path, words, message):
    result = cli(*words, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert message in result.stderr


def test_missing_weights_are_an_error_and_never_random_ones(trained, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    for words in (["priors", "build"], ["train", "--fusion", "none", "--backbone", "resnet18"]):
        result = cli(*words, trained.manifest, "--out", tmp_path / words[0], env=offline)
        assert result.returncode == 1 and "priorsam weights fetch" in result.stderr and "Traceback" not in result.stderr


def test_reports_have_their_keys_and_tables_their_rows(trained, tmp_path, monkeypatch):
    status = json.loads(run("priors", "status", trained.store, "--json"))
    assert status["tiles_done"] == status["tiles_total"] == 48
    scores = json.loads(run("evaluate", trained.run, trained.manifest, "--json", "--out", tmp_path))
    assert all(
        0.8 < value <= 1 for value in (*map(scores.get, ("oa", "miou", "mf1", "bf1")), scores["classes"]["roof"]["iou"])
    )
    assert f"{100 * scores['classes']['roof']['f1']:.1f}%" in run(
        "evaluate", trained.run, trained.manifest, "--out", tmp_path
    )
    assert "48 of 48 tiles done" in run("priors", "status", trained.store)
    assert "100.0%" in run("priors", "score", trained.manifest, "--priors", trained.store)
    assert "No faults." in run("data", "check", trained.manifest, "--out", tmp_path / "sheet.png")
    monkeypatch.setattr(BuildOptions, "engine", Regions())
    assert "3 of 3 tiles to build" in run("priors", "build", trained.manifest, "--out", tmp_path / "s", "--dry-run")


def test_the_demo_runs_the_real_stages(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "DISTRICTS", {"train": (512, 512), "test": (512, 512)})
    monkeypatch.setitem(demo.TRAINING, "steps", 50)
    monkeypatch.chdir(tmp_path)
    printed = run("demo")
    assert "synthetic" in printed and "priorsam data init" in printed
    assert float(printed.split("mIoU ")[1].split("%")[0]) > 60
    assert (tmp_path / "priorsam-demo/demo.png").stat().st_size > 100_000
    status = json.loads(run("priors", "status", tmp_path / "priorsam-demo/priors.zarr", "--json"))
    assert status["scenes"]["test"]["objects"] > 15
