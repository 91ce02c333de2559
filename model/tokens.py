"""A frozen encoder's tokens for each window of a scene. Training on clicks keeps them, so no later round encodes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from priorsam.model.network.vit import TOKEN_STRIDE
from priorsam.model.run import TokenRecord
from priorsam.model.windows import WindowGrid
from priorsam.pipeline.basics.files import digest
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.store.chunks import ChunkedArray, DamagedChunk


class WindowTokens:
    """One chunk for each window. The folder's name changes with all that decides them."""

    def __init__(
        self, record: TokenRecord, precision: str, scene: Scene, bands: list[int], windows: WindowGrid
    ) -> None:
        key, side = (
            digest([precision, scene.content, scene.area_identity, bands[:3], windows]),
            windows.size // TOKEN_STRIDE,
        )
        rows, columns = map(len, windows.origins)
        self.windows, self.is_local = windows, Path(record.prefix).parent.is_dir()
        self.array = ChunkedArray(
            f"{record.prefix}-{key}.tokens",
            Tiling((rows * side, columns * side), side),
            np.float16(0),
            (record.channels,),
            np.broadcast_to(True, (rows, columns)),
        )

    def has(self, window: Window) -> bool:
        return Path(self.array.chunk(*self._place(window))).exists()

    def read(self, windows: Sequence[Window]) -> np.ndarray | None:
        """None if any is missing. A run from elsewhere must not make us contact the hosts that it names."""
        try:
            return np.stack([self.array.read(self._cells(window)) for window in windows]) if self.is_local else None
        except DamagedChunk:
            return None

    def write(self, window: Window, tokens: np.ndarray) -> None:
        self.array.write(self._cells(window), tokens)

    def _place(self, window: Window) -> tuple[int, int]:
        row, column = (
            int(np.searchsorted(starts, start)) for starts, start in zip(self.windows.origins, window, strict=False)
        )
        return row, column

    def _cells(self, window: Window) -> Window:
        return self.array.tiling.window(*self._place(window))
