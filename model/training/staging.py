"""Copying imagery and checked labels into chunked arrays, so that a crop costs the same from any source."""

import hashlib
import math
import shutil
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr
from filelock import FileLock

from priorsam.pipeline.basics.files import digest, remove, replacing, walk
from priorsam.pipeline.basics.progress import Progress
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.geometry.tiles import Shape, Tiling, Window, parts
from priorsam.pipeline.labels.reading import BLOCK, Labels, open_labels, stray_labels
from priorsam.pipeline.manifests.manifest import IGNORE, Manifest
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.store.chunks import ChunkedArray, DamagedChunk

LAYOUT_VERSION = 2
CHUNK = 256
SUMMARY = "summary.npz"
NO_IMAGERY = 254  # in staged labels, which saves reading a third array


@dataclass(frozen=True)
class StagedScene:
    folder: Path
    identity: str  # a hash of the pixels and class numbers themselves
    image: ChunkedArray
    labels: ChunkedArray
    cells: np.ndarray  # (n, 3): the row, column and labelled pixels of each crop-sized cell that has any
    cell_classes: np.ndarray  # the classes in each of those cells, as packed bits
    class_pixels: np.ndarray
    moments: np.ndarray  # (3, bands): count, sum and sum of squares of the valid pixels

    @property
    def shape(self) -> Shape:
        return self.labels.tiling.scene_shape

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pixels, labels and validity."""
        try:
            pixels, classes = self.image.read(window), self.labels.read(window)
        except DamagedChunk as error:
            (self.folder / SUMMARY).unlink(missing_ok=True)
            raise PriorsamError(
                f"Part of the staged copy {self.folder} was deleted or damaged. Run the command again to remake it."
            ) from error
        valid = classes != NO_IMAGERY
        return pixels, np.where(valid, classes, IGNORE), valid


def stage(
    scenes: Sequence[Scene],
    bands: Sequence[Sequence[int]],
    manifest: Manifest,
    cell: int,
    cache: Path,
    progress: Progress,
) -> list[StagedScene]:
    """Stage each scene with its `bands`, unless the cache has all of it from the same sources."""
    labels = [open_labels(scene, manifest) for scene in scenes]
    raise_all(stray_labels(labels))
    folders = [cache / _key(*parts, manifest, cell) for parts in zip(scenes, labels, bands, strict=True)]
    staged = {i: whole for i, folder in enumerate(folders) if (whole := _load(folder, scenes[i]))}
    blocks = {i: scene.tiles(BLOCK) for i, scene in enumerate(scenes) if i not in staged}
    cache.mkdir(parents=True, exist_ok=True)
    _check_space(cache, sum(_size(scenes[i], bands[i], chosen) for i, chosen in blocks.items()))

    total, done = sum(int(chosen.sum()) for chosen in blocks.values()), 0

    def advance() -> None:
        nonlocal done
        done += 1
        progress("Staging", done, total)

    for i, chosen in blocks.items():
        with FileLock(folders[i].with_suffix(".lock")):  # another run may be staging the same scene
            if (whole := _load(folders[i], scenes[i])) is None:
                remove(str(folders[i]))
                try:
                    _write(folders[i], scenes[i], labels[i], bands[i], chosen, len(manifest.classes), cell, advance)
                except BaseException:
                    remove(str(folders[i]))  # so that a full disk gets its space back
                    raise
            if (whole := whole or _load(folders[i], scenes[i])) is None:
                raise PriorsamError(f"Something is deleting files in {cache}. Give another --cache.")
            staged[i] = whole
    progress("Staging", total, total)
    return [staged[i] for i in range(len(scenes))]


def _key(scene: Scene, labels: Labels, bands: Sequence[int], manifest: Manifest, cell: int) -> str:
    meaning = (
        [land.model_dump_json(exclude={"scored"}) for land in manifest.classes],
        manifest.ignore,
        manifest.soft_edges,
        manifest.sparse,
    )
    return digest(
        [
            LAYOUT_VERSION,
            scene.content,
            list(bands),
            scene.area_identity,
            scene.extras_identity,
            labels.fingerprint,
            scene.label_field,
            meaning,
            cell,
        ]
    )


def _size(scene: Scene, bands: Sequence[int], blocks: np.ndarray) -> int:
    pixels = min(int(blocks.sum()) * BLOCK**2, math.prod(scene.imagery.grid.shape))
    return pixels * (_band_count(scene, bands) * _dtype(scene).itemsize + 1)


def _band_count(scene: Scene, bands: Sequence[int]) -> int:
    return len(bands) + sum(len(layer.bands) for layer in scene.extras)


def _dtype(scene: Scene) -> np.dtype:
    return np.dtype(np.float32) if scene.extra else scene.imagery.dtype


def _check_space(cache: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(cache).free):
        raise PriorsamError(
            f"Staging needs up to {needed / 1e9:,.1f} GB in {cache}, which has {free / 1e9:,.1f} GB free. "
            "Give another --cache."
        )


def _write(
    folder: Path,
    scene: Scene,
    labels: Labels,
    bands: Sequence[int],
    blocks: np.ndarray,
    classes: int,
    cell: int,
    advance: Callable[[], None],
) -> None:
    """The summary comes last, and lists what the folder must hold."""
    image, label = _arrays(folder, scene, count := _band_count(scene, bands), blocks)
    for array in (image, label):
        zarr.create_array(array.location, **array.zarr_options())
    cells, class_pixels, moments = [], np.zeros(256, np.int64), np.zeros((3, count))
    cell_classes, identity, stored = [], hashlib.sha256(), 0
    for window in Tiling(scene.imagery.grid.shape, BLOCK).windows(blocks):
        pixels, valid = scene.inputs(window, bands)
        numbers = np.where(valid, labels.read(window), NO_IMAGERY)
        stored += image.write(window, pixels) + label.write(window, numbers)
        for part in (repr(window).encode(), pixels.tobytes(), numbers.tobytes()):
            identity.update(part)

        class_pixels += np.bincount(numbers.ravel(), minlength=256)
        moments += moments_of(pixels, valid)
        for square in parts(window, cell):
            counts = np.bincount(numbers[square.within(window)].ravel(), minlength=classes)[:classes]
            if counts.any():
                cells.append((square.top // cell, square.left // cell, counts.sum()))
                cell_classes.append(np.packbits(counts > 0))
        advance()
    with replacing(folder / SUMMARY) as partial:
        np.savez(
            partial,
            cells=np.array(cells, np.int64).reshape(-1, 3),
            cell_classes=np.array(cell_classes, np.uint8).reshape(-1, -(-classes // 8)),
            class_pixels=class_pixels[:classes],
            moments=moments,
            identity=identity.hexdigest()[:32],
            blocks=blocks,
            stored=stored,
        )


def moments_of(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """(3, bands): count, sum and sum of squares."""
    bands = (plane[valid & ~np.isnan(plane)].astype(np.float64) for plane in pixels)
    return np.array([(len(values), values.sum(), np.square(values).sum()) for values in bands]).T


def _load(folder: Path, scene: Scene) -> StagedScene | None:
    """None unless every byte is there: scratch cleaners delete single files."""
    with suppress(FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile), np.load(folder / SUMMARY) as file:
        summary = dict(file)
        chunks = (folder / path for path in walk(str(folder)) if "/c/" in path)
        if sum(chunk.stat().st_size for chunk in chunks) == summary.pop("stored"):
            arrays = _arrays(folder, scene, summary["moments"].shape[1], summary.pop("blocks"))
            return StagedScene(folder, str(summary.pop("identity")), *arrays, **summary)
    return None


def _arrays(folder: Path, scene: Scene, bands: int, blocks: np.ndarray) -> tuple[ChunkedArray, ChunkedArray]:
    tiling, written = (
        Tiling(scene.imagery.grid.shape, CHUNK),
        blocks.repeat(BLOCK // CHUNK, 0).repeat(BLOCK // CHUNK, 1),
    )
    image = ChunkedArray(str(folder / "image"), tiling, _dtype(scene).type(0), (bands,), written)
    return image, ChunkedArray(str(folder / "label"), tiling, np.uint8(NO_IMAGERY), written=written)
