"""The tuned engine against segment-anything's own modules."""

import copy
import os
from collections import Counter
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zarr
from devices import DEVICES
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from segment_anything import SamPredictor
from segment_anything.modeling import ImageEncoderViT
from segment_anything.utils.amg import batched_mask_to_box, calculate_stability_score
from stock import object_agreement, stock_objects
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from priorsam.model.demo.town import draw_town
from priorsam.pipeline.basics.devices import choose_precision, has_int8, sam_precision
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.priors.painting import boundaries, paint_objects
from priorsam.pipeline.sam.decoder import Batches, GridDecoder
from priorsam.pipeline.sam.encoder import Encoder, _folded_attention
from priorsam.pipeline.sam.generator import BATCHES, MaskFilters, MaskGenerator, _geometry, _shape_in_frame, to_frame
from priorsam.pipeline.sam.masks import TileResize
from priorsam.pipeline.sam.releases import RELEASES
from priorsam.pipeline.sam.weights import load_sam, weights_identity
from priorsam.pipeline.store.settings import PriorSettings

CPU = torch.device("cpu")
CHECKPOINT = (name := os.environ.get("VIT_B_CHECKPOINT")) and Path(name)  # for a GPU host with no network
SPARSE = PriorSettings(preset="paper", model="vit_b", points_per_side=7, stability=0.9, max_objects=12)
TILE = np.ascontiguousarray(np.moveaxis(draw_town(301, 350, seed=3)[0], 0, 2))


@pytest.fixture(scope="module")
def generator():
    return MaskGenerator.load("vit_b", CPU, torch.float32)


@pytest.fixture(scope="module")
def embedding(generator):
    return generator.embed(to_frame(TILE))


@pytest.fixture(scope="module")
def stock_result():
    return stock_objects(load_sam("vit_b", CHECKPOINT), TILE, SPARSE)


@pytest.mark.parametrize("device", DEVICES)
def test_real_weights_give_the_stock_generators_objects(device, stock_result):
    ours = paint_objects(MaskGenerator.load("vit_b", torch.device(device), torch.float32, CHECKPOINT), TILE, SPARSE)
    assert stock_result.max() >= 10
    assert np.mean(ours == stock_result) > 0.999
    assert object_agreement(ours, stock_result) == 1


@pytest.mark.parametrize("device", DEVICES[:2])
def test_bf16_finds_nearly_the_same_objects(device, stock_result):
    if choose_precision("auto", torch.device(device)) != "bf16":
        pytest.skip("needs native bf16")
    ours = paint_objects(MaskGenerator.load("vit_b", torch.device(device), torch.bfloat16, CHECKPOINT), TILE, SPARSE)
    assert object_agreement(ours, stock_result) > 0.75


@pytest.mark.skipif(not has_int8(CPU), reason="needs an x86 CPU")
@pytest.mark.parametrize(("bf16", "expected"), [(False, ["int8", "fp32", "fp32"]), (True, ["bf16", "bf16", "fp32"])])
def test_auto_takes_int8_only_for_loose_masks_without_bf16(monkeypatch, bf16, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bf16})
    cases = ("auto", PriorSettings()), ("auto", PriorSettings(preset="paper")), ("fp32", PriorSettings())
    assert [sam_precision(name, CPU, settings.is_loose) for name, settings in cases] == expected


def test_int8_and_fp16_stay_near_float32(generator, embedding):
    if has_int8(CPU):
        rounded = MaskGenerator.load("vit_b", CPU, torch.float32, int8=True).embed(to_frame(TILE))
        assert 1e-4 < (rounded - embedding).norm() / embedding.norm() < 0.1
    points = torch.rand(3, 2, generator=torch.Generator().manual_seed(0)) * 880
    with torch.inference_mode():  # twice as loud an embedding leaves room for other imagery
        exact, half = (
            torch.cat(
                [
                    logits.float()
                    for logits, _ in GridDecoder(generator.sam, 2 * embedding, dtype, Batches(3, 3))(points, 0)
                ]
            )
            for dtype in (torch.float32, torch.float16)
        )
    assert (half - exact).abs().mean() < 0.03


@pytest.mark.parametrize("device", DEVICES[1:2])
def test_compiled_kernels_give_the_stock_generators_objects(device, stock_result):
    generator = MaskGenerator.load("vit_b", torch.device(device), torch.float16, CHECKPOINT, compiled=True)
    assert object_agreement(paint_objects(generator, TILE, SPARSE), stock_result) > 0.9


