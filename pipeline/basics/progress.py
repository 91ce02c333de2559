"""How long work reports itself. The library never prints: it calls back, and logs notes to `priorsam`."""

import logging
from collections.abc import Callable, Iterable, Iterator

Progress = Callable[[str, int, int], None]
"""Called with the stage's name, the items done and their total."""

log = logging.getLogger("priorsam")


def silent(stage: str, done: int, total: int) -> None:
    """The default `Progress`."""


def as_callback(progress: Progress | bool) -> Progress:
    """True draws a bar for each stage, in a terminal or a notebook."""
    if not isinstance(progress, bool):
        return progress
    from tqdm import tqdm

    bars: dict[str, tqdm] = {}

    def draw(stage: str, done: int, total: int) -> None:
        if stage not in bars:
            bars[stage] = tqdm(desc=stage, total=total, initial=done, leave=False, disable=not progress, position=0)
        bars[stage].update(done - bars[stage].n)
        if done >= total:
            bars.pop(stage).close()

    return draw


def track[T](items: Iterable[T], stage: str, total: int, progress: Progress) -> Iterator[T]:
    progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)
