"""The prior store: a Zarr group per scene, one chunk per tile. docs/priors.md gives the format.

A tile is done when both its chunks exist. Nothing else records progress, and every write is atomic and can be repeated.
"""

import base64
import json
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from priorsam.pipeline.basics import files
from priorsam.pipeline.basics.settings import differences
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Shape, Tiling
from priorsam.pipeline.store.settings import PriorSettings

if TYPE_CHECKING:
    from priorsam.pipeline.scenes.scene import Scene

FORMAT_VERSION = 2
LAYERS = ("sgo", "sgb")
ARRAYS = ("x", "y", "spatial_ref", *LAYERS)
_CHUNK = re.compile(r"(.+/sg[ob])/c/(\d+)/(\d+)")


@dataclass(frozen=True)
class SceneRecord:
    """A scene group's attributes."""

    name: str
    fingerprint: str
    source: str
    grid: dict[str, Any]
    resolution: float | None
    bands: tuple[int, ...]
    stretch: list[list[float]] | None  # per band, the values that SAM sees as 0 and 255
    tile: int
    tiles: str  # see `pack_tiles`
    whole: bool  # whether `tiles` is every tile with imagery, and not just those in an area of interest
    device: str | None = None
    precision: str | None = None
    fill: list[float] | None = None  # that the file does not tag
    edition: str | None = None  # changes when the scene is rebuilt, which those who are reading it must notice

    @property
    def shape(self) -> Shape:
        return self.grid["shape"][0], self.grid["shape"][1]

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.shape, self.tile)

    @property
    def needed(self) -> np.ndarray:
        rows, columns = self.tiling.shape
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.tiles)), np.uint8)
        return np.unpackbits(bits, count=rows * columns).reshape(rows, columns).view(bool)


def pack_tiles(tiles: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(tiles).tobytes())).decode()


