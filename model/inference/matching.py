"""Making new imagery look like a run's training imagery, or saying why it cannot."""

from dataclasses import dataclass, replace

import numpy as np

from priorsam.model.run import ImageryRecord, RunRecord
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.rasters.imagery import Imagery
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.scenes.bands import matching, require_extras, require_like
from priorsam.pipeline.scenes.levels import Levels, levels_of, misfit
from priorsam.pipeline.scenes.scene import Scene

SIZE_TOLERANCE = 1.1  # a network does not notice less
MAX_ENLARGEMENT = 8


@dataclass(frozen=True)
class MatchedScene:
    native: Scene
    """On the file's own grid, where the map is written."""
    working: Scene
    """At the run's resolution, where SAM and the network look."""
    bands: list[int]

    @property
    def key(self) -> str:
        return self.working.key


def match_scene(scene: Scene, run: RunRecord) -> MatchedScene:
    trained = run.imagery
    nodata = trained.nodata if scene.nodata is None else scene.nodata
    # A band of one value that is tagged alpha is data if training had a band in its place.
    alpha_by = len(Raster(scene.image).tags) > len(trained.tags)
    scene = replace(scene, heights=trained.heights, nodata=nodata, alpha_by=alpha_by)
    native = replace(scene, resolution=None)
    imagery = native.imagery
    imagery.raster.check_whole()
    require_like(imagery, trained.dtype)
    bands = matching(imagery, trained.tags, trained.bands)
    if run.priors and (seen := run.priors.settings.bands) and tuple(matching(imagery, trained.tags, seen)) != seen:
        raise PriorsamError(
            f"{imagery.raster.label} must keep its bands in the training imagery's order, since SAM was given --bands."
        )
    require_extras(native, trained.extra_bands)
    _require_range(native, bands, trained)
    resolution = _resolution(imagery, trained)
    return MatchedScene(native, native if resolution is None else replace(scene, resolution=resolution), bands)


def _require_range(scene: Scene, bands: list[int], trained: ImageryRecord) -> None:
    mean, std = np.array([trained.mean, trained.std])
    known = trained.levels or Levels(
        low=tuple(mean - 2 * std), high=tuple(mean + 2 * std), least=tuple(np.hypot(mean, std))
    )
    if (ours := levels_of(scene, bands)) and (
        fault := misfit(scene, bands, ours, known, "the training imagery has values")
    ):
        raise PriorsamError(fault)


def _resolution(imagery: Imagery, trained: ImageryRecord) -> float | None:
    size, label = imagery.grid.pixel_size, imagery.raster.label
    if trained.pixel_sizes is None:
        return None
    smallest, median, largest = trained.pixel_sizes
    if size is None:
        log.info("%s has no pixel size, so it is taken to have the run's %.3g m.", label, median)
        return None
    if max(size) > MAX_ENLARGEMENT * largest:
        raise PriorsamError(
            f"{label} has {max(size):.3g} m pixels, too coarse for a run trained at {median:.3g} m. "
            "Check its CRS, or train on such imagery."
        )
    if trained.resolution is not None:
        return trained.resolution
    if smallest / SIZE_TOLERANCE <= min(size) and max(size) <= largest * SIZE_TOLERANCE:
        return None
    log.info("%s is resampled from %.3g m to the run's %.3g m.", label, np.mean(size), median)
    return median
