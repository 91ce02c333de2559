"""How long work reports itself. The library never prints: it calls back, and logs notes to `priorsam`."""

import logging
from collections.abc import Callable, Iterable, Iterator

Progress = Callable[[str, int, int], None]
"""Called with the stage's name, the items done and their total."""

log = logging.getLogger("priorsam")


def silent(stage: str, done: int, total: int) -> None:
    """The default `Progress`."""


def track[T](items: Iterable[T], stage: str, total: int, progress: Progress) -> Iterator[T]:
    progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)
