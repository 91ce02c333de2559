"""Polygons from a raster of classes or ids."""

from pathlib import Path

import numpy as np
import rasterio
import rasterio.features
import shapely

from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.raster import open_dataset
from priorsam.pipeline.scenes.shapes import transformed


def trace(raster: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each connected region in pixel coordinates, and its value. GDAL reads line by line, so no window cuts one."""
    with open_dataset(str(raster)) as dataset:
        regions = (
            region for region in rasterio.features.shapes(rasterio.band(dataset, 1)) if region[1] != dataset.nodata
        )
        found = [(shapely.geometry.shape(outline), value) for outline, value in regions]
        in_pixels = transformed(np.array([shape for shape, _ in found], object), ~dataset.transform)
    return shapely.transform(in_pixels, np.round), np.array([value for _, value in found], np.int64)


def simplified(shapes: np.ndarray, pixels: float) -> np.ndarray:
    """Neighbours keep a common edge. That needs common vertices, so each pixel's corner is made one first."""
    return (
        shapely.coverage_simplify(shapely.transform(shapely.segmentize(shapes, 1), np.round), pixels)
        if len(shapes)
        else shapes
    )


def area_field(shapes: np.ndarray, grid: Grid) -> dict[str, np.ndarray]:
    """Square metres on the ground where the pixel size is known, and pixels otherwise."""
    size = grid.pixel_size
    return {"area_m2": shapely.area(shapes) * size[0] * size[1]} if size else {"area_px": shapely.area(shapes)}
