"""The optimiser and its schedule."""

import math

import torch
from timm.optim import Muon

from priorsam.model.network.dbnet import HEADS, PriorSamDBNet
from priorsam.model.settings import TrainSettings

WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 500
MUON_RATE = 30  # times AdamW's, so that one learning rate suits both


def make_optimizer(network: PriorSamDBNet, settings: TrainSettings) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float, bool], list[torch.nn.Parameter]] = {}
    muon = settings.optimizer == "muon"
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad:
            continue
        pretrained = name.startswith("encoder.backbone.")
        share = (settings.backbone_rate if pretrained else 1.0) * (MUON_RATE if muon else 1)
        spared = settings.optimizer != "sgd" and (parameter.ndim <= 1 or "position_bias" in name)
        # Muon's long steps suit only new, hidden layers. On the classifiers they cost a point of mIoU.
        fallback = muon and (pretrained or name.startswith(HEADS))
        groups.setdefault((share, 0.0 if spared else settings.weight_decay, fallback), []).append(parameter)
    described = [
        {"params": parameters, "share": share, "weight_decay": decay, "use_fallback": fallback}
        for (share, decay, fallback), parameters in groups.items()
    ]
    if muon:
        return Muon(described, momentum=0.9, nesterov=True, adjust_lr_fn=None, fallback_lr_scale=1 / MUON_RATE)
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
