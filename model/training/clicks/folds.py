"""Folds for cross-validation, in which alike samples never lie on both sides."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from priorsam.model.training.clicks.samples import Sample
from priorsam.pipeline.geometry.patches import groups

FOLDS = 5
NEAR = 32  # pixels: two tokens


def folds_of(samples: Sequence[Sample], objects: np.ndarray, seed: int) -> np.ndarray:
    """Neighbours, and samples of one object or one shape, share a fold. Each class is dealt round all the folds."""
    places = [(2 * NEAR * sample.scene, sample.row, sample.column) for sample in samples]
    pairs = KDTree(places).query_pairs(NEAR, output_type="ndarray").tolist()
    first: dict[object, int] = {}
    for i, (sample, number) in enumerate(zip(samples, objects.tolist(), strict=True)):
        pairs += [(i, first.setdefault(key, i)) for key in (sample.label, number) if key != -1]
    group = groups(len(samples), np.array(pairs))
    classes = np.array([sample.land for sample in samples])[np.unique(group, return_index=True)[1]]
    dealt = np.lexsort([np.random.default_rng(seed).random(len(classes)), classes])
    return (np.argsort(dealt) % FOLDS)[group]
