"""Starting local Dask workers, or joining a cluster."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from priorsam.flags import Cluster
from priorsam.pipeline.basics.files import redact
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.tasks.pools import THREADS

CONNECT_SECONDS = 30
# A terminal sends Ctrl-C to the workers too, but stopping them is the driver's job.
_PRELOAD = """
import signal
from priorsam.pipeline.basics.guest import keep_freed_memory

signal.signal(signal.SIGINT, signal.SIG_IGN)
keep_freed_memory()
"""


def usable_cores() -> int:
    """Those of this job, which a batch system may have limited."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[:count] if names else [str(index) for index in range(count)]


def worker_environments(count: int, gpus: list[str]) -> list[dict[str, str]]:
    """One GPU for each worker, in turn, and an equal share of the cores."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, usable_cores() // count)))
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}) for i in range(count)]


@contextmanager
def start_local(count: int, gpus: list[str]) -> Iterator[Any]:
    import dask
    from distributed import Client, Nanny, Scheduler, SpecCluster

    loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    # Dask's automatic memory limit would kill a ViT-H worker on a node with many cores.
    options = {**loopback, "nthreads": THREADS if gpus else 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    options["preload"] = [_PRELOAD]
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


def connect(scheduler: str | Cluster) -> Any:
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
