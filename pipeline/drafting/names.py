"""Pairing files by their paths: two belong together when they differ only in what all of one side share."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_

from priorsam.pipeline.manifests.manifest import LAYER
from priorsam.pipeline.rasters.stacks import LIST

_WORD = re.compile(r"\d+|[^\W\d_]+")
Key = tuple[str, ...]


def pair_files(images: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    """Each image's label. A path that fits two files pairs with neither."""
    pairs: dict[str, str] = {}
    # Equal paths first, which a stray file cannot spoil.
    for shared in (Counter[str](), _shared(images) | _shared(labels)):
        ours, theirs = ([_without(words, shared) for words in _words(files)] for files in (images, labels))
        by_key, taken = _unique(theirs, labels), set(pairs.values())
        found = {image: by_key[key] for key, image in _unique(ours, images).items() if key in by_key}
        pairs = {image: label for image, label in found.items() if label not in taken} | pairs
    return pairs


def pair_layers(images: Sequence[str], labels: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """For labels with a file for each class: each image's path with `LAYER` in it, and the classes' parts of it."""
    shared = _shared(images) | _shared(labels)
    by_key = _unique([_without(words, shared) for words in _words(images)], images)
    root = len(_root(labels))
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for label in labels:
        for template, layer in _readings(label, root):
            if image := by_key.get(_without(_words_of(template[root:].replace(LAYER, "/")), shared)):
                found[image][template].add(layer)
    chosen = {
        image: max(each, key=lambda template: (len(each[template]), len(template))) for image, each in found.items()
    }
    layers = sorted({layer for image, template in chosen.items() for layer in found[image][template]})
    return (chosen, layers) if len(layers) > 1 else ({}, [])


def words_of_names(files: Sequence[str]) -> list[set[str]]:
    return [set(words) for words in _words(files)]


def _readings(label: str, root: int) -> Iterator[tuple[str, str]]:
    """Each way of taking a few neighbouring words of the path for the class."""
    words = list(_WORD.finditer(label, root, label.rfind(".")))
    for i, first in enumerate(words):
        for last in words[i : i + 4] if first[0].isalpha() else ():
            if "/" not in (layer := label[first.start() : last.end()]):
                yield label[: first.start()] + LAYER + label[last.end() :].replace(layer, LAYER), layer


def _shared(files: Sequence[str]) -> Counter[str]:
    return reduce(and_, map(Counter, _words(files)))


def _without(words: Key, shared: Counter[str]) -> Key:
    kept = list(words)
    for word in (Counter(words) & shared).elements():
        kept.remove(word)
    return tuple(kept)


def _words(files: Sequence[str]) -> list[Key]:
    root = len(_root(files))
    return [_words_of(file[root:]) for file in files]


def _words_of(path: str) -> Key:
    text = unicodedata.normalize("NFC", LIST.sub("", path).rpartition(".")[0]).casefold()
    return tuple(str(int(word)) if word.isdecimal() else word for word in _WORD.findall(text))


def _root(files: Sequence[str]) -> str:
    first, last = min(files), max(files)
    same = next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return first[: first.rfind("/", 0, same) + 1]


def _unique(keys: Sequence[Key], files: Sequence[str]) -> dict[Key, str]:
    counts = Counter(keys)
    return {key: file for key, file in zip(keys, files, strict=True) if counts[key] == 1}
