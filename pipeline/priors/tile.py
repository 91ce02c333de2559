"""The one task of a build: read a tile, find its objects, write its two chunks."""

import math
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from priorsam.flags import Device, Precision
from priorsam.pipeline.basics.files import absolute, full_disk, remembered
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.errors import PriorsamError, Stopped
from priorsam.pipeline.priors.painting import boundaries, paint_objects
from priorsam.pipeline.rasters.imagery import Imagery
from priorsam.pipeline.sam.releases import RELEASES
from priorsam.pipeline.scenes.bands import Stretch, to_rgb
from priorsam.pipeline.store.arrays import ScenePriors
from priorsam.pipeline.store.settings import PriorSettings

if TYPE_CHECKING:
    import torch

    from priorsam.pipeline.sam.generator import MaskGenerator

WORTH_COMPILING = {"cuda": 1500}  # tiles, by which the time saved has paid for a first compilation
_LOADING = threading.Lock()


class Segmenter(Protocol):
    """What finds objects. It is pickled to each worker."""

    def identity(self, settings: PriorSettings) -> str:
        """Names the weights. Results with different identities do not mix."""

    def prepare(self, settings: PriorSettings) -> tuple[str, str]:
        """Get ready in this process, and return the device and precision."""

    def __call__(self, tile: np.ndarray, settings: PriorSettings) -> np.ndarray:
        """uint16 object ids for a (height, width, 3) uint8 tile."""


@dataclass(frozen=True)
class SamSegmenter:
    checkpoint: str | None = None
    device: Device = "auto"
    precision: Precision = "auto"
    compile: bool | None = None
    tiles: int = 0
    """In the job, which decide whether compiling pays."""

    def __post_init__(self) -> None:
        if self.checkpoint is not None:
            object.__setattr__(self, "checkpoint", absolute(self.checkpoint))

    def identity(self, settings: PriorSettings) -> str:
        if self.checkpoint is None:
            return RELEASES[settings.model].identity
        if not (path := Path(self.checkpoint)).is_file():
            raise PriorsamError(f"The checkpoint {path} does not exist.")

        def compute() -> str:
            from priorsam.pipeline.sam.weights import load_sam, weights_identity

            return weights_identity(load_sam(settings.model, path))

        return remembered(self.checkpoint, settings.model, compute)

    def prepare(self, settings: PriorSettings) -> tuple[str, str]:
        generator, precision = self._loaded(settings)
        return generator.device.type, precision

    def __call__(self, tile: np.ndarray, settings: PriorSettings) -> np.ndarray:
        return paint_objects(self._loaded(settings)[0], tile, settings)

    def _loaded(self, settings: PriorSettings) -> tuple["MaskGenerator", str]:
        from priorsam.pipeline.basics.devices import choose_device, sam_precision

        device = choose_device(self.device)
        precision = sam_precision(self.precision, device, settings.is_loose)
        compiles = self.tiles >= WORTH_COMPILING.get(device.type, math.inf) if self.compile is None else self.compile
        with _LOADING:  # or threads that start together would each load the weights
            return _load(self.checkpoint, device, precision, compiles, settings.model), precision


@lru_cache(maxsize=1)
def _load(
    checkpoint: str | None, device: "torch.device", precision: str, compiled: bool, model: str
) -> "MaskGenerator":
    from priorsam.pipeline.basics.devices import DTYPES, choose_precision, describe_device
    from priorsam.pipeline.sam.generator import MaskGenerator

    log.info("SAM %s runs on %s%s.", model, describe_device(device, precision), ", compiled" * compiled)
    path, dtype = Path(checkpoint) if checkpoint else None, DTYPES[choose_precision(precision, device)]
    return MaskGenerator.load(model, device, dtype, path, compiled, precision == "int8")


def release_sam() -> None:
    """Free the weights that this process holds."""
    _load.cache_clear()


@dataclass(frozen=True)
class SceneJob:
    """What all of a scene's tiles share."""

    imagery: Imagery
    priors: ScenePriors
    bands: tuple[int, ...]
    stretch: Stretch
    settings: PriorSettings
    segmenter: Segmenter


def build_tile(job: SceneJob, row: int, column: int) -> tuple[str, str] | None:
    """Returns the device and precision, or None if the tile was done already: a cluster may run a task twice."""
    if job.priors.has_tile(row, column):
        return None
    try:
        engine = job.segmenter.prepare(job.settings)
    except Exception as error:  # every other tile would load the same weights in the same way
        if full_disk(error):
            raise
        cause = error if isinstance(error, PriorsamError) else f"SAM cannot be loaded: {str(error).splitlines()[0]}"
        raise Stopped(str(cause)) from error
    job.priors.write(job.priors.tiling.window(row, column), *tile_priors(job, row, column))
    return engine


def tile_priors(job: SceneJob, row: int, column: int) -> tuple[np.ndarray, np.ndarray]:
    """SGO and SGB."""
    view, window = job.priors.tiling.view(row, column), job.priors.tiling.window(row, column)
    pixels, valid = job.imagery.read(view, job.bands)
    ids = job.segmenter(to_rgb(pixels, valid, job.stretch), job.settings)
    own = window.within(view)
    sgo = ids[own] * valid[own]
    return sgo, boundaries(sgo, valid[own]).view(np.uint8)
