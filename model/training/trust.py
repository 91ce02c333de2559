"""How far to trust objects and colours, learnt from validation ground, which the network has not been fitted to."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from priorsam.model.inference.smoothing import smoothed
from priorsam.model.inference.voting import object_sums, object_votes, voted
from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.training.crops import Crop, ValidationCrops
from priorsam.pipeline.manifests.manifest import IGNORE, LandClass

WEIGHTS = np.array([0, 0.5, 1, 2, 4, 8], np.float32)
USUAL = 2  # in WEIGHTS. More gains little on sharp labels, and harms coarse ones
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
            tally += _counts(first + labels, first + predicted, count**2).reshape(3, count, count)
    return tuple(WEIGHTS[choose_weights(tallies, np.array([land.scored for land in classes]))].tolist())


def smoothing_harms(
    crops: ValidationCrops,
    logits_of: Callable[[Crop], Tensor],
    classes: Sequence[LandClass],
    trust: Sequence[float],
    network: PriorSamDBNet,
) -> bool:
    """Objects vote within each crop here, which is near enough for a yes or no."""
    count = len(classes)
    tallies = np.zeros((2, PARTS, 3, count))
    for cell, probabilities, crop in _cells(crops, logits_of):
        scores, counted = voted(probabilities, crop.sgo.numpy(), trust), crop.label.numpy() != IGNORE
        image, labels = network.normalised(crop.image[None].to(scores.device))[0], crop.label.numpy()[counted]
        for tally, each in zip(tallies[:, cell * PARTS // len(crops)], (scores, smoothed(scores, image)), strict=True):
            tally += _counts(labels, each.max(0).indices.cpu().numpy()[counted], count)
    return _sure_gain(tallies[0], tallies[1], np.array([land.scored for land in classes])) > MIN_GAIN


def choose_weights(tallies: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """The usual weight, unless another is surely better: for all classes, then for each."""
    everyone, choice = np.arange(len(scored)), np.full(len(scored), USUAL)
    for changed in (everyone >= 0, *np.eye(len(scored), dtype=bool)):
        others = [np.where(changed, i, choice) for i in range(len(WEIGHTS))]
        ours, *theirs = (tallies[:, each, :, everyone].sum(0) for each in (choice, *others))
        gains = [_sure_gain(each, ours, scored) for each in theirs]
        choice = others[np.argmax(gains)] if max(gains) > MIN_GAIN else choice
    return choice


def _counts(true: np.ndarray, predicted: np.ndarray, size: int) -> np.ndarray:
    """(3, size): hits, true and predicted."""
    return np.stack([np.bincount(keys, minlength=size) for keys in (true[true == predicted], true, predicted)])


def _sure_gain(new: np.ndarray, old: np.ndarray, scored: np.ndarray) -> float:
    """The least gain in mIoU, whichever part is left out. Both are (parts, 3, classes): hits, true and predicted."""

    def miou(ground: np.ndarray) -> float:
        hits, true, predicted = ground
        present = scored & (true > 0)
        return float((hits[present] / (true + predicted - hits)[present]).sum() / max(present.sum(), 1))

    grounds = [(new.sum(0), old.sum(0)), *zip(new.sum(0) - new, old.sum(0) - old, strict=True)]
    return min((miou(a) - miou(b) for a, b in grounds if a.any()), default=0)


def _cells(crops: ValidationCrops, logits_of: Callable[[Crop], Tensor]) -> Iterator[tuple[int, Tensor, Crop]]:
    for numbers in batched(range(len(crops)), 8):
        own = [crops[number] for number in numbers]
        yield from zip(numbers, logits_of(default_collate(own)).softmax(1), own, strict=True)


def _pieces(
    crops: ValidationCrops, logits_of: Callable[[Crop], Tensor]
) -> Iterator[tuple[int, object, np.ndarray, np.ndarray, np.ndarray]]:
    """Each cell's part of each of SAM's tiles: the cell, the tile, probabilities, the tile's own ids, and labels."""
    assert crops.reader.priors is not None, "there is no voting without priors"
    for cell, probabilities, crop in _cells(crops, logits_of):
        scene, (own, view) = crops.cells[cell].scene, crops.windows(cell)
        priors, on_host = crops.reader.priors[scene], probabilities.cpu().numpy()
        for tile, window in priors.tiling.under(own):
            part = (window := window.intersection(own)).within(view)
            ids = priors.read_layer("sgo", window) * (crop.sgo.numpy()[part] > 0)
            yield cell, (scene, tile), on_host[:, *part], ids.astype(np.intp), crop.label.numpy()[part]
