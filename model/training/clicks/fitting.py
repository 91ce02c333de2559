"""Logistic regression on the features under the labels, helped by the unlabelled ground.

- Directions in which features vary within one object say little about its class, so they are shrunk.
- A label also stands for the mean of its object.
- The objects that the fit is sure of join the labels, for a second and a third fit.
- People click rare classes as often as common ones, so the classes' shares of the ground are put back at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.network.decoder import LinearDecoder
from priorsam.model.network.vit import VitEncoder
from priorsam.model.training.clicks.evidence import Evidence
from priorsam.model.training.clicks.samples import Sample

REGULARISATIONS = (0.5, 0.1, 0.02)
TRUSTS = (3.0, 1.0, 0.0)  # the first, unless another is clearly better
WHITENING, SHARE_POWER, SELF_TRAINING = 0.35, 0.7, 2
BAND_GAIN = 3  # one band among a thousand tokens would hardly be heard
FULL_CLASS = 8  # labels from which a class weighs as much as any other
BIAS = 3.0  # the constant feature. A large one is hardly regularised
NEVER = -30.0  # the logit of a class with no label


@dataclass(frozen=True)
class Fit:
    regularisation: float
    trust: float
    held_out: np.ndarray
    """Each sample's probabilities from a fit without it. NaN where that fit had no sample of its class."""
    loss: float


