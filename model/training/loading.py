"""Batches of crops, read ahead while a GPU works."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

import torch
from torch.utils.data import Dataset, default_collate

from priorsam.model.training.crops import Crop
from priorsam.pipeline.tasks.clusters import usable_cores

READERS = 3


class Loader:
    """Threads and not processes: they start at once, last for the whole run, and stop quietly."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self.batch_size, self.pinned = batch_size, device.type == "cuda"
        # On a CPU a step takes far longer than its crops, and readers would only compete for the cores.
        self.ahead = 0 if device.type == "cpu" else min(READERS, usable_cores())
        self.pool = ThreadPoolExecutor(max(self.ahead, 1))

    def batches(self, crops: Dataset[Crop], numbers: Iterable[int]) -> Iterator[Crop]:
        waiting: deque[Future[Crop]] = deque()
        for batch in batched(numbers, self.batch_size):
            if not self.ahead:
                yield self._read(crops, batch)
                continue
            waiting.append(self.pool.submit(self._read, crops, batch))
            if len(waiting) > self.ahead:
                yield waiting.popleft().result()
        yield from map(Future.result, waiting)

    def _read(self, crops: Dataset[Crop], numbers: tuple[int, ...]) -> Crop:
        batch = default_collate([crops[number] for number in numbers])
        return type(batch)(*(part.pin_memory() for part in batch)) if self.pinned else batch
