import subprocess
import sys
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from helpers import blocks

from priorsam.model.network.acmf import Fusion, GatePlane
from priorsam.model.network.adapter import Adapter, PriorBranch
from priorsam.model.network.architecture import Architecture
from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.network.objects import ObjectPooling, enlarge_to_edges
from priorsam.model.training.losses import boundary_loss, cross_entropy, object_loss
from priorsam.pipeline.priors.painting import boundaries

STRIDES = (4, 8, 16, 32)
OBJECTS = {"object_pooling": True, "object_edges": True}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_same_with_gradients(module, ours, plain):
    probes = [torch.randn_like(output) for output in plain]
    gradients = [
        torch.autograd.grad(
            sum((output * probe).sum() for output, probe in zip(outputs, probes, strict=True)),
            list(module.parameters()),
        )
        for outputs in (ours, plain)
    ]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("strides", [STRIDES, (16,)])
@pytest.mark.parametrize("form", ["patterns", "convolution"])
def test_folded_adapter_equals_the_papers(form, strides):
    adapter = Adapter(strides, 256).double()
    adapter._pool_patterns = getattr(adapter, f"_pool_{form}")
    in_object, on_boundary = torch.rand(2, 2, 32, 64) > 0.6
    full = adapter.project(
        F.relu(adapter.mix(F.relu(adapter.embed(torch.stack([in_object, on_boundary], 1).double()))))
    )
    assert_same_with_gradients(
        adapter, adapter(in_object, on_boundary), [F.avg_pool2d(full, stride) for stride in strides]
    )


def test_gate_equals_a_plain_convolution():
    gate, (a, b) = GatePlane(12, 7).double(), torch.randn(2, 2, 6, 9, 5).double()
    assert_same_with_gradients(
        gate, [gate(a, b)], [F.conv2d(torch.cat([a, b], 1), gate.weight, gate.bias, padding=3).sigmoid()]
    )


@pytest.mark.parametrize("kind", ["acmf", "residual"])
def test_fusion_follows_the_papers_equations(kind):
    fusion, image, prior = Fusion(kind, 5, 7, 4).eval(), torch.randn(2, 5, 8, 8), torch.randn(2, 7, 8, 8)
    fusion.beta.data.fill_(0.3)
    st, sp = fusion.image(image), fusion.prior(prior)
    a = fusion.attention(st, sp)
    torch.testing.assert_close(fusion(image, prior), st + 0.3 * sp * a + (st * a if kind == "acmf" else 0))


def test_independent_ssp_has_four_times_the_parameters():
    shared, independent = (sum(p.numel() for p in PriorBranch(STRIDES, flag).parameters()) for flag in (True, False))
    assert independent == 4 * shared == 4 * (2 * 256 + 9 * 256**2 + 256**2 + 3 * 256)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"fusion": "residual"},
        {"fusion": "concat"},
        {"fusion": "none"},
        {"ssp": "independent"},
        OBJECTS,
        OBJECTS | {"fusion": "none"},
        {"backbone": "swin_tiny_patch4_window7_224"},
    ],
)
def test_every_variant_trains_all_its_parameters_and_ignores_id_values(variant):
    network = PriorSamDBNet(
        Architecture(**{"classes": 3, "bands": 5, "backbone": "test_resnet", "width": 8, "size": 64, **variant})
    )
    image, sgo, sgb = torch.randn(2, 5, 64, 64), torch.randint(4, (2, 64, 64)), torch.rand(2, 64, 64) > 0.8
    logits = network.eval()(image, sgo, sgb)
    assert logits.shape == (2, 3, 64, 64)
    assert logits.equal(network(image, torch.tensor([0, 900, 2, 17])[sgo], sgb))
    logits.sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_a_training_pass_leaves_no_tensor_on_the_cpu_and_never_waits_for_the_device():
    """Meta tensors have no values to wait for, and refuse to mix with a CPU's."""
    network = PriorSamDBNet(Architecture(3, backbone="test_resnet", width=8, size=64, **OBJECTS)).to("meta")
    image, sgo = torch.empty(2, 3, 64, 64, device="meta"), torch.empty(2, 64, 64, dtype=torch.int32, device="meta")
    logits = network(image, sgo, sgo > 1)
    arguments = logits.softmax(1), sgo, sgo > 1
    (cross_entropy(logits, sgo.long()) + object_loss(*arguments) + boundary_loss(*arguments)).backward()
    assert all(parameter.grad.is_meta for parameter in network.parameters())
    assert network.eval()(image, sgo, sgo > 1).is_meta


def test_a_seed_gives_every_variant_the_same_image_branch_and_decoder():
    def start(**variant):
        torch.manual_seed(3)
        return PriorSamDBNet(Architecture(3, backbone="test_resnet", width=8, size=64, **variant)).state_dict()

    plain = start(fusion="none")
    for fused in (start(**OBJECTS), start(fusion="concat", ssp="independent")):
        assert all(tensor.equal(fused[name]) for name, tensor in plain.items())


