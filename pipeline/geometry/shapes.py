"""Between geometry and pixels."""

from functools import partial

import numpy as np
import rasterio.features
import rasterio.warp
import shapely
from affine import Affine
from rasterio.crs import CRS

from priorsam.pipeline.geometry.grid import Grid, is_on_earth
from priorsam.pipeline.geometry.tiles import Tiling, Window


def burn(tree: shapely.STRtree, window: Window, values: np.ndarray | None = None, fill: int = 0) -> np.ndarray:
    """Shapes in pixel coordinates as a window of their `values`, or of ones. Later shapes lie on top."""
    out = np.full(window.shape, fill, np.uint8 if values is None else values.dtype)
    near = np.sort(tree.query(shapely.box(*window.bounds)))
    # Clipped first, so that a shape as large as the scene costs little in each window.
    clipped = shapely.clip_by_rect(tree.geometries[near], *window.grown(1).bounds)
    shapes = [(shape, 1 if values is None else values[i]) for i, shape in zip(near, clipped, strict=True) if shape.area]
    if shapes:
        rasterio.features.rasterize(shapes, out=out, transform=Affine.translation(window.left, window.top))
    return out


def tiles_under(shapes: np.ndarray, tiling: Tiling) -> np.ndarray:
    """The tiles that any of these shapes, in pixel coordinates, touch."""
    out = np.zeros(tiling.shape, np.uint8)
    if solid := [shape for shape in shapes if shape.area]:
        rasterio.features.rasterize(solid, out=out, transform=Affine.scale(tiling.size), all_touched=True)
    return out.view(bool)


def cell_polygons(cells: np.ndarray, size: int, top: int = 0, left: int = 0) -> list[shapely.Geometry]:
    """The outlines of the true cells of a grid, in pixels."""
    transform = Affine.translation(left, top) @ Affine.scale(size)
    return [
        shapely.geometry.shape(shape)
        for shape, _ in rasterio.features.shapes(cells.view(np.uint8), cells, transform=transform)
    ]


def onto_grid(shapes: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """From one raster's pixels to another's."""
    if source == target:
        return shapes
    if not (source.is_placed and target.is_placed):  # then they are one picture
        return transformed(shapes, Affine.scale(*np.divide(target.shape, source.shape)[::-1]))
    shapes, systems = shapely.transform(shapes, source.to_world), (source.world_crs, target.world_crs)
    if all(map(is_on_earth, systems)) and systems[0] != systems[1]:
        shapes = reprojected(shapes, *systems)
    return shapely.transform(shapes, partial(target.to_world, inverse=True))


def transformed[Shapes](shapes: Shapes, transform: Affine) -> Shapes:
    matrix = np.reshape(transform[:6], (2, 3))
    return shapely.transform(shapes, lambda xy: xy @ matrix[:, :2].T + matrix[:, 2])


def reprojected[Shapes](shapes: Shapes, source: CRS | str, target: CRS | str) -> Shapes:
    def project(xy: np.ndarray) -> np.ndarray:
        runs = (xy[start : start + 2**16] for start in range(0, len(xy), 2**16))  # rasterio answers in Python lists
        return np.concatenate(
            [xy[:0], *(np.column_stack(rasterio.warp.transform(source, target, *run.T)) for run in runs)]
        )

    return shapely.transform(shapes, project)
