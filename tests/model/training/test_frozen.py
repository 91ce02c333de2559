"""A frozen ViT with staged tokens, and voting in whole objects."""

import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import blocks, make_dataset, picture, write
from scipy import ndimage

from priorsam.model.inference.export import export_onnx
from priorsam.model.network.architecture import DINOV2_S, LATE_DEPTHS, SPREAD_DEPTHS, Architecture
from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.network.vit import VitEncoder
from priorsam.model.run import Run
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.training import features
from priorsam.model.training.data import load_data
from priorsam.model.training.train import train
from priorsam.model.training.trust import WEIGHTS, choose_weights, learn_trust, smoothing_harms
from priorsam.pipeline.basics.progress import silent

FROZEN = {
    "recipe": "frozen",
    "backbone": "test_vit",
    "pretrained": False,
    "width": 16,
    "crop": 64,
    "learning_rate": 0.01,
}
EXACT = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def frozen(trained, tmp_path_factory):
    run = tmp_path_factory.mktemp("frozen")
    train(trained.manifest, run, priors=trained.store, steps=40, **FROZEN, **EXACT)
    return run


def test_a_frozen_run_pools_objects_only_if_it_began_so(trained, frozen, tmp_path):
    train(trained.manifest, tmp_path, priors=trained.store, steps=1, object_pooling=True, **FROZEN, **EXACT)
    train(trained.manifest, tmp_path, steps=2, recipe="frozen")
    pools = [any("pooling" in name for name in Run.open(run).weights().tensors()) for run in (frozen, tmp_path)]
    assert pools == [False, True]


def test_a_frozen_run_learns_and_leaves_its_encoder_alone(trained, frozen):
    assert evaluate(frozen, trained.manifest, options=trained.options()).miou > 0.9
    run = Run.open(frozen)
    learnt = run.network().encoder.backbone.state_dict()
    torch.manual_seed(0)
    torch.testing.assert_close(
        learnt,
        PriorSamDBNet(run.record.architecture).encoder.backbone.state_dict(),
    )


def test_a_stopped_frozen_run_ends_with_the_same_weights_after_its_tokens_are_lost(trained, frozen, tmp_path):
    def stop(stage, done, total):
        if (stage, done) == ("Training", 25):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(
            trained.manifest,
            tmp_path / "run",
            priors=trained.store,
            cache=tmp_path / "c",
            steps=40,
            progress=stop,
            **FROZEN,
            **EXACT,
        )
    for path in list(tmp_path.glob("c/*.tokens/c/0/*/*"))[::3]:
        path.unlink()
    train(trained.manifest, tmp_path / "run", cache=tmp_path / "c")
    ours, theirs = Run.open(tmp_path / "run"), Run.open(frozen)
    assert ours.weights().identity == theirs.weights().identity and ours.record.trust == theirs.record.trust


def test_staged_tokens_are_the_encoders_and_are_never_stale(frozen, tmp_path, monkeypatch):
    run, manifest = Run.open(frozen), make_dataset(tmp_path, ("train", "val"), (100, 128))
    settings, network, stages = run.record.settings.model_copy(update={"fusion": "none"}), run.network(), []

    def encodes():
        stages.clear()
        data = load_data(manifest, None, settings, cache=tmp_path / "c")
        network.mean.copy_(torch.tensor(data.imagery.mean))
        data = features.with_features(
            data, network, torch.autocast("cpu", enabled=False), "fp32", lambda *call: stages.append(call)
        )
        for crop in data.validation:
            torch.testing.assert_close(crop.tokens.float(), network.tokens(crop.image[None])[0], atol=0.01, rtol=0.01)
        return stages[-1][2] if stages else 0

    assert (encodes(), encodes()) == (8, 0)
    write(tmp_path / "train-labels.tif", blocks(100, 128, 7))
    assert encodes() == 0
    write(tmp_path / "train.tif", picture(blocks(100, 128, 7)))
    assert encodes() == 4
    network.encoder.backbone.pos_embed.data.normal_()
    assert encodes() == 8
    monkeypatch.setattr(features, "MAX_BYTES", 0)
    data = load_data(manifest, None, settings)
    assert features.with_features(data, network, None, "fp32", silent) is data


def test_pretrained_weights_see_only_the_colours():
    network = PriorSamDBNet(Architecture(3, bands=5, backbone="test_vit", fusion="none", width=8, size=64)).eval()
    image = torch.rand(1, 5, 64, 64)
    other = torch.cat([image[:, :3], torch.rand(1, 2, 64, 64)], 1)
    assert network.tokens(image).equal(network.tokens(other)) and not network(image).equal(network(other))


