"""Land-cover maps from aerial imagery. Each command is a function here, and each of its flags a keyword."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from priorsam.model.demo.run import run_demo as run_demo
    from priorsam.model.inference.export import export_onnx as export_onnx
    from priorsam.model.inference.predict import predict as predict
    from priorsam.model.inference.predictor import Predictor as Predictor
    from priorsam.model.scoring.compare import compare as compare
    from priorsam.model.scoring.evaluate import evaluate as evaluate
    from priorsam.model.scoring.priors import score_priors as score_priors
    from priorsam.model.scoring.sample import sample as sample
    from priorsam.model.scoring.score import score as score
    from priorsam.model.training.train import train as train
    from priorsam.model.weights import fetch_weights as fetch_weights
    from priorsam.pipeline.drafting.draft import draft_manifest as draft_manifest
    from priorsam.pipeline.errors import PriorsamError as PriorsamError
    from priorsam.pipeline.priors.build import build_priors as build_priors
    from priorsam.pipeline.priors.build import priors_of_array as priors_of_array
    from priorsam.pipeline.priors.export import export_priors as export_priors
    from priorsam.pipeline.priors.preview import preview_priors as preview_priors
    from priorsam.pipeline.priors.status import store_status as store_status
    from priorsam.pipeline.scenes.check import check_data as check_data
else:
    # A name is imported on first use, since torch alone takes seconds.
    _HOMES = {
        "Predictor": "model.inference.predictor",
        "PriorsamError": "pipeline.errors",
        "build_priors": "pipeline.priors.build",
        "check_data": "pipeline.scenes.check",
        "compare": "model.scoring.compare",
        "draft_manifest": "pipeline.drafting.draft",
        "evaluate": "model.scoring.evaluate",
        "export_onnx": "model.inference.export",
        "export_priors": "pipeline.priors.export",
        "fetch_weights": "model.weights",
        "predict": "model.inference.predict",
        "preview_priors": "pipeline.priors.preview",
        "priors_of_array": "pipeline.priors.build",
        "run_demo": "model.demo.run",
        "sample": "model.scoring.sample",
        "score": "model.scoring.score",
        "score_priors": "model.scoring.priors",
        "store_status": "pipeline.priors.status",
        "train": "model.training.train",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'priorsam' has no attribute '{name}'")
        with import_module("priorsam.pipeline.basics.guest").visit():  # some libraries set variables as they load
            return getattr(import_module(f"priorsam.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
