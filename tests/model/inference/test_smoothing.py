from itertools import product

import numpy as np
import pytest
import torch

from priorsam.model.inference.smoothing import smoothed


@pytest.mark.parametrize("seed", range(3))
def test_it_is_the_plain_mean_field(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 14, 2)
    own, colours = rng.dirichlet([1, 1, 1], (height, width)), rng.normal(0, 0.1, (height, width, 3))
    heard = np.zeros_like(own)
    for _ in range(3):
        beliefs = own * np.exp(heard)
        beliefs /= beliefs.sum(2, keepdims=True)
        for y, x in np.ndindex(height, width):
            near = [
                (v, u)
                for v, u in product(range(y % 2, height, 2), range(x % 2, width, 2))
                if 0 < np.hypot(v - y, u - x) < 6.5
            ]
            weights = np.array([np.exp(-37.5 * np.mean((colours[each] - colours[y, x]) ** 2)) for each in near])
            heard[y, x] = 10 * weights @ np.reshape([beliefs[each] for each in near], (-1, 3)) / (weights.sum() + 0.3)

    scores, image = (torch.tensor(each.repeat(4, 0).repeat(4, 1)).permute(2, 0, 1).float() for each in (own, colours))
    enlarged = torch.nn.functional.interpolate(
        torch.tensor(heard).permute(2, 0, 1)[None], scale_factor=4, mode="bilinear"
    )
    assert np.allclose(smoothed(scores, image), scores * enlarged[0].exp(), rtol=1e-3)


def roof():
    """It ends at column 60, and the scores make it end at 66."""
    columns = torch.arange(121.0).expand(50, -1)
    inside = ((65.5 - columns) / 6).sigmoid()
    return torch.stack([1 - inside, inside]), torch.where(columns < 60, 1.0, -1).expand(3, -1, -1).clone()


def test_an_outline_moves_onto_the_edge_in_the_image():
    scores, image = roof()
    assert scores.argmax(0).sum(1).unique().tolist() == [66]
    assert smoothed(scores, image).argmax(0).sum(1).unique().tolist() == [60]


def test_a_clicked_pixel_keeps_its_class():
    scores, image = roof()
    scores[:, 20, 10] = torch.tensor([1.0, 0])
    assert smoothed(scores, image).argmax(0)[20, 8:13].tolist() == [1, 1, 0, 1, 1]


def test_ground_with_no_imagery_has_no_say():
    scores, image = roof()
    image[:, :, :60], image[:, :, 60:] = 0.01, 0
    other = scores.clone()
    other[:, :, 60:] = other[:, :, 60:].flip(0)
    assert torch.equal(smoothed(scores, image)[..., :56], smoothed(other, image)[..., :56])
