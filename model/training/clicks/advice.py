"""What cross-validation tells the person who clicked."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from priorsam.model.run import ClassCheck, ClickRecord
from priorsam.model.scoring.metrics import scores_from
from priorsam.model.training.clicks.fitting import Fit
from priorsam.model.training.clicks.samples import Sample
from priorsam.pipeline.basics.tables import Part, Table, percent
from priorsam.pipeline.labels.points import spoken
from priorsam.pipeline.manifests.manifest import LandClass

DOUBT = 0.1  # A label is doubtful if it gets less than this share of the probability of another class
FEW, POOR = 15, 0.7  # labels of a class, and its accuracy
NAMED = 25


def checked_record(
    fit: Fit, samples: Sequence[Sample], classes: Sequence[LandClass], number: int, weights: str
) -> ClickRecord:
    by_label = defaultdict(list)
    for i, sample in enumerate(samples):
        by_label[sample.label].append(i)
    confusion, counts, doubts = np.zeros((len(classes),) * 2, int), np.zeros(len(classes), int), []
    for own in by_label.values():
        sample, probabilities = samples[own[0]], fit.held_out[own].mean(0)
        counts[sample.land] += 1
        if not np.isnan(probabilities).any():
            confusion[sample.land, likeliest := int(probabilities.argmax())] += 1
            if (odds := probabilities[sample.land] / probabilities[likeliest]) < DOUBT:
                ours, theirs = classes[sample.land].name, classes[likeliest].name
                doubts.append((odds, f"{_named(sample)} is '{ours}', and looks like '{theirs}'"))
    scores = scores_from(confusion, classes)
    return ClickRecord(
        round=number,
        weights=weights,
        regularisation=fit.regularisation,
        miou=scores.miou,
        loss=fit.loss,
        classes={
            name: ClassCheck(labels=count, accuracy=each.producers_accuracy)
            for (name, each), count in zip(scores.classes.items(), counts.tolist(), strict=True)
        },
        doubtful=tuple(text for _, text in sorted(doubts)),
    )


def _named(sample: Sample) -> str:
    return (
        spoken(sample.label)
        if len(sample.label) == 4
        else f"The shape at x {sample.column:.0f}, y {sample.row:.0f} of {sample.label[0]}"
    )


def advice(folder: Path, fit: ClickRecord) -> list[Part]:
    rows = [(name, each.labels, percent(each.accuracy)) for name, each in fit.classes.items()]
    parts: list[Part] = [
        Table(f"{folder}, round {fit.round}", ("class", "labels", "cross-validated accuracy"), rows),
        "This is not the map's accuracy, since the labels are no random sample of it. `priorsam sample` draws one.",
    ]
    if fit.doubtful:
        more = f"\n  and {len(fit.doubtful) - NAMED} more, in run.json" if fit.doubtful[NAMED:] else ""
        parts.append(
            "These may be mislabelled, or show ground that needs more clicks:\n  "
            + "\n  ".join(fit.doubtful[:NAMED])
            + more
        )
    if needy := [name for name, each in fit.classes.items() if each.labels < FEW or (each.accuracy or 0) < POOR]:
        parts.append(f"These classes need more clicks, spread over the ground: {', '.join(needy)}.")
    return parts
