"""Cross-entropy, and the two losses that the priors give. All run in float32, outside autocast."""

import torch.nn.functional as F
from torch import Tensor

from priorsam.model.network.objects import object_means
from priorsam.pipeline.manifests.manifest import IGNORE


def cross_entropy(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """The mean over labelled pixels, and 0 if there are none."""
    # One row for each pixel, as the logits lie in memory. A CPU then takes under half the time.
    logits, labels = logits.movedim(1, -1).flatten(0, -2), labels.flatten()
    losses = F.cross_entropy(logits, labels, class_weights, ignore_index=IGNORE, reduction="none")
    return _mean_over(losses, labels != IGNORE)


def object_loss(probabilities: Tensor, sgo: Tensor, sgb: Tensor) -> Tensor:
    """Pulls the pixels inside an object towards that object's mean prediction. Ids are local to each sample."""
    means = object_means(probabilities.detach(), sgo)
    return _mean_over(_bce(_squeezed(probabilities), _squeezed(means)).mean(1), (sgo > 0) & ~sgb)


def boundary_loss(probabilities: Tensor, sgo: Tensor, sgb: Tensor) -> Tensor:
    """Asks for edges on SAM's boundaries and none inside its objects. Where SAM saw nothing, it says nothing."""
    soft_edge = (F.max_pool2d(probabilities, 3, stride=1, padding=1) - probabilities).amax(1)
    return _mean_over(_bce(_squeezed(soft_edge), sgb.to(soft_edge.dtype)), (sgo > 0) | sgb)


def _squeezed(probabilities: Tensor) -> Tensor:
    """Away from 0 and 1, where the gradient of a binary cross-entropy has no bound."""
    return 0.05 + 0.9 * probabilities


def _bce(predicted: Tensor, target: Tensor) -> Tensor:
    """Written out, because torch's own aborts on NaN before the trainer can say what went wrong."""
    return -(target * predicted.log() + (1 - target) * (1 - predicted).log())


def _mean_over(values: Tensor, chosen: Tensor) -> Tensor:
    return (values * chosen).sum() / chosen.sum().clamp(min=1)
