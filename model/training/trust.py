"""How far to trust objects, learnt from validation ground, which the network has not been fitted to."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from priorsam.model.inference.voting import object_sums, object_votes
from priorsam.model.training.crops import Crop, ValidationCrops
from priorsam.pipeline.manifests.manifest import IGNORE, LandClass

WEIGHTS = np.array([0, 0.5, 1, 2, 4, 8], np.float32)
USUAL = 3  # in WEIGHTS
MIN_GAIN = 0.002  # in mIoU
PARTS = 6  # of the validation ground. It is small, and one large object must not decide for all of its class


def learn_trust(
    crops: ValidationCrops, logits_of: Callable[[Crop], Tensor], classes: Sequence[LandClass]
) -> tuple[float, ...]:
    """One pass sums each object over all its crops, and a second scores every weight for each leading class."""
    sums: dict[object, np.ndarray] = {}
    for _, tile, probabilities, ids, _ in _pieces(crops, logits_of):
        before = sums.get(tile, np.zeros((len(classes), 0), np.int32))
        sums[tile] = object_sums(
            torch.tensor(probabilities), torch.tensor(ids), max(ids.max() + 1, before.shape[1])
        ).numpy()
        sums[tile][:, : before.shape[1]] += before

    count = len(classes)
    tallies = np.zeros((PARTS, len(WEIGHTS), 3, count, count))  # hits, true and predicted, by leading class and class
    for cell, tile, probabilities, ids, labels in _pieces(crops, logits_of):
        (means, leading), counted = map(Tensor.numpy, object_votes(torch.tensor(sums[tile]))), labels != IGNORE
        ids, labels, probabilities = ids[counted], labels[counted], probabilities[:, counted]
        first, votes = leading[ids] * count, means[:, ids]
        for weight, tally in zip(WEIGHTS, tallies[cell * PARTS // len(crops)], strict=True):
            predicted = (probabilities + weight * votes).argmax(0)
            for row, keys in zip(
                tally, ((first + labels)[predicted == labels], first + labels, first + predicted), strict=True
            ):
                row += np.bincount(keys, minlength=count**2).reshape(count, count)
    return tuple(WEIGHTS[choose_weights(tallies, np.array([land.scored for land in classes]))].tolist())


def choose_weights(tallies: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """The usual weight, unless another is better whichever part is left out: for all classes, then for each."""
    everyone, whole = np.arange(len(scored)), tallies.sum(0)
    grounds = [whole, *(rest for rest in whole - tallies if rest.any())]

    def miou(ground: np.ndarray, choice: np.ndarray) -> float:
        hits, true, predicted = ground[choice, :, everyone].sum(0)
        present = scored & (true > 0)
        return float((hits[present] / (true + predicted - hits)[present]).sum() / max(present.sum(), 1))

    choice = np.full(len(scored), USUAL)
    for changed in (everyone >= 0, *np.eye(len(scored), dtype=bool)):
        others = [np.where(changed, i, choice) for i in range(len(WEIGHTS))]
        scores = np.array([[miou(ground, each) for ground in grounds] for each in (choice, *others)])
        gains = (scores[1:] - scores[0]).min(1)
        choice = others[gains.argmax()] if gains.max() > MIN_GAIN else choice
    return choice


def _pieces(
    crops: ValidationCrops, logits_of: Callable[[Crop], Tensor]
) -> Iterator[tuple[int, object, np.ndarray, np.ndarray, np.ndarray]]:
    """Each cell's part of each of SAM's tiles: the cell, the tile, probabilities, the tile's own ids, and labels."""
    assert crops.reader.priors is not None, "there is no voting without priors"
    number = 0
    for batch in (default_collate([crops[i] for i in each]) for each in batched(range(len(crops)), 8)):
        for probabilities, sgo, labels in zip(
            logits_of(batch).softmax(1).cpu().numpy(), batch.sgo.numpy(), batch.label.numpy(), strict=True
        ):
            scene, (own, view) = crops.cells[number].scene, crops.windows(number)
            priors = crops.reader.priors[scene]
            for tile, window in priors.tiling.under(own):
                part = (window := window.intersection(own)).within(view)
                ids = priors.read_layer("sgo", window) * (sgo[part] > 0)
                yield number, (scene, tile), probabilities[:, *part], ids.astype(np.intp), labels[part]
            number += 1
