"""Mapping scenes block by block on any workers. Each block is kept beside its map until the map is whole."""

import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from priorsam.model.inference.blocks import MapJob, Mapper
from priorsam.model.inference.delivery import KINDS, Finish
from priorsam.model.inference.matching import MatchedScene
from priorsam.model.inference.predictor import Predictor, blocks_of, on_own_grid
from priorsam.model.inference.priors import build_lacking
from priorsam.model.run import Run
from priorsam.pipeline.basics.devices import choose_device, choose_precision
from priorsam.pipeline.basics.files import absolute, digest, locked
from priorsam.pipeline.basics.progress import Progress, silent
from priorsam.pipeline.errors import PriorsamError, Stopped
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.outputs.texts import RECORDS
from priorsam.pipeline.priors.workers import open_pool
from priorsam.pipeline.store.arrays import ScenePriors
from priorsam.pipeline.store.chunks import ChunkedArray, DamagedChunk
from priorsam.pipeline.tasks.pools import Engine
from priorsam.pipeline.tasks.running import Task, run_tasks
from priorsam.pipeline.tasks.timing import seconds_for

_LOADING = threading.Lock()


@dataclass(eq=False)
class Order:
    """One scene to map."""

    scene: MatchedScene
    outputs: dict[str, Output]
    job: MapJob
    blocks: list[Window]
    share: list[Window]
    """Those of this shard."""

    @property
    def is_mapped(self) -> bool:
        return all(output.done for kind, output in self.outputs.items() if kind not in KINDS)

    @property
    def kept(self) -> ChunkedArray:
        """Where blocks wait. The name changes with all that decides them."""
        output = self.outputs["map"]
        name = f"{digest([output.path.name])[:12]}-{digest([output.stamp.made_with, self.job.blocks.size])}.blocks"
        return ChunkedArray(absolute(output.path.parent / RECORDS / name), self.job.blocks, np.uint8(IGNORE), (2,))

    def lacking(self, blocks: Sequence[Window]) -> list[Window]:
        kept = self.kept
        return [block for block in blocks if not _chunk(kept, block).exists()]


