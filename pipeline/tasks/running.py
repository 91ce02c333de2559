"""Keeping a pool busy, through a bounded window of tasks so that memory does not grow with the job."""

import queue
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from priorsam.pipeline.basics.files import full_disk, redact
from priorsam.pipeline.basics.progress import Progress, log
from priorsam.pipeline.errors import PriorsamError, Stopped
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.tasks.pools import Call, Engine, Pool

ATTEMPTS = 3


@dataclass
class Task[Owner]:
    call: Call
    owner: Owner
    scene: str
    window: Window
    attempts: int = 0


def run_tasks[Owner](
    tasks: Iterator[Task[Owner]], total: int, pool: Pool, stage: str, unit: str, progress: Progress
) -> Iterator[tuple[Owner, Engine | None]]:
    """Yields as each task succeeds. Those that keep failing are named, and are an error once the rest are done."""
    finished: queue.SimpleQueue[tuple[Task[Owner], Any]] = queue.SimpleQueue()
    running: dict[int, Any] = {}  # Dask cancels a future that nothing refers to
    done = failed = 0

    def start(task: Task[Owner]) -> None:
        task.attempts += 1
        running[id(task)] = pool.submit(task.call)
        running[id(task)].add_done_callback(lambda future: finished.put((task, future)))

    progress(stage, 0, total)
    while done + failed < total:
        capacity = pool.capacity()
        while len(running) < capacity and (task := next(tasks, None)):
            start(task)
        try:
            task, future = finished.get(timeout=1)
        except queue.Empty:
            continue
        del running[id(task)]
        try:
            engine = pool.outcome(future)
        except Exception as error:
            if isinstance(error, Stopped) or full_disk(error):
                raise
            if task.attempts < ATTEMPTS:
                start(task)
                continue
            failed += 1
            top, left, height, width = task.window
            cause = redact(error) or repr(error)
            log.error("'%s', x %d, y %d, %d x %d px: %s", task.scene, left, top, width, height, cause)
        else:
            done += 1
            yield task.owner, engine
        progress(stage, done + failed, total)
    if failed:
        raise PriorsamError(
            f"{failed} of {total} {unit} failed {ATTEMPTS} times. The rest are kept: "
            "run the command again to retry them."
        )
