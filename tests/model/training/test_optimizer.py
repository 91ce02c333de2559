import pytest
import torch

from priorsam.model.network.architecture import Architecture
from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.settings import TrainSettings
from priorsam.model.training.optimizer import make_optimizer, set_rate

RATE = 0.002


@pytest.fixture(scope="module")
def moves():
    """How far one step moves each parameter, when the rows of its gradient differ tenfold in size."""
    torch.manual_seed(0)
    network = PriorSamDBNet(Architecture(classes=16, backbone="test_vit", width=32, size=64))
    settings = TrainSettings(recipe="full", optimizer="muon", learning_rate=RATE, weight_decay=0, schedule="constant")
    optimizer, before = make_optimizer(network, settings), {k: v.clone() for k, v in network.state_dict().items()}
    for parameter in network.parameters():
        rows = 0.1 ** torch.rand(parameter.shape[:1] + (1,) * (parameter.ndim - 1))
        parameter.grad = torch.randn_like(parameter) * rows
    set_rate(optimizer, settings, 0, 1)
    optimizer.step()
    return {name: value - before[name] for name, value in network.state_dict().items()}


@pytest.mark.parametrize("name", ["decoder.refine.0.0.weight", "fusions.1.image.0.weight", "encoder.fine.2.0.weight"])
def test_muon_moves_a_hidden_layer_equally_in_every_direction(moves, name):
    singular = torch.linalg.svdvals(moves[name].flatten(1))
    torch.testing.assert_close(singular, torch.full_like(singular, 30 * RATE), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("decoder.head.weight", 1),
        ("decoder.direct.weight", 1),
        ("decoder.refine.0.1.bias", 1),
        ("encoder.backbone.blocks.0.mlp.fc1.weight", 0.15),
    ],
)
def test_muon_leaves_classifiers_biases_and_pretrained_layers_to_adam(moves, name, share):
    # With Nesterov's momentum of 0.9, Adam's first step is 1.9 times the rate, whatever the gradient.
    sizes = moves[name].abs().flatten()
    assert sizes.quantile(torch.tensor([0.05, 0.95])).tolist() == pytest.approx([1.9 * RATE * share] * 2, rel=0.01)


def test_only_the_frozen_recipe_uses_muon():
    optimizers = [TrainSettings(recipe=recipe).optimizer for recipe in ("frozen", "full", "paper")]
    assert optimizers == ["muon", "adamw", "sgd"]
