"""Mapping one block of a scene: windows through the network, blended, voted and smoothed, all on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from priorsam.model.inference.smoothing import smoothed
from priorsam.model.inference.voting import voted
from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.run import Click, Run, Weights
from priorsam.model.tokens import WindowTokens
from priorsam.model.windows import Pixels, WindowGrid
from priorsam.pipeline.basics.devices import TURN, autocast, describe_device, send, stopping_if_dead
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.store.arrays import ScenePriors, limit_objects

BLOCK = 2048  # pixels a side
MAX_PROBABILITIES = 2**25  # in a block, unless one of SAM's tiles has more
BATCH_PIXELS = {"cpu": 2**18, "mps": 2**19, "cuda": 2**21}


@dataclass(frozen=True, eq=False)
class MapJob:
    """What all of a scene's blocks share."""

    scene: Scene
    bands: list[int]
    windows: WindowGrid
    blocks: Tiling
    priors: ScenePriors | None
    tta: bool
    clicks: Sequence[Click]
    tokens: WindowTokens | None


def block_side(tile: int, classes: int) -> int:
    """Whole tiles, since an object lies in one tile and votes as a whole."""
    return tile * max(1, min(BLOCK, int((MAX_PROBABILITIES / classes) ** 0.5)) // tile)


class Mapper:
    def __init__(self, run: Run, weights: Weights, device: torch.device, precision: str) -> None:
        self.run, self.record, self.weights, self.device, self.precision = run, run.record, weights, device, precision
        self._overhanging: dict[tuple[MapJob, Window], Tensor] = {}  # windows that the next block needs too

    @cached_property
    def network(self) -> PriorSamDBNet:
        log.info("The network runs on %s.", describe_device(self.device, self.precision))
        return self.run.network(self.weights).to(self.device)

    @torch.inference_mode()
    def map_block(self, job: MapJob, block: Window) -> np.ndarray:
        """(2, height, width): each pixel's class, and that class's probability in per cent."""
        result = np.full((2, *block.shape), IGNORE, np.uint8)
        pixels = Pixels(job.scene, job.bands, around := job.windows.around(block))
        if not pixels.has_imagery(block):
            return result
        ids = job.priors.read_ids(around) * pixels.valid if job.priors else np.zeros(around.shape, np.int32)
        edges = job.priors.read_layer("sgb", around) == 1 if job.priors else np.zeros(around.shape, bool)
        tiling = job.priors.tiling if job.priors else Tiling(job.blocks.scene_shape, 1024)
        with TURN, stopping_if_dead():
            sums = torch.zeros(len(self.record.classes), *block.shape, device=self.device)
            for window, probabilities in self._tapered(job, block, pixels, ids, edges & pixels.valid):
                part = window.intersection(block)
                sums[:, *part.within(block)] += probabilities[:, *part.within(window)]
            for _, tile in tiling.under(block):
                if pixels.has_imagery(tile := tile.intersection(block)):
                    own = sums[:, *tile.within(block)]
                    own = own / own.sum(0).clamp_(min=1e-30)
                    clicks = [click.within(tile) for click in job.clicks if click.is_in(tile)]
                    own = voted(own, ids[tile.within(around)], self.record.trust if job.priors else (), clicks)
                    result[:, *tile.within(block)] = self._winners(own, pixels, tile).cpu().numpy()
        return result

    def _winners(self, scores: Tensor, pixels: Pixels, tile: Window) -> Tensor:
        """Confidence is taken before smoothing, which makes nearly every pixel sure."""
        final = scores
        if self.record.smooths:
            image = pixels.image(tile, max(tile.shape), self.record.imagery.mean)[None, :, : tile.height, : tile.width]
            final = smoothed(scores, self.network.normalised(send(np.ascontiguousarray(image), self.device))[0])
        classes = final.max(0, keepdim=True).indices
        confidence = 100 * scores.gather(0, classes) / scores.sum(0).clamp_(min=1e-30)
        return torch.cat([classes.byte(), confidence.round_().byte()])

    def _tapered(
        self, job: MapJob, block: Window, pixels: Pixels, ids: np.ndarray, edges: np.ndarray
    ) -> Iterator[tuple[Window, Tensor]]:
        """The probabilities of each window with imagery, in reading order."""
        windows, size = list(filter(pixels.has_imagery, job.windows.over(block))), job.windows.size
        known, self._overhanging, taper = self._overhanging, {}, send(job.windows.taper, self.device)
        count = max(1, BATCH_PIXELS[self.device.type] // size**2)

        def inputs(window: Window) -> list[np.ndarray]:
            sgo, sgb = (pixels.cut(layer, window, size) for layer in (ids, edges))
            return [pixels.image(window, size, self.record.imagery.mean), limit_objects(sgo), sgb]

        def computed() -> Iterator[Tensor]:
            for batch in batched((window for window in windows if (job, window) not in known), count):
                # A batch's size can change the last bits, and the map must not depend on who maps which block.
                full = batch if job.blocks.shape == (1, 1) else (batch * count)[:count]
                tensors = [send(np.stack(part), self.device) for part in zip(*map(inputs, full), strict=True)]
                tokens = job.tokens.read(full) if job.tokens else None
                yield from (self._probabilities(tensors, tokens, job.tta) * taper)[: len(batch)]

        fresh = computed()
        for window in windows:
            probabilities = known[job, window] if (job, window) in known else next(fresh)
            if window.right > block.right:
                self._overhanging[job, window] = probabilities.clone()
            yield window, probabilities

    def _probabilities(self, inputs: list[Tensor], tokens: np.ndarray | None, tta: bool) -> Tensor:
        with autocast(self.device, self.precision):
            total = self.network(*inputs, None if tokens is None else send(tokens, self.device)).softmax(1)
            for turns, flip in [(turns, flip) for turns in range(4) for flip in ([], [-1])][1:] if tta else ():
                logits = self.network(*(part.rot90(turns, (-2, -1)).flip(flip) for part in inputs))
                total += logits.softmax(1).flip(flip).rot90(-turns, (-2, -1))
        return total
