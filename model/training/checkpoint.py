"""All that a killed run needs to go on as if nothing had happened."""

import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from priorsam.pipeline.basics.files import replacing
from priorsam.pipeline.errors import PriorsamError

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
    length: int = 0
    """The steps that the run was to take."""
    patient_from: int = 0
    """The row at which it was last made longer, from which patience is counted afresh."""
    weights: list[str] = field(default_factory=list)
    """The identities of the last two best weights. The file is written after this, so it is one of them."""


def save_checkpoint(folder: Path, network: torch.nn.Module, optimizer: torch.optim.Optimizer, history: History) -> None:
    with replacing(folder / CHECKPOINT, durable=True) as partial, partial.open("wb") as file:
        torch.save(
            {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "history": asdict(history)}, file
        )


def load_checkpoint(folder: Path, network: torch.nn.Module, optimizer: torch.optim.Optimizer) -> History:
    if not (folder / CHECKPOINT).exists():
        return History()
    try:
        state = torch.load(folder / CHECKPOINT, map_location="cpu", weights_only=True)
    except (EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise PriorsamError(
            f"{folder / CHECKPOINT} is damaged. Copy it again, or start another run with --init."
        ) from error
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])
    return History(**state["history"])
