import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn import metrics as sk

from priorsam.model.scoring import metrics
from priorsam.pipeline.geometry.tiles import Tiling
from priorsam.pipeline.manifests.manifest import LandClass
from priorsam.pipeline.priors.painting import boundaries

CLASSES = [LandClass(name=str(i), scored=i != 3) for i in range(5)]


@st.composite
def maps(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    height, width, cell = draw(st.integers(1, 24)), draw(st.integers(1, 24)), draw(st.integers(1, 9))
    truth, predicted = (
        np.kron(rng.choice(values, (25, 25)), np.ones((cell, cell), int)) for values in ([0, 1, 2, 3, 255], [0, 1, 3])
    )
    return truth[:height, :width], predicted[1 : height + 1, 1 : width + 1]


@given(maps())
def test_scores_equal_scikit_learns(pair):
    truth, predicted = (part[pair[0] != 255] for part in pair)
    scored = sorted({*truth, *predicted} - {3})
    assume(scored)
    scores = metrics.scores_from(metrics.confusion_matrix(*pair, 5), CLASSES)
    assert scores.oa == pytest.approx(sk.accuracy_score(truth, predicted))
    assert scores.miou == pytest.approx(sk.jaccard_score(truth, predicted, labels=scored, average="macro"))
    assert scores.mf1 == pytest.approx(sk.f1_score(truth, predicted, labels=scored, average="macro"))
    assert scores.classes["4"].iou is None


@given(maps(), st.integers(3, 30))
def test_boundary_f1_over_windows_equals_a_brute_force_count(pair, size):
    truth, predicted = pair
    labelled = {(y, x) for y, x in np.ndindex(truth.shape) if truth[y, x] != 255}

    def edges(image):
        steps = ((0, 1), (1, 0), (0, -1), (-1, 0))
        return [
            (y, x)
            for y, x in labelled
            if any((y + a, x + b) in labelled and image[y + a, x + b] != image[y, x] for a, b in steps)
        ]

    def share(ours, theirs):
        return np.mean([any((y - v) ** 2 + (x - u) ** 2 <= 9 for v, u in theirs) for y, x in ours] or [0])

    precision, recall = share(edges(predicted), edges(truth)), share(edges(truth), edges(predicted))
    counts = 0
    for window in Tiling(truth.shape, size).windows():
        wide = window.grown(metrics.MARGIN).clipped(truth.shape)
        counts += metrics.boundary_counts(truth[wide.slices], predicted[wide.slices], window.within(wide))
    expected = pytest.approx(2 * precision * recall / max(precision + recall, 1e-12)) if edges(truth) else None
    assert metrics.boundary_f1(counts) == expected


@given(maps())
def test_boundaries_equal_a_morphological_gradient(pair):
    cross = ndimage.generate_binary_structure(2, 1)
    assert np.array_equal(boundaries(pair[0]), ndimage.morphological_gradient(pair[0], footprint=cross) > 0)
