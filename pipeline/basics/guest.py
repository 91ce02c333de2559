"""Manners towards the program that calls us: a function leaves the process as it found it."""

import ctypes
import logging
import os
import platform
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_BLOCK, _GAP = 2**24, 3 * 2**28  # bytes
_here = threading.local()


@contextmanager
def visit() -> Iterator[None]:
    """Undoes what we, and the libraries that we use, change in the environment, in logging and in random state."""
    if hasattr(_here, "undo"):
        yield
        return
    with ExitStack() as _here.undo:
        on_leaving(lambda: delattr(_here, "undo"))
        environment, state, root = dict(os.environ), random.getstate(), logging.getLogger()
        handlers = list(root.handlers)
        on_leaving(lambda: _restore_environment(environment))
        on_leaving(lambda: random.setstate(state))
        on_leaving(lambda: setattr(root, "handlers", handlers))
        if torch := sys.modules.get("torch"):
            _here.undo.enter_context(torch.random.fork_rng(None if torch.cuda.is_initialized() else []))
        yield


def on_leaving(undo: Callable[[], object]) -> None:
    """Outside a visit, as in a worker, the change stays."""
    if hasattr(_here, "undo"):
        _here.undo.callback(undo)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


def keep_freed_memory() -> None:
    """Stop glibc returning each large tensor to the kernel. It cannot be undone, so it is for our own processes."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, top_pad, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -2, -3
        if mallopt(mmap_threshold, 2**28):
            mallopt(trim_threshold, 2**30)
            mallopt(top_pad, 2**26)  # other threads, such as a Dask worker's, have heaps of this size


@contextmanager
def reusing_memory() -> Iterator[None]:
    """The same gain for a while, with no setting changed.

    glibc returns memory only from the top of its heap, and fills a gap in the heap before it maps more. So this holds
    one block above a large gap, whose pages cost nothing until they are used.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.free(libc.malloc(2 * _BLOCK - 2**16))  # glibc maps blocks of their own until it has seen a larger one freed
    *gap, top = sorted(libc.malloc(_BLOCK) or 0 for _ in range(_GAP // _BLOCK))
    for block in gap:
        libc.free(block)
    try:
        yield
    finally:
        libc.free(top)
