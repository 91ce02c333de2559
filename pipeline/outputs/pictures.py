"""Pictures for people: previews, contact sheets and figures."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from priorsam.flags import Location
from priorsam.pipeline.basics.tables import Picture
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.manifests.manifest import IGNORE, LandClass
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.rasters.raster import open_dataset
from priorsam.pipeline.scenes.bands import sam_bands, scene_stretch, to_rgb
from priorsam.pipeline.scenes.scene import Scene

if TYPE_CHECKING:  # imported where it draws, so that `predict` starts without it
    from matplotlib.figure import Figure

PANEL_INCHES, DPI = 4, 128
VIEW = 1024  # pixels of a scene in one panel


def distinct_colour(number: int) -> tuple[int, int, int]:
    """Steps of the golden angle keep neighbours' hues far apart."""
    red, green, blue = colorsys.hsv_to_rgb(
        number * 0.618034 % 1, 0.55 + 0.15 * (number % 3), 0.95 - 0.15 * (number // 3 % 3)
    )
    return round(255 * red), round(255 * green), round(255 * blue)


def class_palette(classes: Sequence[LandClass]) -> np.ndarray:
    """(256, 3) colours by class number. Other numbers are black."""
    palette = np.zeros((256, 3), np.uint8)
    for i, land in enumerate(classes):
        palette[i] = tuple(bytes.fromhex(land.color[1:])) if land.color else distinct_colour(i)
    return palette


def object_picture(ids: np.ndarray) -> np.ndarray:
    return np.array([(0, 0, 0), *map(distinct_colour, range(ids.max()))], np.uint8)[ids]


def boundary_picture(edges: np.ndarray) -> np.ndarray:
    return np.repeat(edges[..., None] * np.uint8(255), 3, axis=2)


def emboldened(classes: np.ndarray) -> np.ndarray:
    """Sparse labels, grown until a point shows in a panel."""
    from scipy import ndimage

    return np.where(classes == IGNORE, ndimage.minimum_filter(classes, max(3, len(classes) // 60)), classes)


def busiest_view(tiling: Tiling, tiles: np.ndarray) -> Window:
    """The window of `VIEW` pixels that holds the most of these tiles."""
    views = Tiling(tiling.scene_shape, VIEW)
    counts = np.zeros(views.shape, np.int32)
    rows, columns = np.nonzero(tiles)
    np.add.at(counts, (rows * tiling.size // VIEW, columns * tiling.size // VIEW), 1)
    return views.view(*divmod(int(counts.argmax()), views.shape[1]))


def scene_picture(scene: Scene) -> tuple[Window, np.ndarray]:
    """The busiest part of a scene, and how it looks."""
    window = busiest_view(Tiling(scene.imagery.grid.shape, VIEW // 4), scene.tiles(VIEW // 4))
    return window, window_picture(scene, window)


def window_picture(scene: Scene, window: Window) -> np.ndarray:
    bands = sam_bands(scene.imagery, None)
    return to_rgb(*scene.read(window, bands), scene_stretch(scene.imagery, bands))


def map_picture(path: Path) -> Picture:
    """A whole map in its own colours, read from its overviews."""
    with open_dataset(str(path)) as file:
        shape = [max(1, side * min(VIEW, max(file.shape)) // max(file.shape)) for side in file.shape]
        image = Image.fromarray(file.read(1, out_shape=tuple(shape)))
        image.putpalette([level for _, colour in sorted(file.colormap(1).items()) for level in colour], "RGBA")
    image.save(contents := io.BytesIO(), "PNG")
    return Picture(contents.getvalue())


def claim_picture(path: Location, origin: Origin, overwrite: bool = False) -> Output:
    if Path(path).suffix.lower() != ".png":
        raise PriorsamError(f"{path} must end in .png.")
    return Output(path, origin, overwrite=overwrite)


def save_panels(
    output: Output, panels: Sequence[tuple[str, np.ndarray]], columns: int, classes: Sequence[LandClass] = ()
) -> None:
    """Titled RGB pictures in a grid, with a legend of `classes`."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = -(-len(panels) // columns)
    figure = Figure((PANEL_INCHES * columns, (PANEL_INCHES + 0.3) * rows + 0.4), layout="constrained")
    for i, (title, picture) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, i)
        axes.imshow(picture)
        axes.set_title(literal(title), fontsize=10)
        axes.set_axis_off()
    if classes:
        patches = [Patch(facecolor=colour / 255, edgecolor="grey") for colour in class_palette(classes)[: len(classes)]]
        figure.legend(
            patches, [literal(land.name) for land in classes], loc="outside lower center", ncols=8, frameon=False
        )
    save_figure(output, figure)


def save_figure(output: Output, figure: "Figure") -> None:
    with output.writing() as partial:
        figure.savefig(partial, format="png", dpi=DPI, metadata={"Comment": str(output.stamp)})


def literal(text: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return text.replace("$", r"\$")
