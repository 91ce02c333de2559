"""Which field of a vector layer holds the class."""

from collections.abc import Mapping

import numpy as np

from priorsam.pipeline.drafting.words import CLASS_FIELD, MEASURE, is_cover
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.manifest import MAX_CLASSES

Columns = Mapping[str, np.ndarray]
"""Each feature's values as text, which is empty where it has none."""


def sure_fields(columns: Columns) -> list[str]:
    """Those that are named like a class, or that hold the names of land covers."""
    groupings = _groupings(columns)
    named = [name for name in groupings if CLASS_FIELD.search(name) and not _is_codes(columns[name])]
    return named or [
        name
        for name, values in groupings.items()
        if CLASS_FIELD.search(name) or sum(map(is_cover, values)) > max(1, len(values) / 3)
    ]


def class_field(columns: Columns, layer: str, label: str) -> str | None:
    """None if all the features are one class, as the footprints in a layer of buildings are."""
    sure, groupings = sure_fields(columns), _groupings(columns)
    varying = [name for name in sure or groupings if len(groupings[name]) > 1]
    if not varying:
        return next((name for name in sure if not _is_codes(columns[name])), None)
    repeats = all(2 * len(groupings[name]) <= len(columns[name]) for name in varying)
    if len(varying) == 1 and (sure or (repeats and not is_cover(layer))):
        return varying[0]
    listed = " or ".join(f"'{name}' ({', '.join(groupings[name][:3])}, ...)" for name in varying[:5])
    raise PriorsamError(
        f"The class of each feature in {label} could be in {listed}. "
        "Say which with --label-field NAME, or give --label-field none if they are all one class."
    )


def _groupings(columns: Columns) -> dict[str, list[str]]:
    """The fields that sort the features into a few groups, and their values. Of two that group alike, the clearer."""
    found, partitions = {}, set()
    for name in sorted(columns, key=lambda name: (_is_codes(columns[name]), not CLASS_FIELD.search(name))):
        values, first, inverse = np.unique(columns[name], return_index=True, return_inverse=True)
        filled, partition = [str(value) for value in values if value], first[inverse].tobytes()
        is_named = bool(CLASS_FIELD.search(name))
        is_measure = MEASURE.search(name) or any("." in value and value[-1].isdigit() for value in filled)
        are_words = len(filled) <= 20 and not any(letter.isdigit() for value in filled for letter in value)
        is_few = 2 * len(filled) <= np.count_nonzero(columns[name] != "") or are_words
        if 0 < len(filled) < MAX_CLASSES and (is_named or (is_few and not is_measure)) and partition not in partitions:
            found[name] = filled
            partitions.add(partition)
    return found


def _is_codes(values: np.ndarray) -> bool:
    return all(value.lstrip("-").isdigit() for value in set(values.tolist()) - {""})
