"""A trained run, applied to scenes and arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import batched, starmap

import numpy as np
import torch
from torch import Tensor

from priorsam.model.inference.matching import MatchedScene, match_scene
from priorsam.model.inference.priors import obtain_priors, stored_priors
from priorsam.model.inference.voting import voted
from priorsam.model.inference.windows import Strip, finish, sweep
from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.run import Run
from priorsam.pipeline.devices import choose_device, choose_precision, describe_device, keep_freed_memory
from priorsam.pipeline.errors import PriorsamError, attempt_all
from priorsam.pipeline.files import Location
from priorsam.pipeline.priors.arrays import ScenePriors, limit_objects
from priorsam.pipeline.priors.build import BuildOptions
from priorsam.pipeline.progress import Progress, log, silent, track
from priorsam.pipeline.scenes.manifest import IGNORE
from priorsam.pipeline.scenes.memory import scene_of_array
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.tiles import Tiling, Window, covered_by, nearest, pad_to, parts

BATCH_PIXELS = {"cpu": 2**19, "mps": 2**19, "cuda": 2**21}
OCCUPANCY_TILE = 512
PIECE = 2048  # of the input's grid at a time, which may be far finer than the run's


@dataclass(frozen=True)
class MapOptions:
    priors: Location | None = None
    """A store to read priors from and build them into. By default new ones are kept in the run's folder."""
    use_priors: bool = True
    tta: bool = False
    """Average over the eight flips and turns."""
    overlap: float = 0.25
    """Of neighbouring windows. 0.5 is a little smoother, at more than twice the cost."""
    build: BuildOptions = field(default_factory=BuildOptions)
    """The device and precision, for SAM and the network, and SAM's checkpoint."""


