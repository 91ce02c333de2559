"""Drawing a small town from above, with its labels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

CLASSES = {"grass": "#b5d98a", "road": "#9aa0a6", "building": "#d9534f", "tree": "#2e7d32", "water": "#3f8fd2"}
GRASS, ROAD, BUILDING, TREE, WATER = range(5)
ROOFS = [(168, 82, 62), (196, 120, 84), (112, 112, 120), (205, 200, 190), (84, 92, 112)]
BLOCK, ROAD_WIDTH = 170, 20


class _Canvas:
    def __init__(self, height: int, width: int) -> None:
        self.image, self.labels = (
            Image.new("RGB", (width, height), (122, 146, 88)),
            Image.new("L", (width, height), GRASS),
        )
        self.paint, self.mark = ImageDraw.Draw(self.image, "RGBA"), ImageDraw.Draw(self.labels)

    def add(self, outline: np.ndarray, colour: Sequence[int] | np.ndarray, land: int, shadow: int = 0) -> None:
        if shadow:
            self.paint.polygon((outline + shadow).ravel().tolist(), (0, 0, 20, 90))
        self.paint.polygon(outline.ravel().tolist(), tuple(map(int, colour)))
        self.mark.polygon(outline.ravel().tolist(), land)


def draw_town(height: int, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A (3, height, width) uint8 image, and positions in `CLASSES`."""
    rng, canvas = np.random.default_rng(seed), _Canvas(height, width)
    turn = rng.uniform(-0.3, 0.3)
    axes = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])

    def placed(points: np.ndarray) -> np.ndarray:
        return points @ axes + (width / 2, height / 2)

    def rectangle(centre: np.ndarray, size: Sequence[float] | np.ndarray) -> np.ndarray:
        return placed(centre + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * size / 2)

    def blob(centre: np.ndarray, radius: float) -> np.ndarray:
        angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
        radii = radius * (1 + 0.3 * ndimage.gaussian_filter1d(rng.normal(size=32), 2, mode="wrap"))
        return placed(centre + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)]))

    reach = max(height, width) // (2 * BLOCK) + 1
    for i in range(-reach, reach + 1):
        for along in (np.array([1, 0]), np.array([0, 1])):
            canvas.add(rectangle((i + 0.5) * BLOCK * along[::-1], along * 4 * width + ROAD_WIDTH), (96, 96, 100), ROAD)
    for row, column in np.ndindex(2 * reach + 1, 2 * reach + 1):
        centre = (np.array([column, row]) - reach) * BLOCK
        if (column + 2 * row) % 5 == 0:
            canvas.add(blob(centre, rng.uniform(38, 52)), rng.integers(-8, 8, 3) + np.array([52, 92, 122]), WATER)
            continue
        for corner in ((-1, -1), (1, -1), (1, 1), (-1, 1)):
            lot = centre + np.multiply(corner, 37) + rng.uniform(-5, 5, 2)
            if rng.random() < 0.7:
                size = rng.uniform(30, 56, 2)
                canvas.add(
                    rectangle(lot, size), ROOFS[rng.integers(len(ROOFS))] + rng.integers(-12, 12, 3), BUILDING, shadow=4
                )
                canvas.paint.polygon(rectangle(lot + size * (0, 0.25), size * (1, 0.5)).ravel().tolist(), (0, 0, 0, 25))
            else:
                for _ in range(3):
                    crown = blob(lot + rng.uniform(-18, 18, 2), rng.uniform(10, 17))
                    canvas.add(crown, rng.integers(-12, 12, 3) + np.array([52, 96, 50]), TREE, shadow=3)

    image = ndimage.gaussian_filter(np.moveaxis(np.array(canvas.image, np.float32), 2, 0), (0, 0.6, 0.6))
    image += 60 * ndimage.gaussian_filter(rng.normal(size=(height, width)), 5) + rng.normal(0, 3, image.shape)
    return image.clip(0, 255).astype(np.uint8), np.array(canvas.labels)
