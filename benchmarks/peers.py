"""Other ways to get a tile's objects. Each loads its weights, and returns a function of the tile."""

import importlib.util
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from segment_anything import SamAutomaticMaskGenerator
from stock import paint, stock_objects

from priorsam.pipeline.basics.devices import choose_precision
from priorsam.pipeline.sam.weights import load_sam, stock_name

POINTS_PER_BATCH = {"cpu": 64, "mps": 64, "cuda": 256}


def stock(settings, device, checkpoint):
    return partial(stock_objects, load_sam(settings.model, checkpoint).to(device), settings=settings)


def tuned(generator_class, device):
    return partial(generator_class, points_per_batch=POINTS_PER_BATCH[device.type])


class AutocastGenerator(SamAutomaticMaskGenerator):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        predict = self.predictor.predict_torch  # its filters cannot take bf16
        self.predictor.predict_torch = lambda *given, **named: [part.float() for part in predict(*given, **named)]


def autocast(settings, device, checkpoint):
    return torch.autocast(device.type, torch.bfloat16)(
        partial(stock(settings, device, checkpoint), generator_class=tuned(AutocastGenerator, device))
    )


def transformers(settings, device, checkpoint):
    from transformers import SamConfig, SamImageProcessor, SamModel, pipeline

    sam = load_sam(settings.model, checkpoint)
    blocks, weights = sam.image_encoder.blocks, sam.state_dict()
    shape = {
        "hidden_size": blocks[0].norm1.normalized_shape[0],
        "num_hidden_layers": len(blocks),
        "num_attention_heads": blocks[0].attn.num_heads,
        "global_attn_indexes": [i for i, block in enumerate(blocks) if not block.window_size],
    }
    with device:
        model = SamModel(SamConfig(vision_config=shape))
    model.load_state_dict({name: weights[stock_name(name)] for name in model.state_dict()})
    generate = pipeline("mask-generation", model.eval(), image_processor=SamImageProcessor(), device=device)

    def objects(tile):
        found = generate(
            Image.fromarray(tile),
            points_per_batch=POINTS_PER_BATCH[device.type],
            points_per_crop=settings.points_per_side,
            pred_iou_thresh=settings.predicted_iou,
            stability_score_thresh=settings.stability,
            crops_nms_thresh=settings.nms_iou,
        )
        return paint([np.asarray(torch.as_tensor(mask).cpu()) for mask in found["masks"]], tile.shape[:2], settings)

    return objects


def fast(settings, device, checkpoint):
    import segment_anything_fast as package

    with tempfile.TemporaryDirectory() as folder:
        torch.save(load_sam(settings.model, checkpoint).state_dict(), path := Path(folder, "sam.pth"))
        sam = package.sam_model_fast_registry[settings.model](checkpoint=path).to(device)
    return partial(
        stock_objects, sam, settings=settings, generator_class=tuned(package.SamAutomaticMaskGenerator, device)
    )


def peers(device):
    """Those that can run here, by name. Emulated bf16 would be no contest."""
    usable = {
        "stock under autocast": (autocast, choose_precision("auto", device) == "bf16"),
        "transformers": (transformers, True),
        "segment-anything-fast": (fast, device.type == "cuda" and importlib.util.find_spec("segment_anything_fast")),
    }
    return {name: load for name, (load, runs) in usable.items() if runs}
