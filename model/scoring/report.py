"""An evaluation's folder: its JSON, its pictures, and one page that holds them all."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from html import escape
from importlib import resources
from pathlib import Path

import numpy as np

from priorsam.model.scoring.figures import Extremes, draw_confusion
from priorsam.model.scoring.tally import Evaluation
from priorsam.pipeline.basics.tables import Part, Picture, Table, to_html
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.outputs.pictures import claim_picture
from priorsam.pipeline.outputs.texts import JsonOutput

SCORES = "scores.json"
_MEANINGS = (
    "User's accuracy is the share of what the map calls a class that truly is. Producer's accuracy is the share of a "
    "class that the map finds. OA is the share of all labelled pixels that are right, and BF1 the F1 of boundaries."
)


class Report:
    """Claims its files before the work."""

    def __init__(self, folder: Path, origin: Origin, overwrite: bool) -> None:
        self.pictures = {
            name: claim_picture(folder / f"{name}.png", origin, overwrite) for name in ("confusion", "best", "worst")
        }
        self.scores = JsonOutput(folder / SCORES, origin, overwrite=overwrite)
        self.page = Output(folder / "report.html", origin, overwrite=overwrite)

    def write(self, result: Evaluation, extremes: Extremes, made_from: Sequence[Part]) -> Evaluation:
        draw_confusion(self.pictures["confusion"], np.array(result.confusion), extremes.classes)
        for end in ("best", "worst"):
            extremes.draw(self.pictures[end], end)
        shown = {name: Picture.read(output.path) for name, output in self.pictures.items()}
        counts = [(name, *(f"{n:,}" for n in row)) for name, row in zip(result.classes, result.confusion, strict=True)]
        matrix = Table("Pixels. Rows are true classes, and columns the map's", ("", *result.classes), counts)
        sections: dict[str, Sequence[Part]] = {
            "Scores": [*result.parts(), _MEANINGS],
            "Confusion matrix": [shown["confusion"], matrix],
            "The best ground": [shown["best"]],
            "The worst ground": [shown["worst"]],
            "How the maps were made": made_from,
        }
        with self.page.writing() as partial:
            partial.write_bytes(_page(f"Accuracy on {result.manifest}", sections, self.page).encode(errors="replace"))
        result = replace(result, report=str(self.page.path))
        self.scores.write(json.dumps(asdict(result), indent=1))
        return result


def _page(title: str, sections: Mapping[str, Sequence[Part]], output: Output) -> str:
    style = (resources.files("priorsam.model.scoring") / "report.css").read_text(encoding="utf-8")
    body = "".join(f"<section><h2>{name}</h2>\n{to_html(parts)}\n</section>\n" for name, parts in sections.items())
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta name="generator" content="{output.stamp}">\n'
        f'<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{escape(title)}</title>\n<style>{style}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{body}</body></html>\n"
    )
