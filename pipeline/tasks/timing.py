"""What a job will take, from timing a little of it."""

import time
from collections.abc import Callable, Iterable

ENOUGH_SECONDS = 3


def seconds_for(loading: Callable[[], object], samples: Iterable[Callable[[], float]], total: float) -> float:
    """Each sample does some real work, and returns how much of the `total` that was."""
    start = time.perf_counter()
    loading()
    loaded, timed = time.perf_counter(), []
    for sample in samples:
        before = time.perf_counter()
        timed.append((sample(), time.perf_counter() - before))
        if time.perf_counter() - loaded > ENOUGH_SECONDS:
            break
    if not timed:
        return loaded - start
    (first, slow), *rest = timed  # the first also loads kernels
    work, seconds = map(sum, zip(*(rest or timed), strict=True))
    return loaded - start + slow + (total - first) * seconds / max(work, 1e-9)