def orders_for(
    predictor: Predictor,
    scenes: Sequence[MatchedScene],
    outputs: Sequence[dict[str, Output]],
    priors: Sequence[ScenePriors | None],
) -> list[Order]:
    """A shard gets a run of neighbouring blocks, so that few of SAM's tiles are needed by two shards."""
    jobs = list(map(predictor.job, scenes, priors))
    blocks, (shard, shards) = list(map(blocks_of, jobs)), predictor.options.build.shard
    ends = np.cumsum([0, *map(len, blocks)])
    first, last = (ends[-1] * i // shards for i in (shard, shard + 1))
    return [
        Order(scene, own, job, each, each[max(first - start, 0) : max(last - start, 0)])
        for scene, own, job, each, start in zip(scenes, outputs, jobs, blocks, ends, strict=False)
    ]


def provide_priors(predictor: Predictor, orders: Sequence[Order], progress: Progress) -> float:
    """Build what the orders' blocks lack. A dry run returns the seconds that it would take."""
    lacking = [order for order in orders if predictor.uses_priors and order.share and not order.job.priors]
    if not lacking:
        return 0
    scenes = [
        job.scene
        if order.share == order.blocks
        else replace(job.scene, part=tuple(map(job.windows.around, order.share)))
        for order in lacking
        for job in [order.job]
    ]
    report, built = build_lacking(predictor.run, scenes, predictor.options.priors, predictor.options.build, progress)
    for order, priors in zip(lacking, built, strict=False):
        order.job = replace(order.job, priors=priors)
    return report.seconds or 0


def fulfil(predictor: Predictor, orders: Sequence[Order], finish: Finish, progress: Progress) -> list[Order]:
    """Map the missing blocks, and write each map once all of its blocks are there. Returns those that await others."""
    build, missing = predictor.options.build, {order: order.lacking(order.share) for order in orders}
    left, mapper = {order: len(blocks) for order, blocks in missing.items()}, _Anywhere(predictor)
    tasks = (
        Task(partial(_map_block, mapper, order.job, kept, block), order, order.scene.native.name, block)
        for order in orders
        for kept in [order.kept]
        for block in missing[order]
    )
    waiting = [order for order in orders if not left[order] and not _deliver(order, finish, progress)]
    if total := sum(left.values()):
        with open_pool(build.workers, build.device, total) as pool:
            for order, _ in run_tasks(tasks, total, pool, "Mapping blocks", "blocks", progress):
                left[order] -= 1
                waiting += [order] if not left[order] and not _deliver(order, finish, progress) else []
    return waiting


def seconds_to_map(predictor: Predictor, orders: Sequence[Order], finish: Finish) -> float:
    """From mapping and writing a few blocks that have imagery."""
    work = []
    for order in orders:
        filled = set(order.job.blocks.windows(order.job.scene.tiles(order.job.blocks.size)))
        work += [(order, block) for block in order.lacking(order.share) if block in filled]

    def windows(order: Order, block: Window) -> float:
        grid = order.job.windows
        return len(grid.over(block)) * (
            np.mean(order.job.scene.valid(block)[::16, ::16]) if order.job.scene.imagery.has_gaps else 1
        )

    def sample(order: Order, block: Window) -> float:
        pieces = on_own_grid(order.scene, [block], partial(predictor.mapper.map_block, replace(order.job)), silent)
        grid = order.scene.native.imagery.grid
        window, piece = next(pieces)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            outputs = {
                kind: type(each)(Path(folder, kind + each.path.suffix), Origin())
                for kind, each in order.outputs.items()
            }
            finish.write_map([(Window(0, 0, *window.shape), piece)], replace(grid, shape=window.shape), outputs)
            finish.write_sidecars(outputs)
        return windows(order, block)

    amounts = [windows(*each) for each in work]
    samples = (partial(sample, *work[i]) for i in np.argsort(amounts)[::-1])
    return seconds_for(lambda: predictor.mapper.network, samples, sum(amounts)) if work else 0


def _deliver(order: Order, finish: Finish, progress: Progress) -> bool:
    kept = order.kept

    def read(block: Window) -> np.ndarray:
        try:
            return replace(kept, written=np.broadcast_to(True, kept.tiling.shape)).read(block)
        except DamagedChunk as error:
            _chunk(kept, block).unlink(missing_ok=True)
            raise PriorsamError(f"{error} was deleted or damaged. Run the command again to remake it.") from error

    with locked(kept.location):  # shards may finish together
        for output in order.outputs.values():
            output.refresh()
        if not order.is_mapped:
            if order.lacking(order.blocks):
                return False
            finish.write_map(
                on_own_grid(order.scene, order.blocks, read, progress), order.scene.native.imagery.grid, order.outputs
            )
        finish.write_sidecars(order.outputs)
    own = Path(kept.location)
    for folder in own.parent.glob(f"{own.name[:12]}-*.blocks"):  # also what other settings left
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        own.parent.rmdir()
    return True


def _chunk(kept: ChunkedArray, block: Window) -> Path:
    return Path(kept.chunk(block.top // kept.tiling.size, block.left // kept.tiling.size))


class _Anywhere:
    """The predictor's mapper in this process. In any other it is loaded from the run, once."""

    def __init__(self, predictor: Predictor) -> None:
        self.here: Mapper | None = predictor.mapper
        build = predictor.options.build
        self.recipe = (
            absolute(predictor.run.folder),
            predictor.run.identity(predictor.weights),
            build.device,
            build.precision,
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"here": None}

    def get(self) -> Mapper:
        with _LOADING:
            return self.here or _loaded(*self.recipe)


@lru_cache(maxsize=1)
def _loaded(folder: str, identity: str, device: str, precision: str) -> Mapper:
    run = Run.open(folder)
    if run.identity(weights := run.weights()) != identity:
        raise PriorsamError(f"{folder} was trained further while it was in use. Run this command again.")
    return Mapper(run, weights, where := choose_device(device), choose_precision(precision, where))


def _map_block(anywhere: _Anywhere, job: MapJob, kept: ChunkedArray, block: Window) -> Engine | None:
    if _chunk(kept, block).exists():
        return None
    try:
        kept.write(block, (mapper := anywhere.get()).map_block(job, block))
    except PriorsamError as error:  # a fault in the files, which trying again does not mend
        raise Stopped(str(error)) from error
    return mapper.device.type, mapper.precision
