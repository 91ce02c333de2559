"""Progress and notes, on stderr: a live bar on a terminal, and a plain line now and then in a batch log."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from priorsam.pipeline.basics.progress import Progress, log
from priorsam.pipeline.basics.tables import Table, duration

if TYPE_CHECKING:  # rich is imported where it is used, since it would be a fifth of the time of `--help`
    from rich.console import Console

LOG_SECONDS = 30


def console(stderr: bool = False) -> "Console":
    """Names of files and classes are the user's text, so nothing in them is markup."""
    from rich.console import Console

    plain = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=10_000 if plain else None)


def show(result: Any, as_json: bool = False) -> None:
    """A function's result, on stdout."""
    from dataclasses import asdict

    if as_json:
        print(json.dumps(asdict(result), indent=1, default=str))
    for part in () if as_json else result.parts():
        if isinstance(part, Table):
            _print_table(part)
        else:
            print(part)


def _print_table(table: Table) -> None:
    from rich import table as tables

    drawn = tables.Table(box=None, pad_edge=False)
    for i, name in enumerate(table.header):
        drawn.add_column(name, justify="right" if i else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(str, row))
    print(table.title)
    console().print(drawn)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)  # looked up each time, as a live bar redirects it


class _Stage:
    def __init__(self, done: int) -> None:
        self.first = done
        self.started = self.shown = time.monotonic()

    def pace(self, done: int, total: int) -> str:
        if done == self.first:
            return f"{done:,}/{total:,}"
        seconds = (time.monotonic() - self.started) / (done - self.first)
        rate = f"{seconds:.1f} s each" if seconds >= 1 else f"{1 / max(seconds, 1e-9):,.1f}/s"
        return f"{done:,}/{total:,}, {rate}, {duration(seconds * (total - done))} left"


@contextmanager
def reporting() -> Iterator[Progress]:
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[pace]}"),
    )
    display = bars.Progress(
        *columns, console=console(stderr=True), transient=True, redirect_stdout=False, disable=not sys.stderr.isatty()
    )
    stages: dict[str, tuple[_Stage, bars.TaskID]] = {}

    def progress(name: str, done: int, total: int) -> None:
        if name not in stages:
            stages[name] = _Stage(done), display.add_task(name, pace="")
        stage, task = stages[name]
        display.update(task, completed=done, total=total, pace=stage.pace(done, total))
        if display.disable and time.monotonic() - stage.shown > LOG_SECONDS:
            stage.shown = time.monotonic()
            log.info("%s: %s", name, stage.pace(done, total))
        if done >= total:
            display.remove_task(stages.pop(name)[1])

    notes = _Notes()
    log.addHandler(notes)
    log.setLevel(logging.INFO)
    log.propagate = False
    if not display.disable:
        display.start()
    try:
        yield progress
    finally:
        if not display.disable:
            display.stop()
        log.removeHandler(notes)
        log.propagate = True
