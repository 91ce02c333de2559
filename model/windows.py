"""The windows in which the network sees a scene. They lie on one grid, however the work is cut."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from priorsam.pipeline.geometry.tiles import Shape, Window, pad_to
from priorsam.pipeline.scenes.scene import Scene

OVERLAP = 0.25


@dataclass(frozen=True)
class WindowGrid:
    shape: Shape
    size: int
    overlap: float = OVERLAP

    @cached_property
    def origins(self) -> list[np.ndarray]:
        """The tops and the lefts. The last of each is moved inward to end at the scene's edge."""
        step = self.size - self._shared
        return [np.append(np.arange(0, side - self.size, step), max(side - self.size, 0)) for side in self.shape]

    @property
    def taper(self) -> np.ndarray:
        """A window's say fades to nothing at its edge, where it sees the least context."""
        ramp = np.minimum(np.arange(self.size), np.arange(self.size)[::-1]) + 0.5
        weights = ramp.clip(max=self._shared).astype(np.float32) ** 2
        return weights[:, None] * weights

    def over(self, part: Window) -> list[Window]:
        tops, lefts = (
            starts[(starts < run.stop) & (starts + self.size > run.start)].tolist()
            for starts, run in zip(self.origins, part.slices, strict=True)
        )
        return [Window(top, left, self.size, self.size).clipped(self.shape) for top in tops for left in lefts]

    def around(self, part: Window) -> Window:
        """All that the windows over a part see."""
        first, last = (windows := self.over(part))[0], windows[-1]
        return Window(first.top, first.left, last.bottom - first.top, last.right - first.left)

    @property
    def _shared(self) -> int:
        return max(1, round(self.overlap * self.size))


class Pixels:
    """A part of a scene, read once, from which windows are cut."""

    def __init__(self, scene: Scene, bands: list[int], part: Window) -> None:
        self.part, (self.values, self.valid) = part, scene.inputs(part, bands)

    def has_imagery(self, window: Window) -> bool:
        return bool(self.valid[window.within(self.part)].any())

    def cut(self, layer: np.ndarray, window: Window, size: int) -> np.ndarray:
        return pad_to(layer[..., *window.within(self.part)], size)

    def image(self, window: Window, size: int, mean: tuple[float, ...]) -> np.ndarray:
        """As the network takes it: the training mean where there is no imagery."""
        image, valid = self.cut(self.values, window, size).astype(np.float32), self.cut(self.valid, window, size)
        return np.where(valid & ~np.isnan(image), image, np.array(mean, np.float32)[:, None, None])
