"""The masks of segment-anything's `SamAutomaticMaskGenerator`, without the work that cannot change them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from segment_anything.modeling import Sam
from segment_anything.utils.amg import build_point_grid
from segment_anything.utils.transforms import ResizeLongestSide
from torch import Tensor
from torchvision.ops import nms

from priorsam.pipeline.devices import keep_freed_memory
from priorsam.pipeline.sam.decoder import Batches, GridDecoder
from priorsam.pipeline.sam.encoder import Encoder
from priorsam.pipeline.sam.masks import FRAME, LOGITS, TileResize
from priorsam.pipeline.sam.weights import load_sam

# A CPU wants its temporaries to stay in cache. A GPU wants few, large calls.
BATCHES = {"cpu": Batches(32, 1), "mps": Batches(64, 32), "cuda": Batches(512, 512)}
ENCODER_BUDGET = {"cpu": 2**23, "mps": 2**26, "cuda": 2**28}
MIN_MASKS_MEASURED = 32  # fewer at a time cost more in calls than in arithmetic


@dataclass(frozen=True)
class MaskFilters:
    points_per_side: int = 32
    predicted_iou: float = 0.88
    stability: float = 0.96
    nms_iou: float = 0.7


@dataclass(frozen=True)
class Masks:
    """One tile's masks, best predicted IoU first."""

    logits: Tensor  # (m, 256, 256)
    areas: Tensor  # in the tile's pixels
    resize: TileResize


class MaskGenerator:
    def __init__(self, sam: Sam, device: torch.device, dtype: torch.dtype) -> None:
        """Takes over `sam`, whose encoder it rebuilds for `dtype`."""
        self.encoder = Encoder(sam.image_encoder, device, dtype, ENCODER_BUDGET[device.type])
        self.sam, self.device, self.dtype = sam.to(device), device, dtype
        self.batches = BATCHES[device.type]

    @classmethod
    def load(cls, model: str, device: torch.device, dtype: torch.dtype, checkpoint: Path | None = None) -> Self:
        if device.type == "cpu":
            keep_freed_memory()
        return cls(load_sam(model, checkpoint, dtype), device, dtype)

    def generate(self, framed: Tensor, shape: tuple[int, int], filters: MaskFilters) -> Masks:
        """Masks of a tile of `shape`, from its `to_frame` pixels."""
        while True:
            try:
                return self.decode(self.embed(framed), shape, filters)
            except torch.OutOfMemoryError:
                if self.batches.attend == 1:
                    raise
                self.batches = Batches(self.batches.attend // 2, max(1, self.batches.upscale // 2))
                self.encoder.budget = max(self.encoder.budget // 2, ENCODER_BUDGET["cpu"])

    @torch.inference_mode()
    def embed(self, framed: Tensor) -> Tensor:
        return self.encoder(self.sam.preprocess(framed.to(self.device, non_blocking=True).permute(2, 0, 1)[None]))

    @torch.inference_mode()
    def decode(self, embedding: Tensor, shape: tuple[int, int], filters: MaskFilters) -> Masks:
        resize, points = _geometry(shape, filters.points_per_side, self.device)
        decoder = GridDecoder(self.sam, embedding, self.dtype, self.batches)

        # Room for every mask. On a CPU only the pages that get filled take memory.
        logits = embedding.new_empty(3 * len(points), LOGITS, LOGITS, dtype=self.dtype)
        facts = embedding.new_empty(3 * len(points), 6)  # predicted IoU, area, box
        count = 0
        for candidates, iou in _regroup(decoder(points, filters.predicted_iou)):
            measures = resize.measure(candidates)
            stable = (measures.stability >= filters.stability).nonzero()[:, 0]
            kept = slice(count, count := count + len(stable))
            logits[kept] = candidates[stable]
            facts[kept] = torch.column_stack([iou, measures.areas, measures.boxes])[stable]

        survivors = nms(facts[:count, 2:], facts[:count, 0], filters.nms_iou)
        return Masks(logits[survivors], facts[survivors, 1], resize)


def to_frame(tile: np.ndarray) -> Tensor:
    """A (height, width, 3) uint8 tile at the encoder's scale, by Pillow as in stock: a float resize changes masks."""
    resized = Image.fromarray(tile).resize(_shape_in_frame(tile.shape[:2])[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized))


def _regroup(batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    logits, ious = [], []
    for batch_logits, batch_iou in batches:
        logits.append(batch_logits)
        ious.append(batch_iou)
        if sum(map(len, ious)) >= MIN_MASKS_MEASURED:
            yield torch.cat(logits), torch.cat(ious)
            logits, ious = [], []
    if ious:
        yield torch.cat(logits), torch.cat(ious)


def _shape_in_frame(shape: tuple[int, int]) -> tuple[int, int]:
    height, width = ResizeLongestSide.get_preprocess_shape(*shape, FRAME)
    return max(height, 1), max(width, 1)


@lru_cache(maxsize=8)
def _geometry(shape: tuple[int, int], points_per_side: int, device: torch.device) -> tuple[TileResize, Tensor]:
    in_frame = _shape_in_frame(shape)
    points = torch.tensor(build_point_grid(points_per_side) * in_frame[::-1], dtype=torch.float32, device=device)
    return TileResize(shape, in_frame, device), points
