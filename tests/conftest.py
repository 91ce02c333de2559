import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import TINY, Regions, build, make_dataset
from hypothesis import settings

if count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # before torch loads, so that the workers share the cores
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // int(count))))
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIORSAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def shared():
    if not (folder := os.environ.get("PRIORSAM_SHARED")) or not Path(folder).is_dir():
        pytest.skip("PRIORSAM_SHARED does not name the real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small data set, its priors, and a run that maps it well. Tests must not change them."""
    from priorsam.model.inference.predictor import MapOptions
    from priorsam.model.training.train import train
    from priorsam.pipeline.priors.build import BuildOptions

    folder = tmp_path_factory.mktemp("trained")
    manifest, store, run = make_dataset(folder), folder / "priors.zarr", folder / "run"
    build(manifest, store)
    train(manifest, run, priors=store, steps=100, device="cpu", precision="fp32", **TINY)

    def options(segmenter=None, **values):
        return MapOptions(
            build=BuildOptions(segmenter=segmenter or Regions(), device="cpu", precision="fp32"), **values
        )

    return SimpleNamespace(folder=folder, manifest=manifest, store=store, run=run, options=options)
