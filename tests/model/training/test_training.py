import csv
import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from devices import DEVICES
from helpers import (
    CLASSES,
    TINY,
    Regions,
    blocks,
    build,
    command,
    make_dataset,
    picture,
    scene_table,
    wait_until,
    write,
    write_manifest,
)
from typer.testing import CliRunner

from priorsam.cli.main import app
from priorsam.model.inference.predictor import MapOptions
from priorsam.model.run import Run
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.training.data import load_data
from priorsam.model.training.loop import Trainer
from priorsam.model.training.team import Team
from priorsam.model.training.train import train
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.build import BuildOptions


def history(run):
    with (run / "metrics.csv").open() as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def train_words(trained, run, **settings):
    (config := run.with_suffix(".toml")).write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in (TINY | settings).items())
    )
    return [
        "train",
        trained.manifest,
        "--priors",
        trained.store,
        "--out",
        run,
        "--config",
        config,
        "--device",
        "cpu",
        "--precision",
        "fp32",
    ]


def test_a_run_keeps_its_best_weights_and_its_records(trained):
    rows, run = history(trained.run), Run.open(trained.run)
    data = load_data(trained.manifest, trained.store, run.record.settings)
    scored = Trainer(run, run.network(), data, Team(0, 1, torch.device("cpu")), "fp32", False).validate()
    assert scored["val_miou"] == max(row["val_miou"] for row in rows) > 0.85
    assert {"curves.png", "samples.png", "tensorboard", "checkpoint.pt"} <= {
        path.name for path in trained.run.iterdir()
    }
    assert [ground.split for ground in run.record.seen] == ["train", "val"]


def test_the_network_learns_what_only_the_priors_show(tmp_path, trained):
    """The objects lie in a band that the network does not read."""
    for i, split in enumerate(("train", "val", "test")):
        truth = blocks(200, 200, seed=i) > 0
        noise = np.random.default_rng(i).integers(0, 100, (200, 200))
        write(tmp_path / f"{split}.tif", np.stack([truth * 255, noise, noise]).astype(np.uint8), place=i)
        write(tmp_path / f"{split}-l.tif", truth.astype(np.uint8), place=i)
    tables = (scene_table(f"{split}.tif", f"{split}-l.tif", split) for split in ("train", "val", "test"))
    build(manifest := write_manifest(tmp_path, *tables, head="bands = [2]"), tmp_path / "s")
    scores = {}
    for fusion in ("acmf", "none"):
        train(manifest, tmp_path / fusion, priors=tmp_path / "s", fusion=fusion, steps=40, **TINY)
        scores[fusion] = evaluate(tmp_path / fusion, manifest, options=trained.options()).miou
    assert scores["acmf"] > 0.85 and scores["none"] < 0.5


def test_a_killed_run_ends_with_the_same_weights(trained, tmp_path):
    settings = {"steps": 60, "batch_size": 2, "object_loss": 1, "boundary_loss": 0.1}
    words = {name: command(*train_words(trained, tmp_path / name, **settings)) for name in ("calm", "killed")}
    subprocess.run(words["calm"], check=True)
    with subprocess.Popen(words["killed"]) as process:
        wait_until(lambda: (tmp_path / "killed/metrics.csv").exists() and len(history(tmp_path / "killed")) == 2)
        process.kill()
    assert len(rows := history(tmp_path / "killed")) == 2 and rows[0]["object_loss"] and rows[0]["boundary_loss"]
    subprocess.run(words["killed"], check=True)
    calm, killed = (torch.load(tmp_path / name / "checkpoint.pt")["network"] for name in words)
    assert all(calm[name].equal(killed[name]) for name in calm)
    for file in ("weights.safetensors", "metrics.csv"):
        assert (tmp_path / "calm" / file).read_bytes() == (tmp_path / "killed" / file).read_bytes()


