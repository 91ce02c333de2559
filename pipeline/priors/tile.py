"""The one task of a build: read a tile, find its objects, write its two chunks."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import absolute, remembered
from priorsam.pipeline.priors.arrays import BuildStopped, ScenePriors
from priorsam.pipeline.priors.painting import boundaries, paint_objects
from priorsam.pipeline.priors.settings import PriorSettings
from priorsam.pipeline.progress import log
from priorsam.pipeline.sam.releases import RELEASES
from priorsam.pipeline.scenes.bands import Stretch, to_rgb
from priorsam.pipeline.scenes.imagery import Imagery
from priorsam.pipeline.settings import Device, Precision

if TYPE_CHECKING:
    from priorsam.pipeline.sam.generator import MaskGenerator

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
        generator, precision = self._loaded(settings.model)
        return generator.device.type, precision

    def __call__(self, tile: np.ndarray, settings: PriorSettings) -> np.ndarray:
        return paint_objects(self._loaded(settings.model)[0], tile, settings)

    def _loaded(self, model: str) -> tuple["MaskGenerator", str]:
        with _LOADING:  # or threads that start together would each load the weights
            return _load(self, model)


@lru_cache(maxsize=1)
def _load(segmenter: SamSegmenter, model: str) -> tuple["MaskGenerator", str]:
    from priorsam.pipeline.devices import DTYPES, choose_device, choose_precision, describe_device
    from priorsam.pipeline.sam.generator import MaskGenerator

    device = choose_device(segmenter.device)
    precision = choose_precision(segmenter.precision, device)
    log.info("SAM %s runs on %s.", model, describe_device(device, precision))
    checkpoint = Path(segmenter.checkpoint) if segmenter.checkpoint else None
    return MaskGenerator.load(model, device, DTYPES[precision], checkpoint), precision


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
    except PriorsamError as error:
        raise BuildStopped(str(error)) from error
    view, window = job.priors.tiling.view(row, column), job.priors.tiling.window(row, column)
    pixels, valid = job.imagery.read(view, job.bands)
    ids = job.segmenter(to_rgb(pixels, valid, job.stretch), job.settings)
    own = window.within(view)
    sgo = ids[own] * valid[own]
    job.priors.write(window, sgo, boundaries(sgo, valid[own]).view(np.uint8))
    return engine
