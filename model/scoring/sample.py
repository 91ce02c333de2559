"""A stratified random sample of a map's pixels, for a person to check, and reading it back."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from priorsam.flags import Location
from priorsam.model.scoring.estimates import Estimates, allocate, estimate
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.files import absolute, redact
from priorsam.pipeline.basics.progress import Progress, as_callback, log, silent
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.labels.legends import legend_of
from priorsam.pipeline.manifests.manifest import IGNORE, name_key
from priorsam.pipeline.outputs.legends import choice_style
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.outputs.vectors import check_vector_name, write_features
from priorsam.pipeline.rasters.imagery import Imagery
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.vectors.features import class_keys, features_on, stored
from priorsam.pipeline.vectors.layers import layers_of

BLOCK = 1024
MAX_POINTS = 1_000_000


@dataclass(frozen=True)
class _Strata:
    raster: Raster
    values: list[int]
    names: list[str]
    blocks: list[Window]
    areas: np.ndarray  # (blocks, classes)
    pixels: np.ndarray  # the same
    identity: str  # of the pixels and their place, so that a copy of the map is the map


@command
def sample(
    map: Location,
    out: Location,
    *,
    points: int = 300,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress | bool = silent,
) -> Path:
    """Write points with an empty `reference` field. They do not show the map's class, which would sway the checker."""
    raster = Raster(absolute(map))
    check_vector_name(Path(out), raster.grid)
    if not 0 < points <= MAX_POINTS or seed < 0:
        raise PriorsamError(f"--points is from 1 to {MAX_POINTS:,}, and --seed is not negative.")
    strata = _strata(raster, as_callback(progress))
    output = Output(out, Origin([map], strata.identity, "sample"), (strata.identity, points, seed), overwrite=overwrite)
    if points < (least := 2 * np.count_nonzero(areas := strata.areas.sum(0))):
        raise PriorsamError(f"Each class of {raster.label} needs two points. Give --points {least} or more.")
    rng, drawn = np.random.default_rng(seed), []
    wanted = np.minimum(allocate(areas, points), strata.pixels.sum(0))
    by_block = np.array([_by_block(rng, *each) for each in zip(wanted, strata.areas.T, strata.pixels.T, strict=True)]).T
    for window, counts in zip(strata.blocks, by_block, strict=True):
        for value, count in zip(strata.values, counts, strict=True):
            if count:
                weights = raster.grid.ground_areas(window)[own := raster.band(window) == value]
                chosen = rng.choice(np.argwhere(own), count, replace=False, p=weights / weights.sum())
                drawn += (chosen + window[:2]).tolist()
    pixels = rng.permutation(np.array(drawn, int))
    fields = {
        "point": np.arange(1, len(pixels) + 1),
        "reference": np.full(len(pixels), None, object),
        "drawn_from": np.array([f"{strata.identity} {len(pixels)} {row} {column}" for row, column in pixels], object),
    }
    if not output.done:
        batch = shapely.points(pixels[:, ::-1] + 0.5), fields
        write_features(output, [batch], raster.grid, "Point", choice_style("reference", strata.names))
    log.info("Give each of the %d points its true class in `reference`: %s.", len(pixels), ", ".join(strata.names))
    return output.path