def test_attention_with_its_bias_folded_in_equals_the_plain_one():
    q, k, v = torch.randn(3, 2, 6, 6, 8, generator=torch.Generator().manual_seed(0))
    rows, columns = torch.randn(2, 2, 36, 6, generator=torch.Generator().manual_seed(1))
    bias = (rows[..., None] + columns[:, :, None]).flatten(2)
    expected = F.scaled_dot_product_attention(*(part.flatten(1, 2) for part in (q, k, v)), bias)
    torch.testing.assert_close(_folded_attention(q, k, v, rows, columns)[0], expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("budget", [2**12, 2**28])
def test_encoder_equals_stock(dtype, tolerance, budget):
    torch.manual_seed(0)
    stock = ImageEncoderViT(
        512, embed_dim=32, depth=3, num_heads=4, use_rel_pos=True, window_size=6, global_attn_indexes=(1,)
    )
    for name, parameter in stock.requires_grad_(False).named_parameters():
        if "pos" in name or "qkv.bias" in name:
            parameter.normal_()
    image = torch.randn(1, 3, 512, 512)
    torch.testing.assert_close(
        Encoder(copy.deepcopy(stock), CPU, dtype, budget)(image), stock(image), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_decoder_equals_stock(generator, embedding, dtype, tolerance):
    points = torch.rand(7, 2, generator=torch.Generator().manual_seed(0)) * 880
    predictor = SamPredictor(generator.sam)
    predictor.features, predictor.is_image_set, predictor.input_size, predictor.original_size = (
        embedding,
        True,
        (1024, 1024),
        (8, 8),
    )
    _, iou, logits = predictor.predict_torch(points[:, None], torch.ones(7, 1))
    with torch.inference_mode():
        batches = GridDecoder(generator.sam, embedding, dtype, Batches(3, 2))(points, min_iou=0)
        our_logits, our_iou = map(torch.cat, zip(*batches, strict=True))
    assert (our_logits - logits.flatten(0, 1)).abs().mean() < tolerance
    torch.testing.assert_close(our_iou, iou.flatten(), atol=tolerance / 5, rtol=0)


@given(st.integers(1, 1100), st.integers(1, 1100), st.integers(0, 99))
def test_measures_and_painting_equal_those_of_the_stock_resize(height, width, seed):
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    logits = F.interpolate(random(1, 3, 6, 6) * 9 - 3, 256, mode="bicubic")[0] + random(3, 256, 256) / 3
    in_frame = _shape_in_frame((height, width))
    framed = F.interpolate(logits[None], 1024, mode="bilinear")[..., : in_frame[0], : in_frame[1]]
    full = F.interpolate(framed, (height, width), mode="bilinear")[0]

    resize = TileResize((height, width), in_frame, CPU)
    measures, present = resize.measure(logits), (full > 0).any((1, 2))
    torch.testing.assert_close(measures.areas, (full > 0).sum((1, 2)).float(), atol=3, rtol=0)
    torch.testing.assert_close(
        measures.stability, calculate_stability_score(full, 0, 1), atol=1e-3, rtol=0, equal_nan=True
    )
    assert measures.boxes[present].equal(batched_mask_to_box(full > 0)[present].float())
    assert (resize.overlay(logits) != ((full > 0) * torch.arange(1, 4)[:, None, None]).amax(0)).sum() <= 3


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__.split(".")[0]] += 1
        return function(*args, **(kwargs or {}))


def test_at_gpu_batch_sizes_the_calls_do_not_grow_with_the_masks(generator, embedding, monkeypatch):
    monkeypatch.setattr(generator, "batches", BATCHES["cuda"])
    counts = []
    for points in (2, 2, 5, 5):  # the first of each fills the geometry cache
        with Calls() as calls:
            masks = generator.decode(embedding, TILE.shape[:2], MaskFilters(points, 0.5, 0.5))
        counts.append((len(masks.areas), calls.names))
    assert counts[3][0] > 2 * counts[1][0]
    assert counts[3][1] == counts[1][1]


class OnHost(torch.Tensor):
    """Marks what has been copied from the device, and all that is computed from it."""


class Waits(TorchFunctionMode):
    """Lists the calls that would stop the host until a GPU had caught up."""

    READS = ("cpu", "item", "tolist", "numpy", "__int__", "__float__", "__bool__", "__index__", "equal")
    SIZED_BY_VALUES = ("nonzero", "argwhere", "nms", "unique", "masked_select", "bincount", "repeat_interleave")

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, result = function.__name__.split(".")[0], function(*args, **(kwargs or {}))
        if args and isinstance(args[0], OnHost):
            return result.as_subclass(torch.Tensor) if name == "to" and isinstance(args[1], torch.device) else result
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
        if name in self.READS + self.SIZED_BY_VALUES or any(getattr(i, "dtype", None) == torch.bool for i in indices):
            self.names.append(name)
        return result.as_subclass(OnHost) if name == "cpu" else result


def test_at_gpu_batch_sizes_a_tile_waits_for_the_device_at_most_ten_times(generator, monkeypatch):
    # A sixteenth of the prompts, in as many batches. With these filters every prompt is upscaled.
    monkeypatch.setitem(BATCHES, "cpu", Batches(*(size // 16 for size in astuple(BATCHES["cuda"]))))
    settings = PriorSettings(preset="paper", points_per_side=8, predicted_iou=0, stability=0.5)
    _geometry(TILE.shape[:2], settings.points_per_side, CPU)  # made once for all tiles of a shape
    with Waits() as waits:
        assert paint_objects(generator, TILE, settings).max() > 10
    assert {"cpu", "nonzero", "nms"} <= set(waits.names)
    assert len(waits.names) <= 10


def test_masks_under_the_smallest_area_are_dropped(generator, embedding, monkeypatch):
    monkeypatch.setattr(generator, "embed", lambda tile: embedding)
    areas = generator.generate(None, TILE.shape[:2], MaskFilters(4, 0.5, 0.5)).areas
    settings = PriorSettings(
        preset="paper", points_per_side=4, predicted_iou=0.5, stability=0.5, min_area=int(areas.median())
    )
    assert paint_objects(generator, TILE, settings).max() == (areas >= settings.min_area).sum() < len(areas)


def test_batches_halve_when_memory_runs_out_and_grow_back(generator, embedding, monkeypatch):
    def decode(*arguments):
        if generator.batches.attend > limit:
            raise RuntimeError("MPS backend out of memory")
        return MaskGenerator.decode(generator, *arguments)

    monkeypatch.setitem(BATCHES, "cpu", BATCHES["cuda"])
    monkeypatch.setattr(generator, "batches", generator.batches)
    monkeypatch.setattr(generator, "embed", lambda tile: embedding)
    monkeypatch.setattr(generator, "decode", decode)
    for limit, free, expected in ((100, 1e12, 64), (2000, 1e12, 1024), (2000, 5e9, 128)):  # noqa: B007
        monkeypatch.setattr("priorsam.pipeline.sam.generator.free_memory", lambda device, free=free: free)
        assert len(generator.generate(None, TILE.shape[:2], MaskFilters(2, 0.5, 0.5)).areas)
        assert generator.batches == Batches(expected, expected)


def test_a_tile_with_no_masks_is_all_zero(generator, embedding, monkeypatch):
    monkeypatch.setattr(generator, "embed", lambda tile: embedding)
    ids = paint_objects(generator, TILE, PriorSettings(preset="paper", points_per_side=1, stability=1, predicted_iou=1))
    assert ids.shape == TILE.shape[:2] and not ids.any()


def test_a_checkpoint_in_metas_format_is_the_same_weights(tmp_path):
    torch.save(load_sam("vit_b").state_dict(), path := tmp_path / "sam.pth")
    assert weights_identity(load_sam("vit_b", path)) == RELEASES["vit_b"].identity
    ours, theirs = (load_sam("vit_b", file, torch.bfloat16).state_dict() for file in (None, path))
    assert sum(tensor.dtype == torch.bfloat16 for tensor in theirs.values()) == 4 * 12
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    with pytest.raises(PriorsamError, match="does not hold SAM vit_l"):
        load_sam("vit_l", path)
    path.write_bytes(b"<html>")
    with pytest.raises(PriorsamError, match="Cannot read"):
        load_sam("vit_b", path)


def test_real_imagery_matches_the_stored_stock_result(shared, tmp_path):
    case, model = "oblong", "vit_b"
    build_priors(
        shared / f"reference/{case}.png",
        tmp_path / "s",
        preset="paper",
        model=model,
        options=BuildOptions(precision="fp32"),
    )
    scene, reference = (
        zarr.open_group(tmp_path / "s", mode="r")[case],
        np.array(Image.open(shared / f"reference/{case}.{model}.png")),
    )
    assert object_agreement(scene["sgo"][:], reference) >= 0.99
    assert np.mean(scene["sgb"][:] == boundaries(reference)) > 0.999
