"""The documentation's examples, run as written."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, Regions, make_dataset, read
from typer.main import get_command

from priorsam.cli.main import app
from priorsam.pipeline.basics.settings import read_toml
from priorsam.pipeline.manifests.manifest import Manifest
from priorsam.pipeline.priors.build import BuildOptions

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    text = make_dataset(tmp_path).read_text()
    (tmp_path / "test.tif").rename(tmp_path / "ortho.tif")
    (tmp_path / "town.toml").write_text(text.replace("test.tif", "ortho.tif"))
    (tmp_path / "settings.toml").write_text(
        "".join(f"{k} = {json.dumps(v)}\n" for k, v in (TINY | {"steps": 5}).items())
    )
    monkeypatch.setattr(BuildOptions, "engine", Regions())
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(ROOT / "docs/python.md", "python"):
        exec(example, names)
    assert np.mean(names["classes"] == read("map.tif")) > 0.95  # --min-area has merged the rest
    [plain] = names["priorsam"].predict("run", "ortho.tif", "plain.tif")
    assert np.array_equal(names["classes"], read(plain))
    assert np.array_equal(names["scene"].sgo.values > 0, read("test-labels.tif") > 0)
    assert names["image"].shape[1:] == (3, 128, 128)


def test_the_example_manifest_is_valid(tmp_path):
    (tmp_path / "m.toml").write_text(examples(ROOT / "docs/data.md", "toml")[0])
    assert Manifest.parse(read_toml(str(tmp_path / "m.toml")), "").classes[1].value == (1, 2)


@pytest.mark.parametrize(
    "line",
    [
        line.strip()
        for page in PAGES
        for block in examples(page, "sh")
        for line in block.splitlines()
        if line.startswith("priorsam ")
    ],
)
def test_the_commands_parse(line):
    command, words = get_command(app), shlex.split(line, comments=True)[1:]
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert command.make_context("priorsam", words).params


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
