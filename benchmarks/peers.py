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
from priorsam.pipeline.sam.releases import RELEASES
from priorsam.pipeline.sam.weights import load_sam


def stock(settings, device):
    return partial(stock_objects, load_sam(settings.model).to(device), settings=settings)


class AutocastGenerator(SamAutomaticMaskGenerator):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        predict = self.predictor.predict_torch  # its filters cannot take bf16
        self.predictor.predict_torch = lambda *given, **named: [part.float() for part in predict(*given, **named)]


def autocast(settings, device):
    return torch.autocast(device.type, torch.bfloat16)(
        partial(stock(settings, device), generator_class=AutocastGenerator)
    )


def transformers(settings, device):
    from transformers import pipeline

    release = RELEASES[settings.model]
    generate = pipeline("mask-generation", release.repository, revision=release.revision, device=device)

    def objects(tile):
        found = generate(
            Image.fromarray(tile),
            points_per_crop=settings.points_per_side,
            pred_iou_thresh=settings.predicted_iou,
            stability_score_thresh=settings.stability,
            crops_nms_thresh=settings.nms_iou,
        )
        return paint([np.asarray(torch.as_tensor(mask).cpu()) for mask in found["masks"]], tile.shape[:2], settings)

    return objects


def fast(settings, device):
    import segment_anything_fast as package

    with tempfile.TemporaryDirectory() as folder:
        torch.save(load_sam(settings.model).state_dict(), path := Path(folder, "sam.pth"))
        sam = package.sam_model_fast_registry[settings.model](checkpoint=path).to(device)
    return partial(stock_objects, sam, settings=settings, generator_class=package.SamAutomaticMaskGenerator)


def peers(device):
    """Those that can run here, by name. Emulated bf16 would be no contest."""
    usable = {
        "stock under autocast": (autocast, choose_precision("auto", device) == "bf16"),
        "transformers": (transformers, True),
        "segment-anything-fast": (fast, device.type == "cuda" and importlib.util.find_spec("segment_anything_fast")),
    }
    return {name: load for name, (load, runs) in usable.items() if runs}
