"""Guessing which label file belongs to which image."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePosixPath


def pair_files(images: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    """By whichever reading of the names pairs the most. A name that fits two files pairs with neither."""
    readings = []
    for keys in (_paths, distinct_parts, _numbers):
        ours, theirs = _unique(keys(images), images), _unique(keys(labels), labels)
        readings.append({image: theirs[key] for key, image in ours.items() if key in theirs})
    return max(readings, key=len)


def distinct_parts(files: Sequence[str]) -> list[str]:
    """File names without the words that all of them begin or end with."""
    names = [re.findall(r"\d+|[^\W\d_]+|.", PurePosixPath(file).stem) for file in files]
    shortest = min(map(len, names))
    start = min(_shared_start(names), shortest - 1)
    end = min(_shared_start([name[::-1] for name in names]), shortest - 1 - start)
    return ["".join(name[start : len(name) - end]) for name in names]


def _shared_start(sequences: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def _paths(files: Sequence[str]) -> list[str]:
    shared = _shared_start([PurePosixPath(file).parent.parts for file in files])
    return ["/".join(PurePosixPath(file).with_suffix("").parts[shared:]).lower() for file in files]


def _numbers(files: Sequence[str]) -> list[str]:
    return [" ".join(str(int(number)) for number in re.findall(r"\d+", path)) for path in _paths(files)]


def _unique(keys: Sequence[str], files: Sequence[str]) -> dict[str, str]:
    counts = Counter(keys)
    return {key: file for key, file in zip(keys, files, strict=True) if key and counts[key] == 1}
