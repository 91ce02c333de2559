"""The oracle for tests and benchmarks: the priors' definition, on segment-anything's own generator."""

import math

import numpy as np
from segment_anything import SamAutomaticMaskGenerator


def stock_objects(sam, tile, settings, generator_class=SamAutomaticMaskGenerator):
    generator = generator_class(
        sam,
        points_per_side=settings.points_per_side,
        pred_iou_thresh=settings.predicted_iou,
        stability_score_thresh=settings.stability,
        box_nms_thresh=settings.nms_iou,
    )
    return paint([mask["segmentation"] for mask in generator.generate(tile)], tile.shape[:2], settings)


def paint(masks, shape, settings):
    masks = sorted((mask for mask in masks if mask.sum() >= settings.min_area), key=lambda mask: -mask.sum())
    ids = np.zeros(shape, np.uint16)
    for number, mask in enumerate(masks[: math.ceil(settings.max_objects * ids.size / 256**2)], 1):
        ids[mask] = number
    return ids


def object_agreement(ids, reference):
    """F1 of objects, where a match overlaps by an IoU of 0.9."""
    overlap = np.zeros((int(ids.max()) + 1, int(reference.max()) + 1))
    np.add.at(overlap, (ids, reference), 1)
    areas, reference_areas = overlap.sum(1)[1:], overlap.sum(0)[1:]
    shared = overlap[1:, 1:]
    matches = np.count_nonzero((shared > 0) & (shared >= 0.9 * (areas[:, None] + reference_areas - shared)))
    objects = np.count_nonzero(areas) + np.count_nonzero(reference_areas)
    return 2 * matches / objects if objects else 1.0
