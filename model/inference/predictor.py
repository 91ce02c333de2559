"""A trained run, applied to scenes and arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from priorsam.flags import Location, MapFlags
from priorsam.model.inference.blocks import MapJob, Mapper, block_side
from priorsam.model.inference.matching import MatchedScene, match_scene
from priorsam.model.inference.priors import build_lacking, stored_priors
from priorsam.model.run import Run
from priorsam.model.tokens import WindowTokens
from priorsam.model.windows import OVERLAP, WindowGrid
from priorsam.pipeline.basics.commands import command, with_flags
from priorsam.pipeline.basics.devices import choose_device, choose_precision, sam_precision
from priorsam.pipeline.basics.progress import Progress, log, silent, track
from priorsam.pipeline.errors import PriorsamError, attempt_all
from priorsam.pipeline.geometry.tiles import Tiling, Window, covered_by, nearest, parts
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.priors.build import BuildOptions
from priorsam.pipeline.scenes.memory import scene_of_array
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.store.arrays import ScenePriors

PIECE = 2048  # of the input's grid at a time, which may be far finer than the run's
Piece = tuple[Window, np.ndarray]
"""(2, height, width): classes, and their confidence in per cent."""


@dataclass(frozen=True)
class MapOptions:
    priors: Location | None = None
    """A store to read priors from and build them into. By default new ones are kept in the run's folder."""
    use_priors: bool = True
    tta: bool = False
    """Average over the eight flips and turns."""
    overlap: float = OVERLAP
    """Of neighbouring windows. 0.5 is a little smoother, at more than twice the cost."""
    build: BuildOptions = field(default_factory=BuildOptions)
    """The device, precision and workers, for SAM and the network, and SAM's checkpoint."""

    def __post_init__(self) -> None:
        if not 0 < self.overlap <= 0.75:
            raise PriorsamError(f"An overlap of {self.overlap} is not above 0 and at most 0.75.")
        if not self.use_priors and (self.priors or self.build.checkpoint):
            raise PriorsamError("--no-priors runs no SAM. Leave it out, or leave out --priors and --checkpoint.")

    def given(self, flags: Mapping[str, Any]) -> "MapOptions":
        use_priors = not flags.get("no_priors", not self.use_priors)
        return with_flags(self, {**flags, "use_priors": use_priors, "build": self.build.given(flags)})


class Predictor:
    """Maps arrays with a run. The network loads on first use, after the input has been checked."""

    @command
    def __init__(self, run: Location, options: MapOptions | None = None, **flags: Unpack[MapFlags]) -> None:
        self.run, self.options = Run.open(run), (options or MapOptions()).given(flags)
        self.record, self.weights = self.run.record, self.run.weights()
        self.device = choose_device(self.options.build.device)
        self.precision = choose_precision(self.options.build.precision, self.device)
        self.mapper = Mapper(self.run, self.weights, self.device, self.precision)
        self.uses_priors = self.options.use_priors and self.record.priors is not None
        if not self.record.priors and (self.options.priors or self.options.build.checkpoint):
            log.info("%s was trained with --fusion none, so it reads no priors and runs no SAM.", run)
        if not self.options.use_priors and self.record.priors and not self.record.settings.prior_dropout:
            raise PriorsamError(
                f"{run} never trained without priors, so it cannot map without them. Train with --prior-dropout."
            )

    @command
    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Class numbers for a (height, width, bands) array at the run's resolution, with red, green and blue first.

        The bands of any extra layers come last, and are NaN in their voids.
        """
        classes = np.full(image.shape[:2], IGNORE, np.uint8)
        with scene_of_array(image, self.record.imagery.extra_bands, self.record.imagery.dtype) as (scene, store):
            [matched] = self.match([scene])
            [priors] = self.priors([matched], store=store)
            for window, piece in self.pieces(matched, priors):
                classes[window.slices] = piece[0]
        return classes

    def match(self, scenes: Sequence[Scene], progress: Progress = silent) -> list[MatchedScene]:
        return attempt_all(
            partial(match_scene, run=self.record), track(scenes, "Reading scenes", len(scenes), progress)
        )

    def identity(self, scene: MatchedScene, priors: ScenePriors | None) -> object:
        """Everything but the imagery that decides a map."""
        how, asked = self.options, self.options.build.precision
        is_loose = bool(self.record.priors and self.record.priors.settings.is_loose)
        sam = self.uses_priors and ((priors and priors.precision) or sam_precision(asked, self.device, is_loose))
        network = self.weights.identity, self.record.mapping_identity, self.device.type, self.precision
        return network, sam, how.tta, how.overlap, scene.native.imagery.fill, scene.native.extras_identity

    def stored_priors(
        self, scenes: Sequence[MatchedScene], progress: Progress = silent, store: Location | None = None
    ) -> list[ScenePriors | None]:
        if not self.uses_priors:
            return [None] * len(scenes)
        working = [scene.working for scene in scenes]
        return stored_priors(self.run, working, self.options.priors or store, self.options.build, progress)

    def priors(
        self, scenes: Sequence[MatchedScene], progress: Progress = silent, store: Location | None = None
    ) -> list[ScenePriors | None]:
        """Those that are not stored are built."""
        found = self.stored_priors(scenes, progress, store)
        if not self.uses_priors or None not in found:
            return found
        lacking = [scene.working for scene, priors in zip(scenes, found, strict=True) if priors is None]
        options = replace(self.options.build, dry_run=False)
        _, built = build_lacking(self.run, lacking, self.options.priors or store, options, progress)
        return [priors or built.pop(0) for priors in found]

    def job(self, scene: MatchedScene, priors: ScenePriors | None) -> MapJob:
        record, shape = self.record, scene.working.imagery.grid.shape
        windows = WindowGrid(shape, record.architecture.size, self.options.overlap)
        blocks = Tiling(shape, block_side(record.priors.settings.tile if record.priors else 256, len(record.classes)))
        tokens = record.tokens and WindowTokens(record.tokens, self.precision, scene.working, scene.bands, windows)
        clicks = record.clicks.get(scene.key, ())
        return MapJob(scene.working, scene.bands, windows, blocks, priors, self.options.tta, clicks, tokens or None)

    def pieces(self, scene: MatchedScene, priors: ScenePriors | None, progress: Progress = silent) -> Iterator[Piece]:
        """The map, made in this process."""
        job = self.job(scene, priors)
        return on_own_grid(scene, blocks_of(job), partial(self.mapper.map_block, job), progress)


def blocks_of(job: MapJob) -> list[Window]:
    return list(job.blocks.windows(job.scene.possible_tiles(job.blocks.size)))


def on_own_grid(
    scene: MatchedScene, blocks: Sequence[Window], result_of: Callable[[Window], np.ndarray], progress: Progress
) -> Iterator[Piece]:
    """From blocks at the run's resolution to pieces of the input's grid, with nodata where it has no imagery."""
    shape, native_shape = scene.working.imagery.grid.shape, scene.native.imagery.grid.shape
    for block in track(blocks, "Blocks of the scene", len(blocks), progress):
        result = result_of(block)
        for window in parts(covered_by(block, shape, native_shape), PIECE) if (result[0] != IGNORE).any() else ():
            source, (rows, columns) = nearest(window, native_shape, shape)
            piece = result[:, *source.within(block)]
            piece = piece if shape == native_shape else piece[:, rows, columns]
            piece[:, ~scene.native.valid(window)] = IGNORE
            yield window, piece
