"""The optimiser and its schedule."""

import math

import torch

from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.settings import TrainSettings

WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 500


def make_optimizer(network: PriorSamDBNet, settings: TrainSettings) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad:
            continue
        share = settings.backbone_rate if name.startswith("encoder.backbone.") else 1.0
        spared = settings.optimizer == "adamw" and (parameter.ndim <= 1 or "position_bias" in name)
        groups.setdefault((share, 0.0 if spared else settings.weight_decay), []).append(parameter)
    described = [
        {"params": parameters, "share": share, "weight_decay": decay} for (share, decay), parameters in groups.items()
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(described, settings.learning_rate, momentum=0.9)
    return torch.optim.AdamW(described, settings.learning_rate, fused=True)


def set_rate(optimizer: torch.optim.Optimizer, settings: TrainSettings, step: int, steps: int) -> None:
    """A function of the step alone, so a resumed run has no schedule to restore."""
    rate = settings.learning_rate
    if settings.schedule == "cosine":
        warmup = min(MAX_WARMUP_STEPS, math.ceil(WARMUP_SHARE * steps))
        rate *= min(1, (step + 1) / warmup) * (1 + math.cos(math.pi * step / steps)) / 2
    for group in optimizer.param_groups:
        group["lr"] = rate * group["share"]
