"""The run folder's format. docs/training.md lists its files."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from priorsam.flags import Location
from priorsam.model.network.dbnet import Architecture, PriorSamDBNet
from priorsam.model.settings import TrainSettings
from priorsam.pipeline.basics.files import digest, write_bytes
from priorsam.pipeline.basics.settings import Settings
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.manifest import LandClass, Nodata
from priorsam.pipeline.scenes.ground import Ground
from priorsam.pipeline.scenes.levels import Levels
from priorsam.pipeline.store.settings import PriorSettings

FORMAT_VERSION = 2
RECORD, WEIGHTS = "run.json", "weights.safetensors"


class ImageryRecord(Settings):
    """What the training imagery was like, so that new imagery can be made to match or be refused."""

    tags: dict[int, str]
    bands: tuple[int, ...]
    dtype: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resolution: float | None
    """The manifest's, if it resampled the scenes."""
    pixel_sizes: tuple[float, float, float] | None
    """The smallest, median and largest, in metres on the ground."""
    nodata: Nodata = None
    extra_bands: tuple[int, ...] = ()
    """How many each extra layer has. They follow `bands` in `mean` and `std`."""
    heights: tuple[int, ...] = ()
    levels: Levels | None = None


class PriorRecord(Settings):
    settings: PriorSettings
    weights: str
    store: str
    """Where training read its priors. Scenes found there are not built again."""


class RunRecord(Settings):
    version: int = FORMAT_VERSION
    settings: TrainSettings
    architecture: Architecture
    classes: tuple[LandClass, ...]
    imagery: ImageryRecord
    priors: PriorRecord | None
    data: dict[str, str]
    """For each training and validation scene, a hash of its imagery, labels and area."""
    initial_weights: str | None
    seen: tuple[Ground, ...]
    """The ground that trained and selected these weights, or the weights that they started from."""
    versions: dict[str, str]
    trust: tuple[float, ...] = ()
    """For each class, the weight of an object's mean where the object is mostly that class. Empty for no voting."""
    initial_run: str | None = None
    precision: str | None = None
    block_keys: tuple[str, ...] = ()
    """For each training and validation scene, what shuffles its blocks for the hold-out and for `fraction`."""

    @property
    def mapping_identity(self) -> str:
        """What decides a map, beside the weights."""
        legend = [(land.name, land.color) for land in self.classes]
        priors = self.priors and (self.priors.settings, self.priors.weights)
        return digest([self.architecture, legend, self.imagery, priors, self.trust])


@dataclass(frozen=True)
class Weights:
    """A safetensors file, read once: the run may still be training."""

    contents: bytes
    label: object = WEIGHTS

    @classmethod
    def of(cls, network: PriorSamDBNet) -> Self:
        return cls(save({name: tensor.contiguous() for name, tensor in network.state_dict().items()}))

    @cached_property
    def identity(self) -> str:
        return digest([hashlib.sha256(self.contents).hexdigest()])

    def tensors(self) -> dict[str, Tensor]:
        try:
            return load(self.contents)
        except SafetensorError as error:
            raise PriorsamError(f"{self.label} is damaged or cut short. Copy it again.") from error


class Run:
    def __init__(self, folder: Location, record: RunRecord) -> None:
        self.folder, self.record = Path(folder), record

    @classmethod
    def open(cls, folder: Location) -> Self:
        path = Path(folder, RECORD)
        try:
            values = json.loads(path.read_bytes())
            version = values["version"]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise PriorsamError(
                f"{folder} is not a run: it has no valid {RECORD}. `priorsam train` makes one."
            ) from error
        if version > FORMAT_VERSION:
            raise PriorsamError(f"{folder} has format {version}, from a newer priorsam. Upgrade priorsam.")
        if values.get("settings", {}).get("recipe") == "default":  # format 1, which had no voting
            values["settings"]["recipe"] = "full"
        values.get("settings", {}).setdefault("voting", False)
        return cls(folder, RunRecord.parse(values, path))

    def save_record(self) -> None:
        write_bytes(str(self.folder / RECORD), self.record.model_dump_json(indent=1).encode(), durable=True)

    def weights(self) -> Weights:
        """The best so far."""
        if not (path := self.folder / WEIGHTS).exists():
            raise PriorsamError(f"{self.folder} has no weights yet. Run its `priorsam train` command again.")
        return Weights(path.read_bytes(), path)

    def network(self, weights: Weights | None = None) -> PriorSamDBNet:
        """Ready to predict."""
        network = PriorSamDBNet(self.record.architecture)
        network.load_state_dict((weights or self.weights()).tensors())
        return network.eval()
