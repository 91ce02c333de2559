"""What the encoder and SAM say at the labelled pixels, and over a sample of the unlabelled ground."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.network.vit import TOKEN_STRIDE
from priorsam.model.run import RunRecord
from priorsam.model.tokens import WindowTokens
from priorsam.model.training.clicks.samples import Sample
from priorsam.model.training.data import CheckedScenes
from priorsam.model.training.features import has_room
from priorsam.model.windows import Pixels, WindowGrid
from priorsam.pipeline.basics.devices import autocast, send
from priorsam.pipeline.basics.progress import Progress, track
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.store.arrays import ScenePriors

TILE = 1024  # with no priors to give one
SURVEYED = 48 * 2**20  # pixels of unlabelled ground
GROUND = 12_000  # pixels drawn from it
SQUARE = 64  # pixels a side
PER_OBJECT = 6  # pixels that stand for an object
MIN_OBJECT = 200  # pixels
BATCH = 4


@dataclass(frozen=True)
class Evidence:
    """Features are the tokens and then the bands' means, as `LinearDecoder` reads them."""

    samples: Tensor  # (n, features)
    objects: np.ndarray  # each sample's, or -1
    members: Tensor  # (objects, PER_OBJECT, features)
    ground: Tensor  # (m, features), spread evenly
    ground_regions: Tensor  # the region that each of those lies in, or -1
    regions: Tensor  # (k, features): the means of objects, labelled or not. With no priors, of squares
    areas: Tensor  # theirs


