"""`import priorsam`: its names, its keywords and its manners."""

import inspect
import subprocess
import sys
from dataclasses import fields
from typing import get_args, get_type_hints

import pytest
from typer.main import get_command

import priorsam
from priorsam import flags
from priorsam.cli.main import app
from priorsam.model.inference.predict import Extras
from priorsam.model.inference.predictor import MapOptions
from priorsam.model.settings import TrainSettings
from priorsam.pipeline.priors.build import BuildOptions
from priorsam.pipeline.priors.workers import Workers
from priorsam.pipeline.store.settings import PriorSettings

FUNCTIONS = {
    "demo": "run_demo",
    "export": "export_onnx",
    "data init": "draft_manifest",
    "data check": "check_data",
    "priors build": "build_priors",
    "priors status": "store_status",
    "priors preview": "preview_priors",
    "priors score": "score_priors",
    "priors export": "export_priors",
    "weights fetch": "fetch_weights",
}


def commands(group, *words):
    for name, command in group.commands.items():
        yield from (
            commands(command, *words, name) if hasattr(command, "commands") else [(" ".join([*words, name]), command)]
        )


@pytest.mark.parametrize(("name", "command"), list(commands(get_command(app))))
def test_every_flag_is_a_keyword_of_the_same_name(name, command):
    keywords = inspect.signature(getattr(priorsam, FUNCTIONS.get(name, name))).parameters
    assert {each.opts[0].lstrip("-").replace("-", "_").lower() for each in command.params} - {"json"} <= set(keywords)


@pytest.mark.parametrize(
    ("keywords", "holders"),
    [
        (flags.BuildFlags, (PriorSettings(), BuildOptions(), Workers())),
        (flags.TrainFlags, (TrainSettings(),)),
        (flags.PredictFlags, (MapOptions(), Extras(), BuildOptions(), Workers())),
    ],
)
def test_each_setting_is_a_keyword_and_the_help_shows_its_true_default(keywords, holders):
    hints = get_type_hints(keywords, include_extras=True)
    for holder in holders:
        defaults = (
            dict(holder) if hasattr(holder, "model_dump") else {f.name: getattr(holder, f.name) for f in fields(holder)}
        )
        assert not hasattr(holder, "model_dump") or defaults.keys() <= hints.keys()
        for key in defaults.keys() & hints.keys():
            shown = getattr(get_args(hints[key])[-1], "default", None) if get_args(hints[key]) else None
            assert not isinstance(defaults[key], int | float) or shown is None or float(shown) == defaults[key], key


GUEST = """
import logging, os, random, sys
import priorsam
assert not {"torch", "numpy", "rasterio"} & sys.modules.keys()

import numpy, rasterio, torch
from helpers import TINY, Regions
from priorsam.pipeline.priors.build import BuildOptions

def state():
    gdal = [rasterio.env.get_gdal_config(key) for key in ("GDAL_CACHEMAX", "GDAL_DISABLE_READDIR_ON_OPEN")]
    logs = [(each.level, list(each.handlers), each.propagate) for each in map(logging.getLogger, (None, "priorsam"))]
    draws = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return dict(os.environ), torch.get_num_threads(), gdal, logs, draws

BuildOptions.engine, manifest, before = Regions(), sys.argv[1], state()
results = [
    priorsam.build_priors(manifest, "s", tile=128),
    priorsam.train(manifest, "run", priors="s", steps=1, progress=True, **TINY),
    priorsam.evaluate("run", manifest),
    priorsam.predict("run", manifest, "map.tif", vector="map.gpkg", min_area=5),
]
assert [ours for ours, theirs in zip(state(), before) if ours != theirs] == []
print(*("<img" in each._repr_html_() for each in results), *("<table" in each._repr_html_() for each in results))
"""


def test_the_main_job_leaves_its_host_as_it_found_it(trained, tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", GUEST, trained.manifest], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "False True True True False False True True\n", result.stderr
    assert "Training" in result.stderr and "Building" not in result.stderr
