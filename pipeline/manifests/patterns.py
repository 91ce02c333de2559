"""Finding a manifest's files, and pairing images with labels by the parts of their names."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import PurePosixPath, PureWindowsPath

from priorsam.pipeline.basics.files import absolute, exists, is_remote, walk
from priorsam.pipeline.manifests.manifest import LAYER, tidy_path
from priorsam.pipeline.rasters.stacks import LIST

Fields = dict[str, str]
_TOKEN = re.compile(r"(\{[^\W\d]\w*\}|\*\*/?|\*)")


class Finder:
    """Matches patterns below one root. Each folder is listed once, however many patterns need it."""

    def __init__(self, root: str, layers: Sequence[str] = ()) -> None:
        self.root, self.layers = root, layers
        self.seen: set[str] = set()
        """Every file that a label's pattern has matched, with or without an image."""
        self._listings: dict[tuple[str, int | None], list[str]] = {}

    def images(
        self, patterns: Sequence[str], only: Mapping[str, Sequence[object]]
    ) -> tuple[list[tuple[str, Fields]], list[str]]:
        """Every match with its fields, and the paths that `only` lists in vain.

        A later pattern supplies only what the earlier ones did not.
        """
        allowed = {
            name: dict.fromkeys(unicodedata.normalize("NFC", str(value)) for value in only[name]) for name in only
        }
        found: list[tuple[str, Fields]] = []
        for pattern in patterns:
            supplied = {tuple(sorted(fields.items())) for _, fields in found}
            for location, fields in self._matches(pattern, allowed):
                if (
                    all(fields[name] in allowed[name] for name in allowed)
                    and tuple(sorted(fields.items())) not in supplied
                ):
                    found.append((location, fields))
        present = {tuple(fields[name] for name in allowed) for _, fields in found}
        absent = (values for values in itertools.product(*allowed.values()) if values not in present)
        return found, [fill(tidy_path(patterns[0]), dict(zip(allowed, values, strict=True))) for values in absent]

    def partners(self, patterns: Sequence[str], images: Sequence[Fields]) -> list[list[str]]:
        """For each image, the files that the first fruitful pattern matches with the same fields."""
        partners: list[list[str]] = [[] for _ in images]
        for pattern in patterns:
            by_layer = self.layers and LAYER in pattern and not any("layer" in fields for fields in images[:1])
            matches = list(
                dict(
                    self._matches(pattern, {"layer": self.layers} if by_layer else {}, by_layer=bool(by_layer))
                ).items()
            )
            self.seen.update(location for location, _ in matches)
            indexes: dict[tuple[str, ...], dict[tuple[str, ...], list[str]]] = {}
            for files, fields in zip(partners, images, strict=True):
                if files or not matches:
                    continue
                shared = tuple(name for name in fields if name in matches[0][1])
                if shared not in indexes:
                    indexes[shared] = defaultdict(list)
                    for location, theirs in matches:
                        indexes[shared][tuple(theirs[name] for name in shared)].append(location)
                files += indexes[shared].get(tuple(fields[name] for name in shared), [])
        return partners

    def locate(self, path: str) -> str:
        is_absolute = is_remote(path) or path.startswith("/") or PureWindowsPath(path).is_absolute()
        return absolute(path if is_absolute else f"{self.root}/{path}".removesuffix("/."))

    def _matches(
        self, pattern: str, only: Mapping[str, Collection[str]], by_layer: bool = False
    ) -> Iterator[tuple[str, Fields]]:
        """A list of bands stays in the location, and so does {layer}: each stands for several files."""
        # A file's own name comes first, whatever it holds.
        if literal := next(filter(exists, map(self.locate, dict.fromkeys((pattern, tidy_path(pattern))))), None):
            yield literal, {}
            return
        pattern, kept = tidy_path(pattern), {"layer": LAYER} if by_layer else {}
        if listed := LIST.search(pattern):
            pattern, kept = pattern.replace(listed[0], "{_bands}"), kept | {"_bands": listed[0]}
            only = {**only, "_bands": listed[1].split(",")[:1]}
        token = _TOKEN.search(pattern)
        cut = pattern.rfind("/", 0, token.start() if token else None) + 1
        folder, rest = self.locate(pattern[:cut] or "."), pattern[cut:]
        listing = (folder, None if "**" in rest else rest.count("/") + 1)
        if listing not in self._listings:
            self._listings[listing] = sorted(filter(is_visible, walk(*listing)))
        expression = _expression(rest, only)
        for path in self._listings[listing]:
            if match := expression.fullmatch(unicodedata.normalize("NFC", path)):
                for name, text in kept.items():
                    start, end = match.span(name)
                    path = (
                        match.string[:start]
                        + text
                        + match.string[end:].replace(match[name], text, rest.count(f"{{{name}}}") - 1)
                    )
                yield (
                    f"{folder}/{path}",
                    {name: value for name, value in match.groupdict("").items() if name not in kept},
                )


def is_visible(path: str) -> bool:
    """False for hidden files, and for the shadows that macOS leaves in archives."""
    return not any(part.startswith((".", "__MACOSX")) for part in path.split("/"))


def fill(pattern: str, fields: Fields) -> str:
    return re.sub(r"\{(\w+)\}", lambda field: fields.get(field[1], field[0]), pattern)


def _expression(pattern: str, only: Mapping[str, Collection[str]]) -> re.Pattern[str]:
    pattern = unicodedata.normalize("NFC", pattern)
    suffix = "" if _TOKEN.search(PurePosixPath(pattern).suffix) else PurePosixPath(pattern).suffix
    tokens = _TOKEN.split(pattern.removesuffix(suffix))
    # With no {fields} to pair by, wildcards pair with wildcards, counted from the file's name backwards.
    pair_by_wildcards = not any(token.startswith("{") and token not in (LAYER, "{_bands}") for token in tokens[1::2])
    parts = []
    for i, token in enumerate(tokens):
        if i % 2 == 0:
            parts.append(re.escape(token))
        elif token.startswith("{"):
            name = token[1:-1]
            # Listed values settle where one field ends and the next begins. A long list would be slow to try.
            choices = "|".join(map(re.escape, only[name])) if 0 < len(only.get(name, ())) <= 200 else "[^/]+?"
            parts.append(f"(?P={name})" if token in tokens[:i] else f"(?P<{name}>{choices})")
        else:
            kind, anything = {"*": ("name", "[^/]*"), "**": ("rest", ".*"), "**/": ("folders", "(?:.*/)?")}[token]
            parts.append(f"(?P<_{kind}{tokens[i:].count(token)}>{anything})" if pair_by_wildcards else anything)
    return re.compile("".join(parts) + f"(?i:{re.escape(suffix)})")