def _by_block(rng: np.random.Generator, count: int, areas: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """A class's points, dealt to the blocks by area. None gets more than it has pixels."""
    dealt = np.zeros_like(pixels)
    while left := count - dealt.sum():
        room = areas * (dealt < pixels)
        dealt = np.minimum(dealt + rng.multinomial(left, room / room.sum()), pixels)
    return dealt


def score_sample(location: str, checked: str, progress: Progress) -> Estimates:
    raster, label = Raster(location), redact(checked)
    layer = next(
        (name for name in layers_of(checked) if "drawn_from" in stored(checked, name, max_features=1).fields), None
    )
    if layer is None or "reference" not in (whole := stored(checked, layer)).fields:
        raise PriorsamError(
            f"{label} is no sample from `priorsam sample`, so it gives no intervals. "
            "To score on other labels, draft a manifest of them with `priorsam data init`."
        )
    strata, drawn = _strata(raster, progress), [text.split() for text in class_keys(whole.fields["drawn_from"])]
    if added := [number for number, words in zip(whole.numbers, drawn, strict=True) if len(words) != 4]:
        raise PriorsamError(
            f"{label}: feature {added[0]} was not drawn at random, and would bias the estimates. Delete it."
        )
    if any(words[0] != strata.identity for words in drawn):
        raise PriorsamError(
            f"{label} was drawn from another map, or {raster.label} has changed since. Draw a sample from this one."
        )
    answers = class_keys(whole.fields["reference"])
    if empty := [number for number, answer in zip(whole.numbers, answers, strict=True) if not answer]:
        raise PriorsamError(
            f"{label} is not filled in: {len(empty)} of {len(answers)} points have an empty `reference`, "
            f"such as feature {empty[0]}."
        )
    known = {str(value): i for i, value in enumerate(strata.values)} | {
        name_key(n): i for i, n in enumerate(strata.names)
    }
    near = features_on(checked, layer, Imagery(raster, nodata=False))
    places = dict(
        zip(near.numbers.tolist(), shapely.get_coordinates(shapely.centroid(near.shapes))[:, ::-1], strict=True)
    )
    counts, seen = np.zeros((len(strata.names),) * 2, np.int64), set()
    for number, (*_, row, column), answer in zip(whole.numbers.tolist(), drawn, answers, strict=True):
        pixel = int(row), int(column)
        if name_key(answer) not in known:
            raise PriorsamError(
                f"{label}: feature {number} has '{answer}', which is none of {', '.join(strata.names)}."
            )
        if pixel in seen or np.abs(places.get(number, np.inf) - np.add(pixel, 0.5)).max() > 1:
            raise PriorsamError(
                f"{label}: feature {number} was moved or copied, and would bias the estimates. Delete it."
            )
        seen.add(pixel)
        counts[strata.values.index(raster.band(Window(*pixel, 1, 1)).item()), known[name_key(answer)]] += 1
    if (few := counts.sum(1) < np.minimum(strata.pixels.sum(0), 2)).any():
        raise PriorsamError(
            f"{label} has under two points where the map says '{strata.names[few.argmax()]}'. Draw a new sample."
        )
    if deleted := int(drawn[0][1]) - len(drawn):
        log.warning("%d points were deleted. The estimates hold only if those were no harder than the rest.", deleted)
    return estimate(counts, strata.areas.sum(0), strata.names, raster.grid.area_unit)


def _strata(raster: Raster, progress: Progress) -> _Strata:
    if raster.dtype != np.uint8 or len(raster.tags) != 1:
        raise PriorsamError(f"{raster.label} is no map of classes, which has one 8-bit band.")
    nodata, grid = IGNORE if raster.nodata is None else int(raster.nodata), raster.grid
    checksum, blocks, sums = hashlib.sha256(repr([grid.shape, grid.transform[:6]]).encode()), [], []
    for window, classes in raster.blocks(BLOCK, nodata):
        progress("Reading the map", window.top, grid.shape[0])
        checksum.update(repr(window).encode() + classes.tobytes())
        blocks.append(window)
        sums.append(
            [np.bincount(classes.ravel(), weights, 256) for weights in (grid.ground_areas(window).ravel(), None)]
        )
    progress("Reading the map", grid.shape[0], grid.shape[0])
    if not blocks:
        raise PriorsamError(f"{raster.label} is all nodata.")
    (areas, pixels), legend = np.stack(sums, 1), legend_of(raster)
    values = [value for value in range(256) if value != nodata and (str(value) in legend or pixels[:, value].any())]
    names = [legend[str(value)].name if str(value) in legend else str(value) for value in values]
    return _Strata(
        raster, values, names, blocks, areas[:, values], pixels[:, values].astype(int), checksum.hexdigest()[:16]
    )