class PriorStore:
    """A view of a store, as it was when first asked about its scenes."""

    def __init__(
        self, location: files.Location, settings: PriorSettings, weights: str, notes: Mapping[str, Any] = {}
    ) -> None:
        self.location, self.label = files.absolute(location), files.redact(location)
        self.settings, self.weights = settings, weights
        self.notes = dict(notes)
        """For a later build with no flags: the `checkpoint`, and the manifest keys that flags `overrode`."""

    @classmethod
    def open(cls, location: files.Location) -> "PriorStore":
        if (store := cls.find(location)) is None:
            raise PriorsamError(
                f"There is no prior store at {files.redact(location)}. `priorsam priors build` makes one."
            )
        return store

    @classmethod
    def find(cls, location: files.Location) -> "PriorStore | None":
        """The store at a location, or None if the place is free for one."""
        root, label = files.absolute(location), files.redact(location)
        metadata = f"{root}/zarr.json"
        if not files.exists(metadata) and files.is_free(root):
            return None
        # Asked again, since what made the folder not free may be another job that has just begun the store.
        header = _attributes(root) if files.exists(metadata) else None
        if header is None:
            raise PriorsamError(f"{label} exists and is not a prior store. Choose a new or empty folder.")
        if header["version"] > FORMAT_VERSION:
            raise PriorsamError(f"{label} has format {header['version']}, from a newer priorsam. Upgrade priorsam.")
        return cls(location, PriorSettings.parse(header["settings"], label), header["weights"], header.get("notes", {}))

    def require(self, settings: PriorSettings, weights: str, remedy: str) -> None:
        ours, theirs = (
            {**s.model_dump(), "weights": w} for s, w in ((self.settings, self.weights), (settings, weights))
        )
        if different := differences(ours, theirs):
            raise PriorsamError(f"{self.label} was built with {different}. {remedy}")

    @cached_property
    def scenes(self) -> dict[str, SceneRecord]:
        scenes: dict[str, SceneRecord] = {}
        for name in sorted(self._listing[0]):
            parent, _, last = name.rpartition("/")
            if not (last in ARRAYS and parent in scenes) and (record := read_record(self.location, name)):
                scenes[name] = record
        return scenes

    def lookup(self, scene: "Scene") -> SceneRecord | None:
        """The record of these pixels, under whatever name."""
        records = self._by_content.get(scene.imagery.grid.shape, {})
        return records.get(scene.known_as(records, scene.filled_fingerprint) or "")

    @property
    def precisions(self) -> set[str]:
        return {record.precision for record in self.scenes.values() if record.precision}

    def afresh(self) -> "PriorStore":
        return PriorStore(self.location, self.settings, self.weights, self.notes)

    def done(self, record: SceneRecord) -> np.ndarray:
        present = np.zeros((len(LAYERS), *record.tiling.shape), bool)
        for layer, name in zip(present, LAYERS, strict=True):
            rows, columns = np.array(self._listing[1].get(f"{record.name}/{name}", ()), int).reshape(-1, 2).T
            layer[rows, columns] = True
        return present[0] & present[1]

    def create(self) -> None:
        header = {"version": FORMAT_VERSION, "settings": self.settings.model_dump(), "weights": self.weights}
        _write_group(self.location, {"priorsam": header | {"notes": self.notes}})

    def register(self, records: list[SceneRecord]) -> None:
        """Record scenes and the tiles that they need. Their arrays come later, with their first tile."""
        names = {*self.scenes, *(record.name for record in records)}
        for name in names:
            path = PurePosixPath(name)
            for part in (path, *path.parents):
                if part.name == "zarr.json" or (part.name in ARRAYS and str(part.parent) in names):
                    raise PriorsamError(
                        f"The scene name '{name}' would clash with the store's '{part}'. Rename the image."
                    )
        parents = {str(parent) for record in records for parent in PurePosixPath(record.name).parents[:-1]}
        for parent in sorted(parents - names - self._listing[0]):
            _write_group(f"{self.location}/{parent}", {})
        for record in records:
            self.save(record)

    def save(self, record: SceneRecord) -> None:
        values = {key: value for key, value in vars(record).items() if key != "name"}
        _write_group(f"{self.location}/{record.name}", {"priorsam": values})

    def note_engine(self, record: SceneRecord, device: str, precision: str) -> None:
        """On the record as it is now, since another build may have added to it."""
        with files.locked(self.location):
            if (now := read_record(self.location, record.name)) and now.edition == record.edition and not now.device:
                self.save(replace(now, device=device, precision=precision))

    def has_arrays(self, record: SceneRecord) -> bool:
        return f"{record.name}/{ARRAYS[-1]}" in self._listing[0]

    def clear(self, record: SceneRecord) -> None:
        """Forget one scene. Its record goes last, so dying here leaves no chunk for new imagery to inherit."""
        for name in reversed(ARRAYS):
            files.remove(f"{self.location}/{record.name}/{name}/zarr.json")
            files.remove(f"{self.location}/{record.name}/{name}")
        _write_group(f"{self.location}/{record.name}", {})
        self._listing[0].difference_update(f"{record.name}/{name}" for name in ARRAYS)

    @cached_property
    def _by_content(self) -> dict[Shape, dict[str, SceneRecord]]:
        records: dict[Shape, dict[str, SceneRecord]] = defaultdict(dict)
        for record in self.scenes.values():
            records[record.shape][record.fingerprint] = record
        return records

    @cached_property
    def _listing(self) -> tuple[set[str], dict[str, "array[int]"]]:
        """The paths of groups and arrays, and each array's chunks as a flat run of rows and columns."""
        nodes: set[str] = set()
        chunks: dict[str, array[int]] = defaultdict(lambda: array("I"))
        for key in files.walk(self.location):
            if chunk := _CHUNK.fullmatch(key):
                chunks[chunk[1]].extend((int(chunk[2]), int(chunk[3])))
            elif key.endswith("/zarr.json"):
                nodes.add(key.removesuffix("/zarr.json"))
        return nodes, chunks


def read_record(store: str, name: str) -> SceneRecord | None:
    try:
        values = _attributes(f"{store}/{name}")
    except FileNotFoundError:
        return None
    return SceneRecord(**{**values, "name": name, "bands": tuple(values["bands"])}) if values else None


def _attributes(group: str) -> dict[str, Any] | None:
    try:
        return json.loads(files.read_bytes(f"{group}/zarr.json")).get("attributes", {}).get("priorsam")
    except ValueError as error:
        raise PriorsamError(
            f"{files.redact(group)}/zarr.json is damaged. Delete that folder and build again."
        ) from error


def _write_group(location: str, attributes: dict[str, Any]) -> None:
    """Written directly, because zarr's own calls take milliseconds and refuse a group that another job just made."""
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    files.write_bytes(f"{location}/zarr.json", json.dumps(metadata).encode())
