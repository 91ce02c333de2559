"""Crops of image, label and priors, as torch datasets."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, RandomSampler, Sampler

from priorsam.model.network.vit import TOKEN_STRIDE
from priorsam.model.training.cells import Cell, Place
from priorsam.model.training.staging import StagedScene
from priorsam.pipeline.basics.devices import send
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Tiling, Window, pad_to, parts
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.store.arrays import ScenePriors
from priorsam.pipeline.store.chunks import ChunkedArray, DamagedChunk

PLACEMENT_TRIES = 8
PARTS = 2  # training crops across a window of staged tokens


class Crop(NamedTuple):
    image: Tensor
    """(bands, size, size) float32 in the file's units. The training mean where there is no imagery."""
    label: Tensor
    """int64 class numbers, and 255 where there is no label."""
    sgo: Tensor
    """int32 object ids from 1, local to the crop."""
    sgb: Tensor
    """bool."""


class FeatureCrop(NamedTuple):
    """A `Crop` with the tokens of a frozen encoder."""

    image: Tensor
    label: Tensor
    sgo: Tensor
    sgb: Tensor
    tokens: Tensor


@dataclass(frozen=True)
class CropReader:
    staged: Sequence[StagedScene]
    priors: Sequence[ScenePriors] | None
    mean: np.ndarray
    size: int
    extra_bands: int = 0
    """The last bands, which may have voids and are not jittered: a height does not vary with the light."""
    features: Sequence[ChunkedArray] | None = None
    """Each scene's tokens. Windows then lie on the grid of tokens."""

    def read(self, scene: int, window: Window, size: int = 0) -> list[np.ndarray]:
        """Image, label, SGO, SGB and validity, padded where the window overhangs the scene, and any tokens."""
        tokens = self._tokens(scene, window, size := size or self.size)
        window = window.clipped(self.staged[scene].shape)
        pixels, label, valid = self.staged[scene].read(window)
        if self.priors is None or not valid.any():
            sgo, sgb = np.zeros(window.shape, np.int32), np.zeros(window.shape, bool)
        else:
            sgo, sgb = self.priors[scene].read(window)
        layers = (pixels.astype(np.float32), 0), (label, IGNORE), (sgo * valid, 0), (sgb & valid, 0), (valid, 0)
        return [pad_to(part, size, fill) for part, fill in layers] + tokens

    def _tokens(self, scene: int, window: Window, size: int) -> list[np.ndarray]:
        if self.features is None:
            return []
        side = size // TOKEN_STRIDE
        try:
            return [
                self.features[scene].read(Window(window.top // TOKEN_STRIDE, window.left // TOKEN_STRIDE, side, side))
            ]
        except DamagedChunk as error:
            Path(str(error)).unlink(missing_ok=True)
            raise PriorsamError(f"{error} was deleted or damaged. Run the command again to remake it.") from error

    def has_tokens(self, scene: int, tile: tuple[int, int]) -> bool:
        return self.features is None or (written := self.features[scene].written) is None or bool(written[tile])

    def finish(
        self,
        image: np.ndarray,
        label: np.ndarray,
        sgo: np.ndarray,
        sgb: np.ndarray,
        valid: np.ndarray,
        *tokens: np.ndarray,
    ) -> Any:
        valid = valid & ~np.isnan(image) if self.extra_bands else valid
        image = image if valid.all() else np.where(valid, image, self.mean[:, None, None])
        layers = image, label.astype(np.int64), sgo, sgb, *tokens
        return (FeatureCrop if tokens else Crop)(*(torch.from_numpy(part.copy()) for part in layers))


class TrainingCrops(Dataset[Crop]):
    """Random crops, flipped, turned and jittered. Crop i depends only on the seed and i, and any i may be asked for."""

    def __init__(self, reader: CropReader, cells: list[Cell], excluded: set[Place], seed: int, jitter: float) -> None:
        self.reader, self.cells, self.seed, self.jitter = reader, cells, seed, jitter
        self.excluded = excluded
        # Staged tokens have seen their whole window already, and many small crops teach more than a few large ones.
        self.size = reader.size if reader.features is None else reader.size // PARTS
        self.running = np.cumsum([cell.labelled for cell in cells])

    def __len__(self) -> int:
        """One epoch: as many pixels as are labelled."""
        # A shuffling sampler would ask for the same numbers in every epoch. It shows itself only here.
        if isinstance(sys._getframe(1).f_locals.get("self"), RandomSampler | DistributedSampler):
            raise PriorsamError(
                "Shuffling would give the same crops in every epoch, since crop i depends only on i. "
                "Use DataLoader(data.training, sampler=data.training.sampler()), which gives new ones."
            )
        return max(1, round(self.running[-1] / self.size**2))

    def sampler(self, epoch: int = 0) -> "EpochSampler":
        """For a DataLoader: each pass gives the next epoch's crops, starting with `epoch`."""
        return EpochSampler(len(self), epoch)

    def __iter__(self) -> Iterator[Crop]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Crop:
        rng = np.random.default_rng([self.seed, index])
        cell = self.cells[np.searchsorted(self.running, rng.integers(self.running[-1]), side="right")]
        for window in self.placements(cell, rng):
            layers = self.reader.read(cell.scene, window, self.size)
            if (layers[1] != IGNORE).any():
                break
        turns, flip = int(rng.integers(4)), rng.choice([1, -1])
        image, *rest = (np.rot90(part, turns, (-2, -1))[..., ::flip] for part in layers)
        return self.reader.finish(self._jittered(image, rng), *rest)

    def placements(self, cell: Cell, rng: np.random.Generator) -> Iterator[Window]:
        """Windows centred in the cell that touch no excluded ground, and last the cell's own parts, which never do."""
        size, tiling = self.size, Tiling(self.reader.staged[cell.scene].shape, self.reader.size)
        own = tiling.window(cell.row, cell.column)
        for _ in range(PLACEMENT_TRIES):
            centre = rng.integers((own.top, own.left), (own.bottom, own.right))
            top, left = (centre - size // 2).clip(0, np.maximum(np.subtract(tiling.scene_shape, size), 0)).tolist()
            step = 1 if self.reader.features is None else TOKEN_STRIDE
            window = Window(top // step * step, left // step * step, size, size)
            tiles = [tile for tile, _ in tiling.under(window)]
            if all(
                (cell.scene, *tile) not in self.excluded and self.reader.has_tokens(cell.scene, tile) for tile in tiles
            ):
                yield window
        yield from parts(own, size)

    def _jittered(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self.jitter:
            return image
        brightness, contrast = 1 + self.jitter * rng.uniform(-1, 1, 2)
        gain = brightness * (1 + self.jitter / 3 * rng.uniform(-1, 1, len(image)))
        scale, shift = (
            part.astype(np.float32)[:, None, None]
            for part in (gain * contrast, gain * (1 - contrast) * self.reader.mean)
        )
        own = len(image) - self.reader.extra_bands
        scale[own:], shift[own:] = 1, 0
        return image * scale + shift


@dataclass
class EpochSampler(Sampler[int]):
    size: int
    epoch: int

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        first, self.epoch = self.epoch * self.size, self.epoch + 1
        yield from range(first, first + self.size)


class ValidationCrops(Dataset[Crop]):
    """Each cell once. A partial cell is seen in a full window, with only its own pixels labelled."""

    def __init__(self, reader: CropReader, cells: list[Cell]) -> None:
        self.reader, self.cells = reader, cells

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> Crop:
        own, view = self.windows(index)
        image, label, *rest = self.reader.read(self.cells[index].scene, view)
        counted = np.full_like(label, IGNORE)
        counted[own.within(view)] = label[own.within(view)]
        return self.reader.finish(image, counted, *rest)

    def windows(self, index: int) -> tuple[Window, Window]:
        """A cell's own, and the one that it is seen in. Staged tokens are those of the cell alone."""
        scene, row, column, _ = self.cells[index]
        tiling = Tiling(self.reader.staged[scene].shape, self.reader.size)
        return (own := tiling.window(row, column)), own if self.reader.features else tiling.view(row, column)


def on_device(crop: Crop, device: torch.device) -> Crop:
    return type(crop)(*(send(part, device) for part in crop))