class Gatherer:
    def __init__(
        self, network: PriorSamDBNet, record: RunRecord, checked: CheckedScenes, priors: Sequence[ScenePriors] | None
    ) -> None:
        assert record.tokens and record.precision
        self.network, self.record, self.checked, self.priors = network.eval(), record, checked, priors
        self.autocast, size = autocast(network.mean.device, record.precision), record.architecture.size
        self.tokens = [
            WindowTokens(record.tokens, record.precision, scene, bands, WindowGrid(scene.imagery.grid.shape, size))
            for scene, bands in zip(checked.scenes, checked.bands, strict=True)
        ]
        side = record.priors.settings.tile if record.priors else TILE
        self.tilings = [Tiling(scene.imagery.grid.shape, side) for scene in checked.scenes]
        self.tiles = [
            (i, tile) for i, scene in enumerate(checked.scenes) for tile in self.tilings[i].windows(scene.tiles(side))
        ]

        windows = {(i, window) for i, tile in self.tiles for window in self.tokens[i].windows.over(tile)}
        missing, each = (
            sum(not self.tokens[i].has(w) for i, w in windows),
            2 * record.tokens.channels * (size // TOKEN_STRIDE) ** 2,
        )
        self.keeps = has_room(Path(record.tokens.prefix).parent, len(windows) * each, missing * each)

    @torch.no_grad()
    def gather(self, samples: Sequence[Sample], progress: Progress) -> Evidence:
        """If the tokens can be kept, every tile is encoded, so that later rounds and their maps find them all."""
        by_tile = defaultdict(list)
        for number, (i, row, column, *_) in enumerate(samples):
            by_tile[
                i, self.tilings[i].window(int(row) // self.tilings[i].size, int(column) // self.tilings[i].size)
            ].append(number)
        step = -(-sum(tile.height * tile.width for _, tile in self.tiles) // SURVEYED)
        surveyed = set(self.tiles[step // 2 :: step])
        share = GROUND / sum(tile.height * tile.width for _, tile in surveyed)
        found: dict[str, list[Tensor]] = defaultdict(list)
        order: list[int] = []
        objects, count = np.full(len(samples), -1), 0
        for i, tile in track(self.tiles, "Encoding", len(self.tiles), progress):
            own, kept = by_tile.get((i, tile), []), self.tokens[i]
            if (
                not own
                and (i, tile) not in surveyed
                and (not self.keeps or all(map(kept.has, kept.windows.over(tile))))
            ):
                continue
            pixels = Pixels(self.checked.scenes[i], self.checked.bands[i], kept.windows.around(tile))
            valid, rng = (
                pixels.valid[tile.within(pixels.part)],
                np.random.default_rng([self.record.settings.seed, i, *tile]),
            )
            ids = self.priors[i].read_ids(tile) * valid if self.priors else _squares(tile) * valid
            places = np.reshape([samples[number][1:3] for number in own], (-1, 2)) - tile[:2]
            under, areas = ids[*places.astype(int).T] * bool(self.priors), np.bincount(ids.ravel())
            clicked, large = np.setdiff1d(under, 0), np.flatnonzero(areas[1:] >= MIN_OBJECT) + 1
            large, ground = (large, round(share * valid.sum())) if (i, tile) in surveyed else (large[:0], 0)
            members, spread = (
                _members(ids, areas, rng),
                np.divmod(rng.choice(np.flatnonzero(valid), ground), tile.width),
            )
            region = np.searchsorted(large, ids[spread]) + sum(map(len, found["regions"]))
            found["ground_regions"].append(torch.tensor(np.where(np.isin(ids[spread], large), region, -1)))
            wanted = {
                "samples": places,
                "members": members[clicked].reshape(-1, 2),
                "regions": members[large].reshape(-1, 2),
                "ground": np.column_stack(spread) + 0.5,
            }
            features = self._at(np.concatenate(list(wanted.values())) + tile[:2], tile, pixels, kept)
            for name, part in zip(wanted, features.split([len(each) for each in wanted.values()]), strict=True):
                found[name].append(part.unflatten(0, (-1, PER_OBJECT)).mean(1) if name == "regions" else part)
            found["areas"].append(torch.tensor(areas[large], dtype=torch.float32))
            objects[own] = np.where(under > 0, np.searchsorted(clicked, under) + count, -1)
            order, count = order + own, count + len(clicked)
        joined = {name: torch.cat(parts) for name, parts in found.items()}
        joined |= {
            "samples": joined["samples"][torch.tensor(order).argsort()],
            "members": joined["members"].unflatten(0, (-1, PER_OBJECT)),
        }
        return Evidence(objects=objects, **joined)

    def _at(self, places: np.ndarray, tile: Window, pixels: Pixels, kept: WindowTokens) -> Tensor:
        """Blended over the windows, as the map's probabilities are."""
        size, taper, device = kept.windows.size, kept.windows.taper, self.network.mean.device
        assert self.record.tokens
        sums, weights = (
            torch.zeros(len(places), self.record.tokens.channels + len(pixels.values)),
            torch.zeros(len(places), 1),
        )
        for batch in batched(filter(pixels.has_imagery, kept.windows.over(tile)), BATCH):
            images = send(np.stack([pixels.image(window, size, self.record.imagery.mean) for window in batch]), device)
            tokens = [kept.read([window]) for window in batch]
            if lacking := [k for k, each in enumerate(tokens) if each is None]:
                with self.autocast:
                    fresh = self.network.tokens(images[lacking]).half().cpu().numpy()
                for k, each in zip(lacking, fresh, strict=True):
                    tokens[k] = each[None]
                    if self.keeps:
                        kept.write(batch[k], each)
            bands = F.avg_pool2d(self.network.normalised(images), TOKEN_STRIDE).cpu()
            for window, cells, means in zip(batch, tokens, bands, strict=True):
                inside = np.flatnonzero(((places >= window[:2]) & (places < np.add(window[:2], size))).all(1))
                local = places[inside] - window[:2]
                weight = torch.tensor(taper[*local.astype(int).T])[:, None]
                table = torch.cat([torch.as_tensor(cells)[0], means]).flatten(1).T
                sums.index_add_(0, torch.tensor(inside), (weight * _bilinear(local, size // TOKEN_STRIDE)) @ table)
                weights[torch.tensor(inside)] += weight
        return sums / weights


def _squares(tile: Window) -> np.ndarray:
    rows, columns = (np.arange(side) // SQUARE for side in tile.shape)
    return 1 + rows[:, None] * (columns[-1] + 1) + columns


def _bilinear(places: np.ndarray, side: int) -> Tensor:
    """(n, side²): each cell's share in the value at a place."""
    cells = torch.tensor(places / TOKEN_STRIDE - 0.5, dtype=torch.float32).clamp(0, side - 1)
    down, across = (1 - (cells[..., None] - torch.arange(side)).abs()).clamp(min=0).unbind(1)
    return (down[:, :, None] * across[:, None]).flatten(1)


def _members(ids: np.ndarray, areas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(objects, PER_OBJECT, 2): pixels spread over each object."""
    ranks = (np.arange(PER_OBJECT) + rng.random((len(areas), PER_OBJECT))) * areas[:, None] / PER_OBJECT
    order = np.argsort(ids.ravel().astype(np.uint16), kind="stable")
    chosen = order.take((areas.cumsum() - areas)[:, None] + ranks.astype(int), mode="clip")
    return np.stack(np.divmod(chosen, ids.shape[1]), 2) + 0.5