def test_two_processes_stop_together_and_report_what_one_computes(trained, tmp_path):
    words = train_words(
        trained, tmp_path / "run", steps=2000, patience=1, accumulate=2, batch_size=8, learning_rate=0.05
    )
    launch = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    result = subprocess.run(
        [sys.executable, *launch, *command(*words)[1:]], capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0 and "UserWarning" not in result.stderr, result.stderr
    rows, run = history(tmp_path / "run"), Run.open(tmp_path / "run")
    assert rows[-1]["step"] < 2000 and result.stdout.count("validation mIoU") == 1
    data = load_data(trained.manifest, trained.store, run.record.settings)
    alone = Trainer(run, run.network(), data, Team(0, 1, torch.device("cpu")), "fp32", False).validate()
    assert alone == pytest.approx({key: rows[-2][key] for key in alone}, abs=1e-4)


def test_an_incomplete_store_is_refused_with_the_command_that_completes_it(tmp_path, monkeypatch):
    (folder := tmp_path / "my town; 1").mkdir()
    manifest, store = make_dataset(folder, shape=(70, 140)), folder / "s"
    build(manifest, store, stability=0.9, options={"shard": (0, 2)})
    with pytest.raises(PriorsamError, match="lacks priors") as refusal:
        train(manifest, tmp_path / "run", priors=store, **TINY)
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(BuildOptions, "engine", Regions())
    assert CliRunner().invoke(app, shlex.split(str(refusal.value).splitlines()[-1])[1:]).exit_code == 0
    assert train(manifest, tmp_path / "run", priors=store, steps=1, **TINY).steps == 1


def test_a_run_continues_only_with_the_same_settings_labels_and_priors(tmp_path):
    manifest, run = make_dataset(tmp_path, shape=(70, 70)), tmp_path / "run"
    build(manifest, tmp_path / "s")
    build(manifest, tmp_path / "other", stability=0.5)
    settings = {"priors": tmp_path / "s", "steps": 2, **TINY}
    assert train(manifest, run, **settings) == train(manifest, run, **settings)
    for change, message in (
        ({"seed": 1}, "seed 0, not 1"),
        ({"priors": tmp_path / "other"}, r"stability 0\.75, not 0\.5"),
    ):
        with pytest.raises(PriorsamError, match=message):
            train(manifest, run, **settings | change)
    write(tmp_path / "train-labels.tif", blocks(70, 70, seed=8))
    with pytest.raises(PriorsamError, match=r"have changed .*\(train train\)"):
        train(manifest, run, **settings)


def test_a_loss_that_is_not_finite_spoils_no_checkpoint(trained, tmp_path, monkeypatch):
    def diverging(optimizer, settings, step, steps):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 if step < 22 else 1e30

    monkeypatch.setattr("priorsam.model.training.loop.set_rate", diverging)
    with pytest.raises(PriorsamError, match="not finite"):
        train(trained.manifest, tmp_path / "run", priors=trained.store, recipe="paper", steps=30, batch_size=2, **TINY)
    state = torch.load(tmp_path / "run/checkpoint.pt")
    assert state["history"]["step"] == 20 and all(tensor.isfinite().all() for tensor in state["network"].values())


def test_weights_lost_just_after_a_checkpoint_are_written_again(trained, tmp_path):
    arguments = {"priors": trained.store, "steps": 1, **TINY}
    train(trained.manifest, tmp_path / "run", **arguments)
    before = Run.open(tmp_path / "run").weights().identity
    (tmp_path / "run/weights.safetensors").unlink()
    train(trained.manifest, tmp_path / "run", **arguments)
    assert Run.open(tmp_path / "run").weights().identity == before


def test_starting_from_a_run_keeps_what_it_knows_of_shared_classes(trained, tmp_path):
    classes = '[[classes]]\nname = "new"\nvalue = 7\n' + CLASSES
    manifest = write_manifest(
        tmp_path,
        *(
            scene_table(str(trained.folder / f"{s}.tif"), str(trained.folder / f"{s}-labels.tif"), s)
            for s in ("train", "val")
        ),
        classes=classes,
    )
    report = train(manifest, tmp_path / "run", priors=trained.store, init=trained.run, steps=1, learning_rate=1e-6)
    old, new = (Run.open(run).weights().tensors()["decoder.head.weight"] for run in (trained.run, tmp_path / "run"))
    torch.testing.assert_close(new[1:], old, atol=1e-4, rtol=0)
    assert report.val_miou > 0.6


def test_bf16_training_learns(trained, tmp_path):
    train(trained.manifest, tmp_path / "run", priors=trained.store, steps=21, batch_size=2, precision="bf16", **TINY)
    first, second = history(tmp_path / "run")
    assert second["cross_entropy"] < first["cross_entropy"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_from_any_device_maps_alike_there_and_on_a_cpu(trained, tmp_path, device):
    train(trained.manifest, tmp_path / "run", priors=trained.store, steps=40, device=device, object_loss=1, **TINY)
    there, on_cpu = (
        evaluate(tmp_path / "run", trained.manifest, options=MapOptions(build=BuildOptions(device=where))).miou
        for where in (device, "cpu")
    )
    assert there == pytest.approx(on_cpu, abs=0.02) and there > 0.7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "resnet1"}, "no backbone called 'resnet1'"),
        ({"backbone": "mixer_s32_224"}, "cannot be the backbone"),
        ({"accumulate": 3}, "does not divide"),
        ({"epoch": 3}, "unknown key 'epoch'"),
        ({"priors": None}, "needs --priors"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_folder_free(trained, tmp_path, settings, message):
    with pytest.raises(PriorsamError, match=message):
        train(trained.manifest, tmp_path / "run", **{"priors": trained.store, **TINY, **settings})
    assert not (tmp_path / "run/run.json").exists()


def test_the_same_ground_in_two_splits_and_a_foreign_folder_are_refused(trained, tmp_path):
    truth = blocks(70, 70)
    write(tmp_path / "l.tif", truth)
    for i in range(2):
        write(tmp_path / f"{i}.tif", picture(truth, seed=i))
    manifest = write_manifest(tmp_path, scene_table("0.tif", "l.tif"), scene_table("1.tif", "l.tif", "test"))
    with pytest.raises(PriorsamError, match="cover the same ground"):
        train(manifest, tmp_path / "run", fusion="none", **TINY)
    with pytest.raises(PriorsamError, match="is not a run"):
        train(trained.manifest, tmp_path, fusion="none", **TINY)
