"""One scene's blocks on several workers, in shards, and after a stop."""

import numpy as np
import pytest
from helpers import Regions, blocks, picture, read, write

import priorsam
from priorsam.model.inference import blocks as mapping

PIXELS = picture(blocks(250, 380)) // 2 + np.random.default_rng(0).integers(128, size=(3, 250, 380), dtype=np.uint8)


@pytest.fixture
def mapped(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mapping, "BLOCK", 128)
    write("a.tif", PIXELS)

    def run(name, segmenter=None, **flags):
        options = trained.options(segmenter, priors=f"{name}.zarr")
        return priorsam.predict(trained.run, "a.tif", f"{name}.tif", options=options, **flags)

    return run


def test_workers_and_shards_give_the_map_of_one_process(mapped, tmp_path):
    [alone], [together] = mapped("alone"), mapped("together", workers=2)
    assert [len(mapped("shards", Regions("log"), shard=f"{i}/3")) for i in (2, 0, 1)] == [0, 0, 1]
    assert np.array_equal(read(alone), read(together)) and np.array_equal(read(alone), read("shards.tif"))
    assert len((tmp_path / "log").read_text().splitlines()) == 4 * 6
    assert not list(tmp_path.glob(".priorsam/*.blocks"))


def test_a_stopped_map_keeps_its_blocks(mapped, monkeypatch):
    def stop(stage, done, total):
        if (stage, done) == ("Mapping blocks", 4):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mapped("stopped", progress=stop)
    stages = []
    [resumed] = mapped("stopped", progress=lambda *call: stages.append(call))
    assert ("Mapping blocks", 2, 2) in stages and np.array_equal(read(resumed), read(mapped("calm")[0]))


def test_a_dry_run_counts_sams_time_and_writes_nothing(mapped, tmp_path):
    assert mapped("dry", Regions(seconds=0.05), dry_run=True).seconds > 24 * 0.05
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]
