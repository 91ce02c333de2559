"""The masks of segment-anything's `SamAutomaticMaskGenerator`, without the work that cannot change them."""

from collections.abc import Callable, Iterable, Iterator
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

from priorsam.pipeline.basics.devices import free_memory, is_out_of_memory, send
from priorsam.pipeline.sam.decoder import Batches, GridDecoder
from priorsam.pipeline.sam.encoder import Encoder
from priorsam.pipeline.sam.fusing import Fuse, fuser, plain, replayed
from priorsam.pipeline.sam.masks import FRAME, LOGITS, TileResize
from priorsam.pipeline.sam.weights import load_sam

# A CPU wants its temporaries to stay in cache. A GPU wants few, large calls.
BATCHES = {"cpu": Batches(32, 1), "mps": Batches(64, 32), "cuda": Batches(1024, 1024)}
ENCODER_BUDGET = {"cpu": 2**23, "mps": 2**26, "cuda": 2**28}
PROMPT_ELEMENTS = 8e6  # what a prompt takes at the peak of a batch, with room to spare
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
    def __init__(
        self, sam: Sam, device: torch.device, dtype: torch.dtype, fuse: Fuse = plain, int8: bool = False
    ) -> None:
        """Takes over `sam`, whose encoder it rebuilds for `dtype`."""
        self.encoder = Encoder(sam.image_encoder, device, dtype, ENCODER_BUDGET[device.type], fuse, int8)
        self.sam, self.device, self.dtype, self.fuse = sam.to(device), device, dtype, fuse
        self.batches = BATCHES[device.type]
        self._encode: Callable[[Tensor], Tensor] = self.encoder
        if fuse is not plain and device.type == "cuda":
            with torch.inference_mode():
                self._encode = replayed(self.encoder, self._prepared(torch.zeros(FRAME, FRAME, 3)))

    @classmethod
    def load(
        cls,
        model: str,
        device: torch.device,
        dtype: torch.dtype,
        checkpoint: Path | None = None,
        compiled: bool = False,
        int8: bool = False,
    ) -> Self:
        return cls(load_sam(model, checkpoint, dtype), device, dtype, fuser(device) if compiled else plain, int8)

    def generate(self, framed: Tensor, shape: tuple[int, int], filters: MaskFilters) -> Masks:
        """Masks of a tile of `shape`, from its `to_frame` pixels. Batches are sized afresh for each tile."""
        largest, budget = BATCHES[self.device.type], ENCODER_BUDGET[self.device.type]
        room, divisor = free_memory(self.device) / (PROMPT_ELEMENTS * self.dtype.itemsize), 1
        while largest.upscale // divisor > max(room, 1):
            divisor *= 2
        while True:
            self.batches = Batches(largest.attend // divisor, max(1, largest.upscale // divisor))
            self.encoder.budget = max(budget // divisor, ENCODER_BUDGET["cpu"])
            try:
                return self.decode(self.embed(framed), shape, filters)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.batches.attend == 1:
                    raise
                divisor *= 2

    @torch.inference_mode()
    def embed(self, framed: Tensor) -> Tensor:
        return self._encode(self._prepared(framed))

    def _prepared(self, framed: Tensor) -> Tensor:
        return self.sam.preprocess(send(framed, self.device).permute(2, 0, 1)[None])

    @torch.inference_mode()
    def decode(self, embedding: Tensor, shape: tuple[int, int], filters: MaskFilters) -> Masks:
        # The decoder's values are small, so a GPU can spend its 16 bits on precision. Its masks are then stock's.
        dtype = torch.float16 if self.device.type == "cuda" and self.dtype == torch.bfloat16 else self.dtype
        resize, points = _geometry(shape, filters.points_per_side, self.device)
        decoder = GridDecoder(self.sam, embedding, dtype, self.batches, self.fuse)

        # Room for every mask. On a CPU only the pages that get filled take memory.
        logits = embedding.new_empty(3 * len(points), LOGITS, LOGITS, dtype=dtype)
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
