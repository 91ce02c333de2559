"""Where tasks run: in this thread, in a few threads, or on Dask's workers."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.errors import PriorsamError

THREADS = 4  # while one has the GPU, the others read and write

Engine = tuple[str, str]
"""A device and a precision."""
Call = Callable[[], Engine | None]
"""Writes its own result, and may be made twice. It returns what it ran on, or None if it found its work done."""


class Pool(Protocol):
    def submit(self, call: Call) -> Any:
        """A future of its result."""

    def outcome(self, future: Any) -> Engine | None:
        """What a finished future returned or raised. Never waits."""
        return future.result()

    def capacity(self) -> int:
        """How many tasks to keep in flight. Raises if none can ever run again."""


class Inline(Pool):
    """On a CPU there is nothing to overlap, and the main thread answers Ctrl-C at once."""

    def submit(self, call: Call) -> Future:
        future: Future = Future()
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        return future

    def capacity(self) -> int:
        return 1


@dataclass
class Threads(Pool):
    executor: ThreadPoolExecutor

    def submit(self, call: Call) -> Future:
        return self.executor.submit(call)

    def capacity(self) -> int:
        return 2 * THREADS


class DaskPool(Pool):
    def __init__(self, client: Any, wait: float) -> None:
        self.client, self.wait = client, wait
        self.engine: Engine | None = None
        self.threads, self.asked, self.last_worker = 0, float("-inf"), time.monotonic()

    def submit(self, call: Call) -> Any:
        with self._connected():
            # Fetching a result is a round trip, and waits forever if the last worker has just died. So results are
            # fetched in the background, and only until one has named the device.
            if self.engine is None:
                return self.client.get_executor(pure=False).submit(call)
            return self.client.submit(call, pure=False)

    def outcome(self, future: Any) -> Engine | None:
        if isinstance(future, Future) or future.status in ("error", "cancelled"):
            engine = future.result()
            if engine and self.engine is None:
                self.engine = engine
                log.info("Workers run on %s in %s.", *engine)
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
                    f"The cluster has had no workers for {self.wait:g} s. Finished work is kept: "
                    "start workers and run the command again, with a longer --wait if they queue."
                )
        return 4 * self.threads + 4

    @contextmanager
    def _connected(self) -> Iterator[None]:
        lost = PriorsamError("Lost the scheduler. Finished work is kept: run the command again.")
        if self.client.status != "running":
            raise lost
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) or self.client.status != "running":
                raise lost from error
            raise