def test_object_pooling_equals_a_loop_over_each_samples_objects():
    pooling, x, ids = ObjectPooling(5), torch.randn(2, 5, 6, 7), torch.randint(4, (2, 6, 7))
    expected = x.clone()
    for sample, number in product(range(2), range(1, 4)):
        own = x[sample][:, inside := ids[sample] == number]
        pairs = torch.cat([own, own.mean(1, keepdim=True).expand_as(own)])
        expected[sample][:, inside] += pooling.mix(pairs[:, :, None])[:, :, 0]
    torch.testing.assert_close(pooling(x, ids.repeat_interleave(4, 1).repeat_interleave(4, 2)), expected)


def test_enlarging_is_bilinear_within_one_object():
    logits, sgo = torch.randn(2, 3, 5, 7), torch.tensor([0, 9])[:, None, None].expand(2, 20, 28)
    torch.testing.assert_close(enlarge_to_edges(logits, sgo), F.interpolate(logits, scale_factor=4, mode="bilinear"))


@pytest.mark.parametrize("edge", [7, 8, 9, 10])
@pytest.mark.parametrize("turned", [False, True])
def test_enlarging_moves_a_class_boundary_onto_an_objects_edge(edge, turned):
    logits, sgo = torch.tensor([1.0, 1, -1, -1]).expand(1, 1, 4, 4), (torch.arange(16) < edge).int().expand(1, 16, 16)
    logits, sgo = (logits.mT, sgo.mT) if turned else (logits, sgo)
    assert (enlarge_to_edges(logits, sgo)[:, 0] > 0).equal(sgo > 0)


def test_models_import_without_the_file_libraries():
    modules = "priorsam.model.network.dbnet, priorsam.pipeline.sam.generator, priorsam.pipeline.sam.weights"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"rasterio", "zarr", "dask"} & set(loaded)


def priors():
    ids = blocks(64, 64, seed=2)
    return torch.from_numpy(ids).int()[None], torch.from_numpy(boundaries(ids))[None]


@pytest.mark.parametrize("loss", [object_loss, boundary_loss])
@pytest.mark.parametrize("scale", [0, 1, 1000])
def test_prior_losses_have_bounded_gradients(loss, scale):
    sgo, sgb = priors()
    logits = (scale * torch.randn(1, 3, 64, 64)).requires_grad_()
    loss(logits.softmax(1), sgo, sgb).backward()
    assert logits.grad.abs().max() * (sgo > 0).sum() < 50
    assert scale != 1 or logits.grad.abs().sum() > 1e-3


@pytest.mark.parametrize("loss", [object_loss, boundary_loss])
def test_prior_losses_fall_as_the_prediction_improves(loss):
    sgo, sgb = priors()
    right, noise = 8 * F.one_hot(sgo.long(), 3).permute(0, 3, 1, 2), 8 * torch.randn(1, 3, 64, 64)
    values = [loss((right + share * noise).softmax(1), sgo, sgb) for share in (1, 0.4, 0)]
    assert values[0] > values[1] > values[2]


def test_object_loss_equals_a_loop_over_each_samples_objects():
    sgo, sgb, p = torch.randint(5, (2, 12, 12)), torch.rand(2, 12, 12) > 0.7, torch.randn(2, 3, 12, 12).softmax(1)
    terms = []
    for sample, number in torch.cartesian_prod(torch.arange(2), torch.arange(1, 5)):
        inside = sgo[sample] == number
        predicted, mean = p[sample][:, inside & ~sgb[sample]], p[sample][:, inside].mean(1, keepdim=True)
        terms.append(
            F.binary_cross_entropy(0.05 + 0.9 * predicted, 0.05 + 0.9 * mean.expand_as(predicted), reduction="none")
        )
    torch.testing.assert_close(object_loss(p, sgo, sgb), torch.cat(terms, 1).mean())


def test_a_crop_with_no_objects_or_labels_has_zero_loss():
    logits, nothing = torch.randn(1, 3, 8, 8), torch.zeros(1, 8, 8, dtype=torch.long)
    arguments = logits.softmax(1), nothing, nothing.bool()
    assert cross_entropy(logits, nothing + 255) == object_loss(*arguments) == boundary_loss(*arguments) == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_cross_entropy_is_the_weighted_mean_over_labelled_pixels(layout):
    torch.manual_seed(0)
    logits, labels, weights = torch.randn(2, 3, 4, 5), torch.randint(4, (2, 4, 5)), torch.rand(3)
    terms = [
        -weights[land] * logits[i, :, y, x].softmax(0)[land].log()
        for (i, y, x), land in zip((labels < 3).nonzero(), labels[labels < 3], strict=True)
    ]
    ours = cross_entropy(logits.contiguous(memory_format=layout), labels.where(labels < 3, 255), weights)
    torch.testing.assert_close(ours, torch.stack(terms).mean())
