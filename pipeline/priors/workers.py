"""Who does a job's tasks, as the user chooses."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from priorsam.flags import Cluster, Device
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.tasks.clusters import connect, start_local, visible_gpus
from priorsam.pipeline.tasks.pools import THREADS, DaskPool, Inline, Pool, Threads

SMALL_JOB = 300  # tasks that one GPU finishes before workers on the others have started and loaded SAM


@dataclass(frozen=True)
class Workers:
    count: int | None = None
    """Local worker processes. By default one for each GPU if there are several and the job is large, else none."""
    scheduler: str | Cluster | None = None
    """A running Dask cluster: its address, its scheduler file, or the object that dask-jobqueue gives."""
    wait: float = 600
    """Seconds to go on waiting while a cluster has no workers."""

    def __post_init__(self) -> None:
        if self.count and self.scheduler:
            raise PriorsamError("Give --workers or --scheduler, not both.")
        if self.count is not None and self.count < 1:
            raise PriorsamError(f"--workers is a number of processes, and cannot be {self.count}.")


@contextmanager
def open_pool(workers: Workers, device: Device, tasks: int) -> Iterator[Pool]:
    gpus = visible_gpus() if device in ("auto", "cuda") and not workers.scheduler else []
    count = workers.count or (len(gpus) if len(gpus) > 1 and tasks > SMALL_JOB else 0)
    if workers.scheduler or count:
        from distributed.utils import silence_logging_cmgr

        with (
            silence_logging_cmgr(logging.CRITICAL),  # failures reach the user through the futures, in our words
            connect(workers.scheduler) if workers.scheduler else start_local(count, gpus) as client,
        ):
            yield DaskPool(client, workers.wait)
        return
    executor = ThreadPoolExecutor(THREADS)
    try:
        yield Threads(executor) if gpus else Inline()
    finally:
        executor.shutdown(cancel_futures=True)
