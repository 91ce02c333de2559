"""All that a killed run needs to go on as if nothing had happened."""

import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from priorsam.pipeline.basics.files import replacing
from priorsam.pipeline.errors import PriorsamError

CHECKPOINT = "checkpoint.pt"
Parts = Mapping[str, torch.nn.Module | torch.optim.Optimizer | torch.GradScaler]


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
    """The identities of the last two saved weights. The file is written after this, so it is one of them."""


def snapshot(parts: Parts, history: History, best: bytes | None) -> dict[str, Any]:
    """A copy, so that training can go on while it is written. `best` are weights that have no file yet."""
    state = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), {k: v.state_dict() for k, v in parts.items()})
    return state | {"history": asdict(history), "best": best and torch.frombuffer(bytearray(best), dtype=torch.uint8)}


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    with replacing(folder / CHECKPOINT, durable=True) as partial, partial.open("wb") as file:
        torch.save(state, file)


def load_checkpoint(folder: Path, parts: Parts) -> tuple[History, bytes | None]:
    if not (folder / CHECKPOINT).exists():
        return History(), None
    try:
        state = torch.load(folder / CHECKPOINT, map_location="cpu", weights_only=True)
    except (EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise PriorsamError(
            f"{folder / CHECKPOINT} is damaged. Copy it again, or start another run with --init."
        ) from error
    for name, part in parts.items():
        if state.get(name):
            part.load_state_dict(state[name])
    return History(**state["history"]), None if (best := state.get("best")) is None else best.numpy().tobytes()
