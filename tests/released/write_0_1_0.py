"""Writes 0.1.0.tar.xz. It must run with release 0.1.0 (commit 99959d8) and that release's tests/ on the path."""

import shutil
import socket
import tarfile
from contextlib import chdir, suppress
from pathlib import Path

import torch
from helpers import TINY, Regions, build, make_dataset, scene_table, write_manifest

from priorsam.model.inference.predict import Extras, predict
from priorsam.model.inference.predictor import MapOptions
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.training import train as training
from priorsam.pipeline.priors.build import BuildOptions

LIVE = 6
initial_network = training._initial_network


def mostly_zero(*arguments, **keywords):
    """Channels that start at zero stay there, and compress to nothing."""
    network = initial_network(*arguments, **keywords)
    with torch.no_grad():
        for parameter in (parameter for parameter in network.parameters() if parameter.ndim):
            parameter[LIVE:] = 0
            if parameter.ndim > 1:
                parameter[:, LIVE:] = 0
    return network


def stop_halfway(stage, done, total):
    if (stage, done) == ("Training", 21):
        raise KeyboardInterrupt


if __name__ == "__main__":
    archive, folder = Path(__file__).with_name("0.1.0.tar.xz").absolute(), Path("/tmp/town")
    training._initial_network, socket.gethostname = mostly_zero, lambda: "host"
    folder.mkdir()
    with chdir(folder):
        manifest = make_dataset(Path(), shape=(70, 140))
        tables = scene_table("train.tif", "train-labels.tif"), scene_table("test.tif", "test-labels.tif", "test")
        no_val = write_manifest(Path(), *tables, name="no-val.toml")
        build(manifest, "priors.zarr", stability=0.9)
        common = {"priors": "priors.zarr", "device": "cpu", "precision": "fp32", **TINY, "width": 8}
        training.train(manifest, "finished", steps=60, **common)
        with suppress(KeyboardInterrupt):
            training.train(no_val, "half", steps=24, progress=stop_halfway, **common)
        shutil.copytree("half", "whole")
        training.train(no_val, "whole", steps=24, **common)
        Path("whole/metrics.csv").rename("half-when-finished.csv")
        options = MapOptions(build=BuildOptions(segmenter=Regions(), device="cpu", precision="fp32"))
        predict("finished", "test.tif", "map.tif", options=options, extras=Extras(confidence=True))
        print(evaluate("finished", manifest, options=options).miou)
        for path in ("whole", "finished/tensorboard"):
            shutil.rmtree(path)
        for path in Path().glob("finished/*.png"):
            path.unlink()
        Path("half/samples.png").unlink()
    with tarfile.open(archive, "w:xz") as file:
        file.add(folder, ".", filter=lambda entry: entry.replace(uname="", gname="", mtime=0, deep=False))
    shutil.rmtree(folder)
