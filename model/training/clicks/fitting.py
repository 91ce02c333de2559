"""Logistic regression on the features under the labels, with its settings chosen by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.settings import TrainSettings
from priorsam.model.training.clicks.evidence import Evidence
from priorsam.model.training.clicks.samples import Sample

REGULARISATIONS = (0.02, 0.1, 0.5)
TRUSTS = (3.0, 1.0, 0.0)


@dataclass(frozen=True)
class Fit:
    regularisation: float
    trust: tuple[float, ...]
    held_out: np.ndarray
    """Each sample's probabilities from a fit without it. NaN where that fit had no sample of its class."""
    loss: float


def fit_clicks(
    network: PriorSamDBNet, evidence: Evidence, samples: Sequence[Sample], settings: TrainSettings, from_weights: bool
) -> Fit:
    raise NotImplementedError
