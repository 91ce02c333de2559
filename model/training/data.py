"""From a manifest to checked, staged datasets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from priorsam.flags import Location
from priorsam.model.run import ImageryRecord, PriorRecord
from priorsam.model.settings import TrainSettings
from priorsam.model.training.cells import Cell, Place, cells_of, hold_out, keep_fraction, twins_among
from priorsam.model.training.crops import CropReader, TrainingCrops, ValidationCrops
from priorsam.model.training.staging import StagedScene, stage
from priorsam.pipeline.basics.files import cache_folder, redact
from priorsam.pipeline.basics.progress import Progress, log, silent, track
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.manifests.manifest import LandClass, Manifest
from priorsam.pipeline.rasters.fingerprint import file_hash
from priorsam.pipeline.scenes.bands import network_bands
from priorsam.pipeline.scenes.ground import Ground, ground_of, leaks
from priorsam.pipeline.scenes.levels import common_levels
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import collar_notes, open_manifest
from priorsam.pipeline.store.lookup import require_priors


@dataclass(frozen=True)
class TrainingData:
    training: TrainingCrops
    validation: ValidationCrops
    classes: tuple[LandClass, ...]
    class_pixels: np.ndarray
    imagery: ImageryRecord
    priors: PriorRecord | None
    identities: dict[str, str]
    seen: list[Ground]
    scenes: list[Scene]
    """Those of training, then those of validation."""
    bands: list[list[int]]
    manifest: Manifest
    block_keys: tuple[str, ...]


def load_data(
    manifest: Location,
    priors: Location | None = None,
    settings: TrainSettings | None = None,
    *,
    root: Location | None = None,
    cache: Location | None = None,
    block_keys: Sequence[str] = (),
    progress: Progress = silent,
) -> TrainingData:
    """Training and validation crops of image, label, SGO and SGB, for `train` or for a network of your own.

    A run's `block_keys` give the blocks that it held out.
    """
    settings = settings or TrainSettings()
    source, contents = open_manifest(manifest, root)
    training = source.labelled("train")
    scenes = training + source.labelled("val")
    if not training:
        raise PriorsamError(f'{source.label} has no scenes with split = "train".')
    heights = tuple(i for i, layer in enumerate(scenes[0].extras, 1) if layer.is_height)
    scenes = [replace(scene, heights=heights) if scene.extra else scene for scene in scenes]
    bands = network_bands(scenes, contents.bands)
    levels, odd = common_levels(scenes, bands)
    raise_all(odd)
    for note in collar_notes(scenes):
        log.info("%s", note)
    everything = scenes + source.split("test")
    grounds = [ground_of(scene) for scene in track(everything, "Comparing splits", len(everything), progress)]
    raise_all(leaks(grounds))

    # Labels are checked first: finding a fault in them after hours of SAM would be unkind.
    staged = stage(
        scenes, bands, contents, settings.crop, Path(cache) if cache else cache_folder() / "staged", progress
    )
    scene_priors, prior_record = None, None
    if settings.fusion != "none":
        store, scene_priors = require_priors(source, scenes, priors, progress)
        prior_record = PriorRecord(settings=store.settings, weights=store.weights, store=redact(store.location))

    cells, held_out = cells_of(staged, range(len(training))), cells_of(staged, range(len(training), len(scenes)))
    if not cells or (len(scenes) > len(training) and not held_out):
        raise PriorsamError(
            f"{source.label} has no labelled pixel in its {'val' if cells else 'train'} split. "
            "Run `priorsam data check`."
        )
    usable, withheld = cells, set[Place]()
    if len(block_keys) != len(scenes):
        is_needed = not held_out or settings.fraction < 1
        block_keys = [file_hash(s.imagery.raster, without_overviews=True) if is_needed else "" for s in scenes]
    if not held_out:
        twins = twins_among([scene.imagery.grid for scene in training], grounds[: len(training)], settings.crop)
        usable, held_out, withheld = hold_out(cells, block_keys, twins)
        log.info("No val split: %d of %d blocks of the training ground are held out.", len(held_out), len(cells))
    usable = keep_fraction(usable, block_keys, settings.fraction)
    withheld |= {cell[:3] for cell in set(cells) - set(usable)}
    _name_absent_classes(contents.classes, staged, usable)

    count, total, squares = np.sum([scene.moments for scene in staged[: len(training)]], axis=0)
    count = np.maximum(count, 1)  # an extra layer may be all void
    mean = total / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0))
    imagery = ImageryRecord(
        tags=scenes[0].imagery.tags,
        bands=tuple(bands[0]),
        dtype=scenes[0].imagery.dtype.name,
        mean=tuple(mean),
        std=tuple(np.where(std > 1e-6 * np.abs(mean), std, 1)),  # a constant band must not divide by zero
        resolution=contents.resolution,
        pixel_sizes=_pixel_sizes(training),
        nodata=contents.nodata,
        extra_bands=tuple(len(layer.bands) for layer in scenes[0].extras),
        heights=heights,
        levels=levels,
    )
    reader = CropReader(staged, scene_priors, mean.astype(np.float32), settings.crop, sum(imagery.extra_bands))
    identities: dict[str, str] = {}
    for scene, each in zip(scenes, staged, strict=True):
        key = f"{scene.split} {scene.name}"
        identities[key] = identities.get(key, "") + each.identity
    return TrainingData(
        TrainingCrops(reader, usable, withheld, settings.seed, settings.jitter),
        ValidationCrops(reader, held_out),
        contents.classes,
        np.sum([scene.class_pixels for scene in staged[: len(training)]], axis=0),
        imagery,
        prior_record,
        identities,
        grounds[: len(scenes)],
        scenes,
        bands,
        contents,
        tuple(block_keys),
    )


def _name_absent_classes(classes: Sequence[LandClass], staged: Sequence[StagedScene], cells: list[Cell]) -> None:
    used = set(cells)
    bits = [each.cell_classes[[(i, *cell) in used for cell in each.cells.tolist()]] for i, each in enumerate(staged)]
    present = np.unpackbits(np.bitwise_or.reduce(np.concatenate(bits)))
    if absent := [f"'{land.name}'" for land, found in zip(classes, present, strict=False) if not found]:
        log.warning("No training pixel has the class %s, so the run cannot learn to map it.", " or ".join(absent))


def _pixel_sizes(scenes: Sequence[Scene]) -> tuple[float, float, float] | None:
    sizes = [size for scene in scenes if (size := scene.imagery.grid.pixel_size)]
    return (float(np.min(sizes)), float(np.median(sizes)), float(np.max(sizes))) if sizes else None
