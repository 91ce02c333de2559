"""Runs side by side."""

import csv
import json
from dataclasses import dataclass
from typing import Any

from priorsam.flags import Location
from priorsam.model.run import Run
from priorsam.model.scoring.report import SCORES
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.tables import Part, Shown, Table, percent
from priorsam.pipeline.errors import PriorsamError


@dataclass(frozen=True)
class Comparison(Shown):
    runs: list[str]
    settings: dict[str, list[Any]]
    """Those that differ, with each run's value."""
    scores: dict[str, list[float | None]]
    """Those of training and of every saved evaluation. None where a run has none for its present weights."""

    def parts(self) -> list[Part]:
        scores = [(name, *map(percent, row)) for name, row in self.scores.items()]
        settings = [(name, *("-" if value is None else value for value in row)) for name, row in self.settings.items()]
        return [
            Table("Scores", ("", *self.runs), scores),
            Table("Settings that differ", ("", *self.runs), settings) if settings else "The settings are the same.",
        ]


@command
def compare(*runs: Location) -> Comparison:
    """Put runs side by side: their saved scores, and the settings in which they differ."""
    if not runs:
        raise PriorsamError("Name the runs to compare.")
    opened = list(map(Run.open, runs))
    settings = _by_key([run.record.facts() for run in opened])
    differing = {key: row for key, row in settings.items() if any(value != row[0] for value in row)}
    return Comparison(list(map(str, runs)), differing, _by_key(list(map(_scores, opened))))


def _by_key(columns: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [column.get(key) for column in columns] for each in columns for key in each}


def _scores(run: Run) -> dict[str, float | None]:
    scores: dict[str, float | None] = {}
    if (table := run.folder / "metrics.csv").exists():
        with table.open() as file:
            scores["best validation mIoU"] = max((float(row["val_miou"]) for row in csv.DictReader(file)), default=None)
    for path in sorted(run.folder.glob(f"evaluation/*/{SCORES}")):
        saved = json.loads(path.read_bytes())
        if saved["weights"] == run.weights().identity:
            name = (
                path.parent.name
                + " with TTA" * saved["tta"]
                + " without priors" * (saved["priors"] < bool(run.record.priors))
            )
            scores |= {f"{name}: {title}": saved[title.lower()] for title in ("mIoU", "mF1", "OA", "BF1")}
            scores |= {f"{name}: IoU of {land}": each["iou"] for land, each in saved["classes"].items()}
    return scores