@pytest.mark.parametrize(("depths", "read"), [(SPREAD_DEPTHS, [1, 5, 8, 11]), (LATE_DEPTHS, [5, 8, 11])])
def test_tokens_are_timms_from_the_documented_blocks(depths, read):
    encoder = VitEncoder(DINOV2_S, 3, (0, 1, 2), 56, depths, pretrained=False, frozen=True, detail=False)
    whole = timm.create_model(DINOV2_S, img_size=56, num_classes=0, init_values=1.0)
    encoder.backbone.load_state_dict(whole.state_dict())
    image = torch.rand(1, 3, 64, 64)
    expected = whole.get_intermediate_layers(F.interpolate(image, 56, mode="bilinear"), read, reshape=True, norm=True)
    torch.testing.assert_close(encoder.tokens(image, torch.tensor(False)), torch.cat(expected, 1))


def test_a_run_keeps_the_blocks_of_the_run_that_it_starts_from(trained, frozen, tmp_path):
    train(trained.manifest, tmp_path / "a", priors=trained.store, steps=1, **FROZEN | {"recipe": "full"})
    train(trained.manifest, tmp_path / "b", priors=trained.store, steps=1, init=tmp_path / "a", recipe="frozen")
    train(trained.manifest, tmp_path / "c", priors=trained.store, steps=1, init=frozen, recipe="full")
    depths = [Run.open(run).record.architecture.depths for run in (*(tmp_path / name for name in "abc"), frozen)]
    assert depths == [LATE_DEPTHS, LATE_DEPTHS, SPREAD_DEPTHS, SPREAD_DEPTHS]


def test_a_frozen_run_exports_and_starts_another(trained, frozen, tmp_path):
    import onnxruntime

    export_onnx(frozen, tmp_path / "m.onnx")
    sgo = blocks(64, 64)[None].astype(np.int32)
    inputs = {"image": picture(sgo[0])[None].astype(np.float32), "sgo": sgo, "sgb": sgo * 0}
    expected = Run.open(frozen).network()(*map(torch.from_numpy, inputs.values())).detach().numpy()
    assert np.abs(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["logits"], inputs)[0] - expected).max() < 1e-3
    assert (
        train(
            trained.manifest, tmp_path / "next", priors=trained.store, init=frozen, steps=1, learning_rate=1e-6
        ).val_miou
        > 0.8
    )


@pytest.mark.parametrize("is_sharp", [True, False])
def test_objects_are_trusted_only_where_they_fit_the_labels(trained, tmp_path, is_sharp):
    """Either the network is noisy and the objects are right, or it is right and they straddle two classes."""
    shutil.copytree(trained.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    if not is_sharp:
        write(tmp_path / "val-labels.tif", ndimage.shift(blocks(200, 230, 1), (5, 5), order=0), place=1)
    data = load_data(tmp_path / "m.toml", trained.store, Run.open(trained.run).record.settings)

    def logits_of(batch):
        noise = torch.randn(len(batch.label), 3, 64, 64, generator=torch.Generator().manual_seed(0))
        right = F.one_hot(batch.label % 255, 3).permute(0, 3, 1, 2)
        return 2 * (right + noise) if is_sharp else right * noise.abs()  # so unsure in places that any vote tells

    trust = learn_trust(data.validation, logits_of, data.classes)
    assert min(trust[1:]) >= 4 if is_sharp else max(trust) == 0


@pytest.mark.parametrize("is_sharp", [True, False])
def test_maps_are_smoothed_only_where_the_labels_follow_the_image(trained, tmp_path, is_sharp):
    shutil.copytree(trained.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    if not is_sharp:
        write(tmp_path / "val-labels.tif", ndimage.shift(blocks(200, 230, 1), (5, 5), order=0), place=1)
    data = load_data(tmp_path / "m.toml", trained.store, (run := Run.open(trained.run)).record.settings)

    def logits_of(batch):
        noise = torch.randn(len(batch.label), 3, 64, 64, generator=torch.Generator().manual_seed(0))
        return F.one_hot(batch.label % 255, 3).permute(0, 3, 1, 2) * 2.0 + noise * is_sharp

    assert smoothing_harms(data.validation, logits_of, data.classes, (), run.network(run.weights())) != is_sharp


@pytest.mark.parametrize(("harmed", "weight"), [(1, 1), (2, 0), (6, 0)])
def test_one_part_of_the_ground_does_not_decide_for_a_class(harmed, weight):
    """Where they are harmed, any vote of class 0's objects gives it half of class 1's pixels."""
    tallies = np.tile(100.0 * np.eye(2), (6, len(WEIGHTS), 3, 1, 1))
    tallies[:, :, :, 0, 1] = 100
    tallies[:harmed, 1:, 0, 0, 1] = tallies[:harmed, 1:, 2, 0, 1] = 0
    tallies[:harmed, 1:, 2, 0, 0] = 200
    assert WEIGHTS[choose_weights(tallies, np.array([True, True]))][0] == weight
