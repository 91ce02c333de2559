"""The entry point: the command tree, and how a command ends."""

import gc
import io
import os
import signal
import sys
from types import FrameType

from typer import Typer

from priorsam.cli import data, demo, mapping, priors, scoring, training
from priorsam.pipeline.basics.files import full_disk, redact
from priorsam.pipeline.basics.guest import keep_freed_memory
from priorsam.pipeline.errors import PriorsamError

app = Typer(
    help="Land-cover maps from aerial imagery, with Segment Anything priors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
app.add_typer(demo.app)
app.add_typer(training.app)
app.add_typer(mapping.app)
app.add_typer(scoring.app)
app.add_typer(data.app, name="data")
app.add_typer(priors.app, name="priors")
app.add_typer(training.weights, name="weights")


def main() -> None:
    _make_the_process_ours()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a batch job's locale may not hold every class name
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        app()
    except Exception as error:
        if full := full_disk(error):
            name = f" {redact(full.filename)}" if full.filename else ""
            sys.exit(f"Error: Cannot write{name}: {full.strerror}. Free some disk space, then run the same command.")
        if isinstance(error, PriorsamError | OSError):
            sys.exit(f"Error: {redact(error)}")
        raise


def _make_the_process_ours() -> None:
    keep_freed_memory()
    # Importing torch makes a host of objects that never die. Searching them for garbage as they load is wasted.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # it would read every installed package's metadata
    # When a GIS takes a core, torch's threads would spend their turns waiting for each other.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second signal does not wait for clean-up
    print("\nStopped. Finished work is kept: run the same command to continue.", file=sys.stderr, flush=True)
    sys.exit(128 + number)
