"""All that a killed run needs to go on as if nothing had happened."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from priorsam.pipeline.files import replacing

CHECKPOINT = "checkpoint.pt"


@dataclass
class History:
    step: int = 0
    """Crops and random numbers are functions of this, so it is the loader's whole state."""
    rows: list[dict[str, float]] = field(default_factory=list)
    """One for each validation."""
    best: int = 0
    """The row whose weights are saved."""
    pending_losses: list[list[float]] = field(default_factory=list)
    """Each step's, since the last validation."""


def save_checkpoint(folder: Path, network: torch.nn.Module, optimizer: torch.optim.Optimizer, history: History) -> None:
    with replacing(folder / CHECKPOINT) as partial, partial.open("wb") as file:
        torch.save(
            {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "history": asdict(history)}, file
        )
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave an empty file in place of the last good one


def load_checkpoint(folder: Path, network: torch.nn.Module, optimizer: torch.optim.Optimizer) -> History:
    if not (folder / CHECKPOINT).exists():
        return History()
    state = torch.load(folder / CHECKPOINT, map_location="cpu", weights_only=True)
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])
    return History(**state["history"])
