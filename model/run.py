"""The run folder's format. docs/training.md lists its files."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import Field
from safetensors import SafetensorError

from priorsam.flags import Location
from priorsam.model.network.architecture import Architecture
from priorsam.model.settings import CLICK_SETTINGS, TrainSettings
from priorsam.pipeline.basics.files import digest, write_bytes
from priorsam.pipeline.basics.settings import Settings
from priorsam.pipeline.basics.tables import Part, Table
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.manifests.manifest import LandClass, Nodata
from priorsam.pipeline.scenes.ground import Ground
from priorsam.pipeline.scenes.levels import Levels
from priorsam.pipeline.store.settings import PriorSettings

if TYPE_CHECKING:
    from torch import Tensor

    from priorsam.model.network.dbnet import PriorSamDBNet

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


class Click(NamedTuple):
    """On a scene's grid at the run's resolution."""

    row: int
    column: int
    land: int
    corrects: bool
    """It was added after the first round."""

    def is_in(self, window: Window) -> bool:
        return window.top <= self.row < window.bottom and window.left <= self.column < window.right

    def within(self, window: Window) -> "Click":
        return self._replace(row=self.row - window.top, column=self.column - window.left)


class TokenRecord(Settings):
    prefix: str
    """Of the staged tokens' folders: the cache, and the identity of the encoder."""
    channels: int


class ClassCheck(Settings):
    labels: int
    """Clicks, scribbles and sample polygons."""
    accuracy: float | None
    """The share of them that a fit without them gets right. None if they all lie together."""


class ClickRecord(Settings):
    """What cross-validation made of one round's sparse labels."""

    round: int
    weights: str
    regularisation: float
    miou: float
    loss: float
    classes: dict[str, ClassCheck]
    doubtful: tuple[str, ...]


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
    smooths: bool = False
    initial_run: str | None = None
    precision: str | None = None
    block_keys: tuple[str, ...] = ()
    """For each training and validation scene, what shuffles its blocks for the hold-out and for `fraction`."""

    fit: ClickRecord | None = None
    clicks: dict[str, tuple[Click, ...]] = Field(default_factory=dict)
    """By each scene's key."""
    tokens: TokenRecord | None = None

    def facts(self) -> dict[str, Any]:
        """What made the run, for people."""
        imagery, priors = self.imagery, self.priors.settings.model_dump() if self.priors else {}
        scenes = Counter(ground.split for ground in self.seen)
        return {
            "classes": ", ".join(land.name for land in self.classes),
            "scenes": ", ".join(f"{count} {split}" for split, count in scenes.items()),
            "hash of the data": digest(self.data.values())[:8],
            "bands": f"{len(imagery.mean)}, {imagery.dtype}",
            "metres a pixel": imagery.pixel_sizes and round(imagery.pixel_sizes[1], 4),
            **({"sparse labels": sum(each.labels for each in self.fit.classes.values())} if self.fit else {}),
            **({"round": self.fit.round, "regularisation": self.fit.regularisation} if self.fit else {}),
            **self.settings.model_dump(include=CLICK_SETTINGS if self.fit else None),
            **{f"priors: {key}": value for key, value in priors.items()},
            "trust in objects": ", ".join(f"{weight:g}" for weight in self.trust) or None,
            "smooths": self.smooths,
            "started from": self.initial_run and Path(self.initial_run).name,
            "precision": self.precision,
            "priorsam": self.versions.get("priorsam"),
        }

    @property
    def mapping_identity(self) -> str:
        """What decides a map, beside the weights."""
        legend = [(land.name, land.color) for land in self.classes]
        priors = self.priors and (self.priors.settings, self.priors.weights)
        return digest([self.architecture, legend, self.imagery, priors, self.trust, self.smooths, self.clicks])


@dataclass(frozen=True)
class Weights:
    """A safetensors file, read once: the run may still be training."""

    contents: bytes
    label: object = WEIGHTS

    @classmethod
    def of(cls, network: "PriorSamDBNet") -> Self:
        from safetensors.torch import save

        return cls(save({name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}))

    @cached_property
    def identity(self) -> str:
        return digest([hashlib.sha256(self.contents).hexdigest()])

    def tensors(self) -> dict[str, "Tensor"]:
        from safetensors.torch import load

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
        weights = Weights(path.read_bytes(), path)
        if self.record.fit and self.record.fit.weights != weights.identity:
            raise PriorsamError(f"{path} is not that of {RECORD}. Run the `priorsam train` command again.")
        return weights

    def identity(self, weights: Weights) -> str:
        return digest([weights.identity, self.record.mapping_identity])

    def parts(self) -> list[Part]:
        """For a report. It names no folder above the run's, since reports are handed on."""
        facts = {"run": self.folder.resolve().name, **self.record.facts()}
        names = list(dict.fromkeys(f"{ground.scene} ({ground.split})" for ground in self.record.seen))
        scenes = ", ".join(names[:100]) + (f" and {len(names) - 100:,} more" if names[100:] else "")
        rows = [(key, value) for key, value in facts.items() if value is not None]
        return [Table("The run", ("setting", "value"), rows), f"It was trained on {scenes}."]

    def network(self, weights: Weights | None = None) -> "PriorSamDBNet":
        """Ready to predict."""
        from priorsam.model.network.dbnet import PriorSamDBNet

        network = PriorSamDBNet(self.record.architecture)
        network.load_state_dict((weights or self.weights()).tensors())
        return network.eval()
