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
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.files import absolute, cache_folder, redact
from priorsam.pipeline.basics.progress import Progress, as_callback, log, silent, track
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.manifests.manifest import LandClass, Manifest
from priorsam.pipeline.rasters.fingerprint import file_hash
from priorsam.pipeline.scenes.bands import network_bands
from priorsam.pipeline.scenes.ground import Ground, ground_of, leaks
from priorsam.pipeline.scenes.levels import Levels, common_levels
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import Source, collar_notes, open_manifest
from priorsam.pipeline.store.arrays import ScenePriors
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


@dataclass(frozen=True)
class CheckedScenes:
    scenes: list[Scene]
    """Those of training, then those of validation."""
    bands: list[list[int]]
    grounds: list[Ground]
    levels: Levels | None

    def imagery(self, manifest: Manifest, moments: np.ndarray) -> ImageryRecord:
        """`moments` are each band's count, sum and sum of squares."""
        count, first = np.maximum(moments[0], 1), self.scenes[0]  # an extra layer may be all void
        mean = moments[1] / count
        std = np.sqrt(np.maximum(moments[2] / count - mean**2, 0))
        sizes = [size for scene in self.scenes if scene.split == "train" and (size := scene.imagery.grid.pixel_size)]
        return ImageryRecord(
            tags=first.imagery.tags,
            bands=tuple(self.bands[0]),
            dtype=first.imagery.dtype.name,
            mean=tuple(mean),
            std=tuple(np.where(std > 1e-6 * np.abs(mean), std, 1)),  # a constant band must not divide by zero
            resolution=manifest.resolution,
            pixel_sizes=(float(np.min(sizes)), float(np.median(sizes)), float(np.max(sizes))) if sizes else None,
            nodata=manifest.nodata,
            extra_bands=tuple(len(layer.bands) for layer in first.extras),
            heights=first.heights or () if first.extra else (),
            levels=self.levels,
        )


def check_scenes(source: Source, manifest: Manifest, progress: Progress) -> CheckedScenes:
    """Their bands and units must agree, and no ground may lie in two splits."""
    if not (training := source.labelled("train")):
        raise PriorsamError(f'{source.label} has no scenes with split = "train".')
    scenes = training + source.labelled("val")
    heights = tuple(i for i, layer in enumerate(scenes[0].extras, 1) if layer.is_height)
    scenes = [replace(scene, heights=heights) if scene.extra else scene for scene in scenes]
    bands = network_bands(scenes, manifest.bands)
    levels, odd = common_levels(scenes, bands)
    raise_all(odd)
    for note in collar_notes(scenes):
        log.info("%s", note)
    everything = scenes + source.split("test")
    grounds = [ground_of(scene) for scene in track(everything, "Comparing splits", len(everything), progress)]
    raise_all(leaks(grounds))
    return CheckedScenes(scenes, bands, grounds[: len(scenes)], levels)


def priors_for(
    source: Source, scenes: Sequence[Scene], location: Location | None, settings: TrainSettings, progress: Progress
) -> tuple[list[ScenePriors] | None, PriorRecord | None]:
    if settings.fusion == "none":
        return None, None
    store, priors = require_priors(source, scenes, location, progress)
    return priors, PriorRecord(settings=store.settings, weights=store.weights, store=redact(store.location))


def staging_folder(cache: Location | None) -> Path:
    return Path(absolute(cache)) if cache else cache_folder() / "staged"


@command
def load_data(
    manifest: Location,
    priors: Location | None = None,
    settings: TrainSettings | None = None,
    *,
    root: Location | None = None,
    cache: Location | None = None,
    progress: Progress | bool = silent,
) -> TrainingData:
    """Training and validation crops of image, label, SGO and SGB, for a network of your own."""
    source, contents = open_manifest(manifest, root)
    return data_of(
        source, contents, priors, settings or TrainSettings(), staging_folder(cache), (), as_callback(progress)
    )


def data_of(
    source: Source,
    contents: Manifest,
    priors: Location | None,
    settings: TrainSettings,
    cache: Path,
    block_keys: Sequence[str],
    progress: Progress,
) -> TrainingData:
    """A run's `block_keys` give the blocks that it held out."""
    checked = check_scenes(source, contents, progress)
    scenes, bands, grounds, training = checked.scenes, checked.bands, checked.grounds, source.split("train")

    # Labels are checked first: finding a fault in them after hours of SAM would be unkind.
    staged = stage(scenes, bands, contents, settings.crop, cache, progress)
    scene_priors, prior_record = priors_for(source, scenes, priors, settings, progress)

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

    imagery = checked.imagery(contents, np.sum([scene.moments for scene in staged[: len(training)]], axis=0))
    reader = CropReader(
        staged, scene_priors, np.array(imagery.mean, np.float32), settings.crop, sum(imagery.extra_bands)
    )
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
        grounds,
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
