"""Where tiles run: in this process, on local workers, or on a Dask cluster."""

import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.files import redact
from priorsam.pipeline.priors.tile import SceneJob, build_tile
from priorsam.pipeline.progress import log
from priorsam.pipeline.settings import Device

if TYPE_CHECKING:
    from distributed.deploy import Cluster

THREADS = 3  # while one has the GPU, one reads the next tile and one writes the last
CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Workers:
    count: int | None = None
    """Local worker processes. By default one for each GPU if there are several, else none."""
    scheduler: "str | Cluster | None" = None
    """A running Dask cluster: its address, its scheduler file, or the object that dask-jobqueue gives."""
    wait: float = 600
    """Seconds to go on waiting while a cluster has no workers."""


class Pool(Protocol):
    def submit(self, job: SceneJob, row: int, column: int) -> Any:
        """A future of `build_tile`."""

    def outcome(self, future: Any) -> tuple[str, str] | None:
        """What a finished future returned or raised. Never waits."""
        return future.result()

    def capacity(self) -> int:
        """How many tiles to keep in flight. Raises if no tile can ever run again."""


@contextmanager
def open_pool(workers: Workers, device: Device) -> Iterator[Pool]:
    gpus = _visible_gpus() if device in ("auto", "cuda") and not workers.scheduler else []
    count = workers.count or (len(gpus) if len(gpus) > 1 else 0)
    if workers.scheduler or count:
        from distributed.utils import silence_logging_cmgr

        with (
            silence_logging_cmgr(logging.CRITICAL),  # failures reach the user through the futures, in our words
            _connect(workers.scheduler) if workers.scheduler else _start_local(count, gpus) as client,
        ):
            yield _DaskPool(client, workers.wait)
        return
    executor = ThreadPoolExecutor(THREADS)
    try:
        yield _ThreadPool(executor) if gpus else _Inline()
    finally:
        executor.shutdown(cancel_futures=True)


class _Inline(Pool):
    """On a CPU there is nothing to overlap, and the main thread answers Ctrl-C at once."""

    def submit(self, job: SceneJob, row: int, column: int) -> Future:
        future: Future = Future()
        try:
            future.set_result(build_tile(job, row, column))
        except Exception as error:
            future.set_exception(error)
        return future

    def capacity(self) -> int:
        return 1


@dataclass
class _ThreadPool(Pool):
    executor: ThreadPoolExecutor

    def submit(self, job: SceneJob, row: int, column: int) -> Future:
        return self.executor.submit(build_tile, job, row, column)

    def capacity(self) -> int:
        return 2 * THREADS


class _DaskPool(Pool):
    def __init__(self, client: Any, wait: float) -> None:
        self.client, self.wait = client, wait
        self.engine: tuple[str, str] | None = None
        self.threads, self.asked, self.last_worker = 0, float("-inf"), time.monotonic()

    def submit(self, job: SceneJob, row: int, column: int) -> Any:
        with self._connected():
            # Fetching a result is a round trip, and waits forever if the last worker has just died. So results are
            # fetched in the background, and only until one has named the device.
            if self.engine is None:
                return self.client.get_executor(pure=False).submit(build_tile, job, row, column)
            return self.client.submit(build_tile, job, row, column, pure=False)

    def outcome(self, future: Any) -> tuple[str, str] | None:
        if isinstance(future, Future) or future.status in ("error", "cancelled"):
            engine = future.result()
            if engine and self.engine is None:
                self.engine = engine
                log.info("Workers run SAM on %s in %s.", *engine)
        return self.engine

    def capacity(self) -> int:
        """Asked again every second, because workers come and go."""
        if (now := time.monotonic()) - self.asked > 1:
            with self._connected():
                self.threads, self.asked = sum(self.client.nthreads().values()), now
            if self.threads:
                self.last_worker = now
            elif now - self.last_worker > self.wait:
                raise PriorsamError(
                    f"The cluster has had no workers for {self.wait:g} s. Finished tiles are kept: "
                    "start workers and run the command again, with a longer --wait if they queue."
                )
        return 4 * self.threads + 4

    @contextmanager
    def _connected(self) -> Iterator[None]:
        lost = PriorsamError("Lost the scheduler. Finished tiles are kept: run the command again.")
        if self.client.status != "running":
            raise lost
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) or self.client.status != "running":
                raise lost from error
            raise


def _visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[:count] if names else [str(index) for index in range(count)]


def worker_environments(count: int, gpus: list[str]) -> list[dict[str, str]]:
    """One GPU for each worker, in turn, and an equal share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, cores // count)))
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}) for i in range(count)]


@contextmanager
def _start_local(count: int, gpus: list[str]) -> Iterator[Any]:
    import dask
    from distributed import Client, Nanny, Scheduler, SpecCluster

    loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    # Dask's automatic memory limit would kill a ViT-H worker on a node with many cores.
    options = {**loopback, "nthreads": THREADS if gpus else 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    # A terminal sends Ctrl-C to the workers too, but stopping them is the driver's job.
    options["preload"] = ["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"]
    nannies = {
        i: {"cls": Nanny, "options": {**options, "env": env}} for i, env in enumerate(worker_environments(count, gpus))
    }
    config = {
        "distributed.nanny.pre-spawn-environ": {},  # would leave this process with one thread
        "distributed.worker.profile.enabled": False,
        "distributed.admin.low-level-log-length": 100,
    }
    log.info("Starting %d workers on %s.", count, f"GPUs {', '.join(gpus[:count])}" if gpus else "the CPU")
    scheduler = {"cls": Scheduler, "options": {**loopback, "port": 0}}
    with (
        dask.config.set(config),
        SpecCluster(nannies, scheduler, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def _connect(scheduler: "str | Cluster") -> Any:
    from distributed import Client

    if not isinstance(scheduler, str):
        return Client(scheduler, set_as_default=False)
    is_file = ":" not in scheduler or Path(scheduler).exists()
    if is_file and not Path(scheduler).is_file():  # Dask would wait for it forever
        raise PriorsamError(f"The scheduler file {scheduler} does not exist. Start the scheduler first.")
    try:
        return Client(
            **{"scheduler_file" if is_file else "address": scheduler}, timeout=CONNECT_SECONDS, set_as_default=False
        )
    except (OSError, TypeError, ValueError) as error:
        raise PriorsamError(f"Cannot join the scheduler at {redact(scheduler)}: {redact(error)}") from error
