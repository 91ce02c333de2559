"""A frozen encoder's tokens, computed once and kept as chunked arrays beside the staged imagery."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.network.vit import TOKEN_STRIDE, VitEncoder
from priorsam.model.training.crops import CropReader, TrainingCrops, ValidationCrops
from priorsam.model.training.data import TrainingData
from priorsam.pipeline.basics.files import digest
from priorsam.pipeline.basics.progress import Progress, log
from priorsam.pipeline.geometry.tiles import Tiling, positions
from priorsam.pipeline.store.chunks import ChunkedArray

MAX_BYTES = 50e9  # or half of the free space. Past that, tokens are computed at each step
BATCH = 8


def with_features(
    data: TrainingData, network: PriorSamDBNet, autocast: torch.autocast, precision: str, progress: Progress
) -> TrainingData:
    """The same ground, in crops that carry their tokens. Only labelled cells are encoded."""
    encoder, reader = network.encoder, data.training.reader
    assert isinstance(encoder, VitEncoder)
    identity, side = encoder.identity(), reader.size // TOKEN_STRIDE
    arrays = []
    for scene, bands, staged in zip(data.scenes, data.bands, reader.staged, strict=True):
        key = digest([identity, precision, scene.content, scene.area_identity, bands[:3], reader.size])
        cells = Tiling(staged.shape, reader.size).shape
        tiling, written = Tiling((cells[0] * side, cells[1] * side), side), np.zeros(cells, bool)
        arrays.append(
            ChunkedArray(
                str(staged.folder.with_name(f"{key}.tokens")), tiling, np.float16(0), (encoder.width,), written
            )
        )
    for cell in (*data.training.cells, *data.validation.cells):
        _written(arrays[cell.scene])[cell.row, cell.column] = True

    cache, needed = (
        reader.staged[0].folder.parent,
        [(i, *tile) for i, a in enumerate(arrays) for tile in positions(_written(a))],
    )
    missing = [place for place in needed if not Path(arrays[place[0]].chunk(*place[1:])).exists()]
    each = 2 * encoder.width * side**2
    if not has_room(cache, len(needed) * each, len(missing) * each):
        return data
    if missing:
        with FileLock(cache / f"{identity}.lock"):  # the processes of one run, or two runs, would do the same work
            _encode(missing, arrays, reader, network, autocast, progress)
    reader, training = replace(reader, features=arrays), data.training
    return replace(
        data,
        training=TrainingCrops(reader, training.cells, training.excluded, training.seed, training.jitter),
        validation=ValidationCrops(reader, data.validation.cells),
    )


def has_room(cache: Path, needed: int, missing: int) -> bool:
    if fits := needed <= MAX_BYTES and missing <= shutil.disk_usage(cache).free / 2:
        return fits
    log.info("The encoder's features would take %.0f GB, so they are computed as they are needed.", needed / 1e9)
    return fits


@torch.inference_mode()
def _encode(
    places: Sequence[tuple[int, int, int]],
    arrays: Sequence[ChunkedArray],
    reader: CropReader,
    network: PriorSamDBNet,
    autocast: torch.autocast,
    progress: Progress,
) -> None:
    places, reader = [p for p in places if not Path(arrays[p[0]].chunk(*p[1:])).exists()], replace(reader, priors=None)
    for number, batch in enumerate(batched(places, BATCH)):
        progress("Encoding", number * BATCH, len(places))
        windows = ((scene, Tiling(reader.staged[scene].shape, reader.size).window(*tile)) for scene, *tile in batch)
        images = [reader.finish(*reader.read(*window)).image for window in windows]
        # Always a full batch, since its size can change the last bits, and a resumed run must be exact.
        with autocast:
            tokens = network.eval().tokens(torch.stack((images * BATCH)[:BATCH]).to(network.mean.device))
        for (scene, *tile), values in zip(batch, tokens.half().cpu().numpy(), strict=False):
            arrays[scene].write(arrays[scene].tiling.window(*tile), values)
    progress("Encoding", len(places), len(places))


def _written(array: ChunkedArray) -> np.ndarray:
    assert array.written is not None
    return array.written
