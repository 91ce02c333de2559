"""Copying imagery and checked labels into chunked arrays, so that a crop costs the same from any source."""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
import zarr
from filelock import FileLock

from priorsam.pipeline.chunks import ChunkedArray, DamagedChunk
from priorsam.pipeline.errors import PriorsamError, raise_all
from priorsam.pipeline.files import digest, remove
from priorsam.pipeline.progress import Progress
from priorsam.pipeline.scenes.labels import BLOCK, Labels, open_labels, stray_labels
from priorsam.pipeline.scenes.manifest import IGNORE, Manifest
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.tiles import Shape, Tiling, Window

LAYOUT_VERSION = 1
CHUNK = 256
NO_IMAGERY = 254  # in staged labels, which saves reading a third array


@dataclass(frozen=True)
class StagedScene:
    folder: Path
    fingerprint: str  # of the imagery alone
    image: ChunkedArray
    labels: ChunkedArray
    cells: np.ndarray  # (n, 3): the row, column and labelled pixels of each crop-sized cell that has any
    class_pixels: np.ndarray
    moments: np.ndarray  # (3, bands): count, sum and sum of squares of the valid pixels

    @property
    def identity(self) -> str:
        return self.folder.name

    @property
    def shape(self) -> Shape:
        return self.labels.tiling.scene_shape

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pixels, labels and validity."""
        try:
            pixels, classes = self.image.read(window), self.labels.read(window)
        except DamagedChunk as error:
            raise PriorsamError(f"The staged copy {self.folder} is damaged. Delete it and train again.") from error
        if not self.folder.exists():  # or its missing chunks would train as ground with no imagery
            raise PriorsamError(f"The staged copy {self.folder} was deleted. Run the command again.")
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
    """Stage each scene with its `bands`, unless the cache has it from the same sources."""
    labels = [open_labels(scene, manifest) for scene in scenes]
    raise_all(stray_labels(labels))
    folders = [cache / _key(*parts, manifest, cell) for parts in zip(scenes, labels, bands, strict=True)]
    blocks = {i: scenes[i].tiles(BLOCK) for i, folder in enumerate(folders) if not folder.exists()}
    cache.mkdir(parents=True, exist_ok=True)
    _check_space(cache, sum(_size(scenes[i], bands[i], chosen) for i, chosen in blocks.items()))

    total, done = sum(int(chosen.sum()) for chosen in blocks.values()), 0

    def advance() -> None:
        nonlocal done
        done += 1
        progress("Staging", done, total)

    for i, chosen in blocks.items():
        with FileLock(folders[i].with_suffix(".lock")):  # another run may be staging the same scene
            if not folders[i].exists():
                partial = folders[i].with_suffix(".partial")
                remove(str(partial))
                _write(partial, scenes[i], labels[i], bands[i], chosen, len(manifest.classes), cell, advance)
                partial.rename(folders[i])
    progress("Staging", total, total)
    return [_load(folder, scene) for folder, scene in zip(folders, scenes, strict=True)]


def _key(scene: Scene, labels: Labels, bands: Sequence[int], manifest: Manifest, cell: int) -> str:
    area = None if scene.area is None else digest(shapely.to_wkt(scene.area.geometries, rounding_precision=2))
    meaning = (
        [land.model_dump_json(exclude={"scored"}) for land in manifest.classes],
        manifest.ignore,
        scene.label_field,
    )
    return digest(
        [
            LAYOUT_VERSION,
            scene.fingerprint,
            scene.imagery.grid.shape,
            list(bands),
            area,
            labels.fingerprint,
            meaning,
            cell,
        ]
    )


def _size(scene: Scene, bands: Sequence[int], blocks: np.ndarray) -> int:
    pixels = min(int(blocks.sum()) * BLOCK**2, math.prod(scene.imagery.grid.shape))
    return pixels * (len(bands) * scene.imagery.dtype.itemsize + 1)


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
    image, label = _arrays(folder, scene, len(bands))
    for array in (image, label):
        zarr.create_array(array.location, **array.zarr_options())
    cells, class_pixels, moments = [], np.zeros(256, np.int64), np.zeros((3, len(bands)))
    for window in Tiling(scene.imagery.grid.shape, BLOCK).windows(blocks):
        pixels, valid = scene.read(window, bands)
        numbers = np.where(valid, labels.read(window), NO_IMAGERY)
        image.write(window, pixels)
        label.write(window, numbers)

        class_pixels += np.bincount(numbers.ravel(), minlength=256)
        for band, plane in enumerate(pixels):
            values = plane[valid].astype(np.float64)
            moments[:, band] += len(values), values.sum(), np.square(values).sum()
        for part in Tiling(window.shape, cell).windows():
            if labelled := np.count_nonzero(numbers[part.slices] < classes):
                cells.append(((window.top + part.top) // cell, (window.left + part.left) // cell, labelled))
        advance()
    np.savez(
        folder / "summary.npz",
        cells=np.array(cells, np.int64).reshape(-1, 3),
        class_pixels=class_pixels[:classes],
        moments=moments,
    )


def _load(folder: Path, scene: Scene) -> StagedScene:
    with np.load(folder / "summary.npz") as summary:
        image, labels = _arrays(folder, scene, summary["moments"].shape[1])
        return StagedScene(folder, scene.fingerprint, image, labels, **summary)


def _arrays(folder: Path, scene: Scene, bands: int) -> tuple[ChunkedArray, ChunkedArray]:
    tiling = Tiling(scene.imagery.grid.shape, CHUNK)
    image = ChunkedArray(str(folder / "image"), tiling, scene.imagery.dtype.type(0), (bands,))
    return image, ChunkedArray(str(folder / "label"), tiling, np.uint8(NO_IMAGERY))
