"""The ground that vector labels seem to have surveyed."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely

from priorsam.pipeline.geometry.shapes import cell_polygons, tiles_under, transformed
from priorsam.pipeline.geometry.tiles import Tiling, Window
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.vectors.features import Features

CHIP = 2048  # pixels a side. Up to this size, an image with its own label file is labelled all over
CELL, GAP, RIM = 128, 256, 2  # pixels: around a feature, between features, and past the outermost


def surveyed(
    scenes: Sequence[Scene],
    shapes: Sequence[np.ndarray],
    is_own: Sequence[bool],
    outlines: Sequence[Features | None] | None,
) -> list[shapely.Geometry | None]:
    """In each scene's pixels: the hull of its file's features, less wide gaps. None for all of the scene."""
    images = [shapely.box(*Window(0, 0, *scene.imagery.grid.shape).bounds) for scene in scenes]
    if outlines:
        areas = [shapely.union_all(each.shapes if each else []) for each in outlines]
    else:
        shapes = [own[shapely.intersects(own, image)] for own, image in zip(shapes, images, strict=True)]
        corners = defaultdict(list)
        for scene, own in zip(scenes, shapes, strict=True):
            grid = scene.imagery.grid
            corners[scene.label, grid.wkt].append(
                transformed(shapely.geometrycollections(list(own) or [None]).convex_hull, grid.transform)
            )
        hulls = {key: shapely.geometrycollections(each).convex_hull for key, each in corners.items()}
        areas = [
            image if whole else _around(own, scene, hulls[scene.label, scene.imagery.grid.wkt])
            for scene, own, image, whole in zip(scenes, shapes, images, is_own, strict=True)
        ]
    return [None if area.covers(image) else area & image for area, image in zip(areas, images, strict=True)]


def _around(shapes: np.ndarray, scene: Scene, hull: shapely.Geometry) -> shapely.Geometry:
    grid = scene.imagery.grid
    touched = tiles_under(shapely.buffer(shapes, 1, quad_segs=1), Tiling(grid.shape, CELL))
    if max(grid.shape) <= 2 * GAP:  # no gap can be wider than the image
        touched |= touched.any()
    closed = (
        shapely.union_all(cell_polygons(touched, CELL)).buffer(GAP, join_style="mitre").buffer(-GAP, join_style="mitre")
    )
    return closed & transformed(hull, ~grid.transform).buffer(RIM, join_style="mitre")