class Predictor:
    """The network loads on first use, after the input has been checked."""

    def __init__(self, run: Location, options: MapOptions | None = None) -> None:
        self.run, self.options = Run.open(run), options or MapOptions()
        self.record, self.weights = self.run.record, self.run.weights()
        self.device = choose_device(self.options.build.device)
        self.precision = choose_precision(self.options.build.precision, self.device)
        if not 0 < self.options.overlap <= 0.75:
            raise PriorsamError(f"An overlap of {self.options.overlap} is not above 0 and at most 0.75.")
        if not self.options.use_priors and (self.options.priors or self.options.build.checkpoint):
            raise PriorsamError("--no-priors runs no SAM. Leave it out, or leave out --priors and --checkpoint.")
        if not self.record.priors and (self.options.priors or self.options.build.checkpoint):
            log.info("%s was trained with --fusion none, so it reads no priors and runs no SAM.", run)
        if not self.options.use_priors and self.record.priors and not self.record.settings.prior_dropout:
            raise PriorsamError(
                f"{run} never trained without priors, so it cannot map without them. Train with --prior-dropout."
            )

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Class numbers for a (height, width, bands) array at the run's resolution, with red, green and blue first.

        The bands of any extra layers come last, and are NaN in their voids.
        """
        classes = np.full(image.shape[:2], IGNORE, np.uint8)
        with scene_of_array(image, self.record.imagery.extra_bands, self.record.imagery.dtype) as (scene, store):
            [matched] = self.match([scene])
            [priors] = self.priors([matched], store=store)
            for strip in self.strips(matched, priors):
                classes[strip.window.slices] = strip.classes
        return classes

    def match(self, scenes: Sequence[Scene], progress: Progress = silent) -> list[MatchedScene]:
        return attempt_all(
            partial(match_scene, run=self.record), track(scenes, "Reading scenes", len(scenes), progress)
        )

    def identity(self, scene: MatchedScene, priors: ScenePriors | None) -> object:
        """Everything but the imagery that decides a map. Priors not yet built will have the network's precision."""
        how, uses_priors = self.options, self.options.use_priors and self.record.priors is not None
        sam = uses_priors and ((priors and priors.precision) or self.precision)
        network = self.weights.identity, self.record.mapping_identity, self.device.type, self.precision
        return network, sam, how.tta, how.overlap, scene.native.imagery.fill, scene.native.extras_identity

    def stored_priors(self, scenes: Sequence[MatchedScene], progress: Progress = silent) -> list[ScenePriors | None]:
        if not self.options.use_priors:
            return [None] * len(scenes)
        return stored_priors(self.run, [s.working for s in scenes], self.options.priors, self.options.build, progress)

    def priors(
        self, scenes: Sequence[MatchedScene], progress: Progress = silent, store: Location | None = None
    ) -> list[ScenePriors | None]:
        if not self.options.use_priors:
            return [None] * len(scenes)
        working = [scene.working for scene in scenes]
        return obtain_priors(self.run, working, self.options.priors or store, self.options.build, progress)

    def strips(self, scene: MatchedScene, priors: ScenePriors | None, progress: Progress = silent) -> Iterator[Strip]:
        """The map, piece by piece, on the input's grid. Ground with no imagery is skipped."""
        shape, native_shape = scene.working.imagery.grid.shape, scene.native.imagery.grid.shape
        tiling, tiles = Tiling(shape, OCCUPANCY_TILE), scene.working.tiles(OCCUPANCY_TILE)
        size, done = self.record.architecture.size, 0

        def has_imagery(window: Window) -> bool:
            return bool(tiles[tiling.touched(window).slices].any())

        def advance(pixels: int) -> None:
            nonlocal done
            done += pixels
            progress("Mapping megapixels", -(-done // 10**6), -(-math.prod(shape) // 10**6))

        predict = partial(self._predict_row, scene, priors)
        overlap = math.ceil(size * self.options.overlap)
        voters = priors if any(self.record.trust) else None
        tile = voters.tiling.size if voters else 1
        blends = sweep(shape, size, overlap, len(self.record.classes), has_imagery, predict, advance, tile)
        if voters:
            blends = voted(
                blends, voters.tiling, lambda own: voters.read_ids(own) * scene.working.valid(own), self.record.trust
            )
        for strip in starmap(finish, blends):
            target = covered_by(strip.window, shape, native_shape)
            for window in parts(target, PIECE):
                source, pick = nearest(window, native_shape, shape)
                classes, confidence = (
                    layer[source.within(strip.window)][pick] for layer in (strip.classes, strip.confidence)
                )
                blank = ~scene.native.valid(window) | (classes == IGNORE)
                classes[blank] = confidence[blank] = IGNORE
                yield Strip(window, classes, confidence)

    def _predict_row(
        self, scene: MatchedScene, priors: ScenePriors | None, row: list[Window]
    ) -> Iterator[tuple[Window, np.ndarray]]:
        if not row:
            return
        span = row[0]._replace(width=row[-1].right - row[0].left)
        pixels, valid = scene.working.inputs(span, scene.bands)
        ids = priors.read_ids(span) * valid if priors else np.zeros(span.shape, np.int32)
        edges = (priors.read_layer("sgb", span) == 1) & valid if priors else np.zeros(span.shape, bool)
        mean, size = np.array(self.record.imagery.mean, np.float32)[:, None, None], self.record.architecture.size

        def inputs(window: Window) -> tuple[np.ndarray, ...]:
            image, sgo, sgb, present = (
                pad_to(part[..., *window.within(span)], size) for part in (pixels, ids, edges, valid)
            )
            return np.where(present & ~np.isnan(image), image.astype(np.float32), mean), limit_objects(sgo), sgb

        row = [window for window in row if valid[window.within(span)].any()]
        for windows in batched(row, max(1, BATCH_PIXELS[self.device.type] // size**2)):
            batch = (
                torch.from_numpy(np.stack(part)).to(self.device) for part in zip(*map(inputs, windows), strict=True)
            )
            yield from zip(windows, self._probabilities(*batch).cpu().numpy(), strict=True)

    def _probabilities(self, *inputs: Tensor) -> Tensor:
        network = self.network
        views = [(turns, flip) for turns in range(4) for flip in ([], [-1])] if self.options.tta else [(0, [])]
        results = []
        with torch.inference_mode(), torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16"):
            for turns, flip in views:
                logits = network(*(part.rot90(turns, (-2, -1)).flip(flip) for part in inputs))
                results.append(logits.softmax(1).flip(flip).rot90(-turns, (-2, -1)))
            return sum(results[1:], results[0]) / len(views)

    @cached_property
    def network(self) -> PriorSamDBNet:
        log.info("The network runs on %s.", describe_device(self.device, self.precision))
        keep_freed_memory()
        return self.run.network(self.weights).to(self.device)