def logistic(
    x: Tensor, targets: Tensor, decay: float, offset: Tensor | float = 0, start: Tensor | None = None
) -> Tensor:
    """(features, classes). Each row of `targets` sums to its sample's weight."""
    weights, targets = (
        x.new_zeros(x.shape[1], targets.shape[1]) if start is None else start.clone(),
        targets / targets.sum(),
    )
    solver = torch.optim.LBFGS(
        [weights],
        max_iter=60 if start is None else 20,
        history_size=8,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        logs = (x @ weights + offset).log_softmax(1)
        weights.grad = ((logs.exp() * targets.sum(1, keepdim=True) - targets).T @ x).T.contiguous() + decay * weights
        return decay / 2 * weights.square().sum() - (logs * targets).sum()

    solver.step(loss)
    return weights


class Classifier:
    """Fits a linear network in place. With `from_weights`, the network's own classifier is the start."""

    def __init__(
        self, network: PriorSamDBNet, evidence: Evidence, samples: Sequence[Sample], from_weights: bool
    ) -> None:
        assert isinstance(network.encoder, VitEncoder) and isinstance(network.decoder, LinearDecoder)
        self.norm: Any = network.encoder.standardise[0]
        self.decoder, self.evidence = network.decoder, evidence
        self.classes, count = torch.tensor([sample.land for sample in samples]), self.decoder.direct.out_channels
        self.targets = F.one_hot(self.classes, count) * torch.tensor([[float(sample.weight)] for sample in samples])
        self.targets /= self.targets.sum(0).clamp(min=FULL_CLASS)

        self.std, self.mean = torch.std_mean(evidence.ground, 0, correction=0)
        self.std, self.tokens = self.std.clamp(min=1e-2), self.decoder.direct.in_channels
        self.basis = self._whitening()
        weight, bias = self._raw_classifier()
        self.before = weight * from_weights, torch.where(self.targets.any(0), bias * from_weights, NEVER)
        self.objects = torch.tensor(evidence.objects)
        means = torch.cat([evidence.members.mean(1), self.mean[None]])[self.objects]
        both = torch.cat([evidence.samples, torch.where(self.objects[:, None] >= 0, means, evidence.samples)])
        self.x, self.offset = self._inputs(both)

    def cross_validate(self, folds: np.ndarray, votes: bool) -> Fit:
        (members, member_offset), count = self._inputs(self.evidence.members), len(self.classes)
        own, heard = torch.zeros(2, len(REGULARISATIONS), *self.targets.shape)
        known = torch.zeros(count, dtype=torch.bool)
        for fold in np.unique(folds):
            held, weights = torch.tensor(folds == fold), None
            known |= held & self.targets[~held].any(0)[self.classes]
            for i, decay in enumerate(REGULARISATIONS) if (~held).any() else ():
                used = ~held.repeat(2)
                weights = logistic(self.x[used], self.targets.repeat(2, 1)[used], decay, self.offset[used], weights)
                own[i, held] = (self.x[:count][held] @ weights + self.offset[:count][held]).softmax(1)
                means = (members @ weights + member_offset).softmax(2).mean(1)
                heard[i, held] = F.pad(means, (0, 0, 0, 1))[self.objects[held]]

        share = self.targets.sum(1) * known / (self.targets.sum(1) * known).sum().clamp(min=1e-9)
        voted = F.normalize(own + torch.tensor(TRUSTS)[:, None, None, None] * heard * votes, 1, 3)
        errors = (voted[0] - F.one_hot(self.classes, own.shape[2])).square().sum(2) @ share
        best = int(errors.argmin()) if known.any() else 1
        right = (voted[:, best].argmax(2) == self.classes).float()
        gains = (right - right[0]) * share
        trust = int((gains.sum(1) - 2 * gains.norm(dim=1)).argmax())
        held_out = voted[trust, best]
        loss = -held_out[range(count), self.classes].clamp(min=1e-6).log() @ share
        return Fit(
            REGULARISATIONS[best], TRUSTS[trust] * votes, held_out.where(known[:, None], torch.nan).numpy(), float(loss)
        )

    def fit(self, decay: float) -> None:
        targets, (regions, region_offset) = self.targets.repeat(2, 1), self._inputs(self.evidence.regions)
        weights = logistic(self.x, targets, decay, self.offset)
        for _ in range(SELF_TRAINING if len(regions) else 0):
            guesses = (3 * (regions @ weights + region_offset + self._shares(weights))).softmax(1)
            sureness, classes = guesses.max(1)
            worth = self.evidence.areas**0.75 * sureness**4
            worth /= classes.bincount(worth)[classes]
            more = guesses * (worth * targets.sum() / worth.sum())[:, None]
            weights = logistic(
                torch.cat([self.x, regions]),
                torch.cat([targets, more]),
                decay,
                torch.cat([self.offset, region_offset]),
                weights,
            )
        weight, bias = self._raw(weights)
        self._store(weight, bias + self._shares(weights))

    def _whitening(self) -> Tensor:
        evidence, scale = self.evidence, 1 / self.std
        scale[self.tokens :] *= BAND_GAIN
        inside = evidence.ground_regions >= 0
        within = (evidence.ground[inside] - evidence.regions[evidence.ground_regions[inside]]) * scale
        variances, axes = torch.linalg.eigh(within.T @ within / max(len(within), 1))
        basis = scale[:, None] * axes * (variances + variances.mean() + 1e-4) ** -WHITENING
        return basis / ((evidence.ground[::10] - self.mean) @ basis).square().mean().sqrt().clamp(min=0.1)

    def _inputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """What the fit reads, and the logits that it adds to."""
        return F.pad((features - self.mean) @ self.basis, (0, 1), value=BIAS), features @ self.before[0] + self.before[
            1
        ]

    def _raw(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The same classifier on the features as they come."""
        weight = self.basis @ weights[:-1]
        return self.before[0] + weight, self.before[1] + BIAS * weights[-1] - self.mean @ weight

    def _shares(self, weights: Tensor) -> Tensor:
        weight, bias = self._raw(weights)
        return SHARE_POWER * (self.evidence.ground @ weight + bias).softmax(1).mean(0).clamp(min=1e-3).log()

    def _raw_classifier(self) -> tuple[Tensor, Tensor]:
        on_tokens = (self.decoder.direct.weight.flatten(1) * (self.norm.running_var + self.norm.eps).rsqrt()).T
        own = self.decoder.state_dict()["direct.bias"]
        bias = own * (own > NEVER / 2) - self.norm.running_mean @ on_tokens
        return torch.cat([on_tokens, self.decoder.bands.weight.flatten(1).T]), bias

    def _store(self, weight: Tensor, bias: Tensor) -> None:
        """On standardised tokens, as in the whole network, which can then start from these weights."""
        mean, std, on_tokens = self.mean[: self.tokens], self.std[: self.tokens], weight[: self.tokens]
        self.norm.running_mean.copy_(mean)
        self.norm.running_var.copy_(std**2 - self.norm.eps)
        self.decoder.load_state_dict(
            {
                "direct.weight": (on_tokens.T * std)[..., None, None],
                "direct.bias": bias + mean @ on_tokens,
                "bands.weight": weight[self.tokens :].T[..., None, None],
            }
        )
