"""Finding the classes in raster labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from priorsam.pipeline.basics.progress import Progress, log, track
from priorsam.pipeline.drafting.classes import DraftClasses
from priorsam.pipeline.drafting.words import VOID
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.labels import soft
from priorsam.pipeline.labels.codes import LabelRaster
from priorsam.pipeline.labels.legends import Entry, label_map_near, legend_of
from priorsam.pipeline.manifests.manifest import IGNORE, MAX_CLASSES

Key = tuple[str | None, str | None]
"""A colour, a value, or for a palette entry both."""


@dataclass
class _Found:
    pixels: Counter[Key] = field(default_factory=Counter)
    solid: Counter[Key] = field(default_factory=Counter)
    empty: set[Key] = field(default_factory=set)
    transparent: int = 0
    lossy: bool = False
    is_bytes: bool = True
    repeats: str | None = None
    """A file in which two entries that are used have one colour."""
    legend: dict[str, Entry] = field(default_factory=dict)


def raster_classes(files: Sequence[str], progress: Progress) -> DraftClasses:
    found = _survey(files, progress)
    _one_way_to_match(found)
    draft = DraftClasses(soft_edges=_drop_blends(found, files[0]))
    legend, pixels = label_map_near(files[0]) | found.legend, found.pixels

    def entry(key: Key) -> Entry | None:
        return found.legend.get(key[1] or "") or legend.get(key[0] or "") or legend.get(key[1] or "")

    def is_void(key: Key) -> bool:
        if named := entry(key):
            return bool(VOID.match(named.name)) or (key in found.empty and key[1] != "0")
        # 0 is tagged nodata in many files where it is a class.
        return (key in found.empty and (key[1] != "0" or bool(legend))) or (key[1] == "255" and _stands_apart(pixels))

    void = sorted(filter(is_void, pixels), key=_order)
    kept = sorted(pixels.keys() - set(void), key=_order)
    if len(kept) == 1 and void:  # one class on nothing: the nothing is the other class
        kept, void = (
            sorted([*kept, max(void, key=pixels.__getitem__)], key=_order),
            sorted(void, key=pixels.__getitem__)[:-1],
        )
    draft.ignore = [_number(value) if value else colour for colour, value in void]
    for key in kept:
        (colour, value), named = key, entry(key)
        share = f"{100 * pixels[key] / pixels.total():.2g}% of the pixels"
        draft.add(
            named.name if named else f"class_{value or str(colour)[1:]}",
            share if named else f"{share}. Name it, or move it to `ignore`",
            color=colour or (named.colour if named else None),
            value=_number(value) if value else None,
        )
    if len(kept) == 1 and found.transparent:
        draft.add_background("the transparent pixels")
    if void:
        log.info("The label %s is taken to mean no class. It is under `ignore`.", " and ".join(map(str, draft.ignore)))
    return draft


def _survey(files: Sequence[str], progress: Progress) -> _Found:
    found = _Found()
    for location in track(files, "Reading labels", len(files), progress):
        file = LabelRaster(location)
        census, raster = file.census(), file.raster
        if len(census.pixels) > MAX_CLASSES and census.solid.total() < 0.2 * census.pixels.total():
            raise PriorsamError(f"{raster.label} has {len(census.pixels):,} values and few even areas. Is it an image?")
        keys = {}
        for code, pixels in census.pixels.items():
            colour, value = file.mark(code)
            is_grey = not file.in_colour and raster.palette is None
            keys[code] = key = None if is_grey else colour, None if file.in_colour else value
            found.pixels[key] += pixels
            found.solid[key] += census.solid[code]
            found.empty |= {key} if file.is_empty(code) else set()
        if raster.palette is not None and len({colour for colour, _ in keys.values()}) < len(keys):
            found.repeats = raster.label
        found.transparent += census.transparent
        found.lossy |= raster.is_lossy
        found.is_bytes &= raster.dtype == np.uint8
        if (
            not file.in_colour
            and any(value not in found.legend for _, value in keys.values())
            and (found.legend or location == files[0])
        ):
            for value, entry in legend_of(raster).items():
                if found.legend.setdefault(value, entry).name != entry.name:
                    raise PriorsamError(
                        f"{raster.label} calls the value {value} '{entry.name}', and another file calls it "
                        f"'{found.legend[value].name}'. Give labels with one legend."
                    )
    return found


def _one_way_to_match(found: _Found) -> None:
    """Palette entries go by number where each number has one colour in all the files, and otherwise by colour."""
    colours, values = defaultdict(set), defaultdict(set)
    for colour, value in found.pixels:
        colours[value].add(colour)
        values[colour].add(value)
    by_colour = None in colours or any(len(each - {None}) > 1 for each in colours.values())
    by_colour |= not found.repeats and any(len(each) > 1 for colour, each in values.items() if colour)
    if by_colour and found.repeats:
        raise PriorsamError(
            f"{found.repeats} has two palette entries of the same colour, and other files number their colours "
            "differently. Save the labels with one palette."
        )

    def merged(key: Key) -> Key:
        colour, value = key
        if not by_colour:
            return next(iter(colours[value] - {None}), None), value
        return (colour, None) if colour or not found.is_bytes else ("#" + f"{int(str(value)):02x}" * 3, None)

    for counts in (found.pixels, found.solid):
        before = dict(counts)
        counts.clear()
        for key, count in before.items():
            counts[merged(key)] += count
    found.empty = set(map(merged, found.empty))


def _drop_blends(found: _Found, example: str) -> bool:
    """Keep only the colours that were painted, if the rest are what JPEG or a soft brush made of their edges."""
    if not found.is_bytes or len(found.pixels) < 3:
        return False
    keys = sorted(found.pixels, key=lambda key: (-found.solid[key], -found.pixels[key]))
    colours = np.array([list(bytes.fromhex(c[1:])) if c else [int(str(v))] * 3 for c, v in keys])
    pixels, solid = (np.array([counts[key] for key in keys]) for counts in (found.pixels, found.solid))
    is_painted = solid > 0.02 * pixels
    if found.lossy:
        is_painted[:], unexplained = False, np.ones(len(keys), bool)
        weights = solid if solid.sum() > 0.2 * pixels.sum() else pixels * (pixels > 0.01 * pixels.sum())
        while (left := weights * unexplained).max() > 2e-5 * pixels.sum() + 8:
            is_painted[best := left.argmax()] = True
            unexplained &= np.abs(colours - colours[best]).max(1) > soft.APART
    strays, values = ~is_painted, np.sort(colours[:, 0])
    # Thin classes in evenly spaced greys lie between their neighbours too.
    is_scale = np.ptp(np.diff(values)) <= 1 and len(values) < 20 and pixels[strays].sum() > 0.15 * pixels.sum()
    is_enough = found.lossy or (
        strays.sum() >= soft.MIN_BLENDS - 1 and not is_scale and pixels[strays].sum() < 0.5 * pixels.sum()
    )
    if is_enough and soft.are_blends(colours[strays], pixels[strays], colours[is_painted], found.lossy):
        log.info(
            "%d values in the labels are blends at the edges of classes, and go to the nearest class.", strays.sum()
        )
        found.pixels = Counter({key: found.pixels[key] for key, kept in zip(keys, is_painted, strict=True) if kept})
        return True
    if found.lossy:
        raise PriorsamError(
            f"Labels such as {example} are JPEGs whose classes cannot be told from its noise. Save them again as PNG."
        )
    return False


def _stands_apart(pixels: Counter[Key]) -> bool:
    """255 after small ids marks ignored pixels. After greys that are spread to be seen, it is the last of them."""
    values = sorted(float(value) for _, value in pixels if value and float(value) < IGNORE)
    return len(values) > 1 and IGNORE - values[-1] > 4 * float(np.diff(values).max()) and len(values) + 1 == len(pixels)


def _order(key: Key) -> tuple[float, str]:
    return float(key[1] or "inf"), key[0] or ""


def _number(value: str) -> int | float:
    return int(value) if value.lstrip("-").isdigit() else float(value)
