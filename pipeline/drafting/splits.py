"""Proposing areas of interest, and splits that share no ground."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from priorsam.pipeline.drafting.classes import scene_features
from priorsam.pipeline.scenes.grid import Grid
from priorsam.pipeline.scenes.ground import ground_of, overlaps
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.shapes import cell_polygons, onto_grid, tiles_under
from priorsam.pipeline.scenes.tiles import Tiling, Window
from priorsam.pipeline.scenes.vectors import is_vector

CUTS = {"train": (0, 0.7), "val": (0.7, 0.85), "test": (0.85, 1)}
MIN_GROUPS = 6  # with fewer separate places, each is cut in three
CELL, GAP, RIM = 128, 256, 2  # pixels: around a feature, between features, and past the outermost


@dataclass(frozen=True)
class Share:
    scene: Scene
    split: str
    area: shapely.Geometry | None
    """In the scene's pixels. None for all of it."""


def propose_splits(scenes: Sequence[Scene]) -> Iterator[Share]:
    groups = _overlapping_groups(scenes)
    if len(groups) < MIN_GROUPS:
        for group in groups:
            yield from _cut(group)
        return
    for i, group in enumerate(sorted(groups, key=lambda group: group[0].fingerprint)):
        split = next(name for name, (_, end) in CUTS.items() if (i + 0.5) / len(groups) < end)
        for scene in group:
            yield Share(scene, split, _surveyed(scene)[0] if is_vector(str(scene.label)) else None)


def _overlapping_groups(scenes: Sequence[Scene]) -> list[list[Scene]]:
    grounds = [ground_of(scene) for scene in scenes]
    pairs = np.array(overlaps(grounds, grounds), int).reshape(-1, 2)
    _, numbers = connected_components(
        coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(scenes),) * 2), directed=False
    )
    groups = defaultdict(list)
    for scene, number in zip(scenes, numbers, strict=True):
        groups[number].append(scene)
    return list(groups.values())


def _surveyed(scene: Scene) -> tuple[shapely.Geometry, np.ndarray]:
    """The ground that seems to be labelled, and points spread over it as the labels are."""
    tiling = Tiling(scene.imagery.grid.shape, CELL)
    image = shapely.box(*Window(0, 0, *tiling.scene_shape).bounds)
    if not is_vector(str(scene.label)):
        return image, shapely.centroid([shapely.box(*window.bounds) for window in tiling.windows(scene.tiles(CELL))])
    shapes = np.concatenate([features.shapes for features in scene_features(scene).values()])
    shapes = shapely.intersection(shapes[shapely.intersects(shapes, image)], image)
    cells = shapely.union_all(cell_polygons(tiles_under(shapely.buffer(shapes, 1, quad_segs=1), tiling), CELL))
    closed = cells.buffer(GAP, join_style="mitre").buffer(-GAP, join_style="mitre")
    hull = shapely.convex_hull(shapely.geometrycollections(shapes)).buffer(RIM, join_style="mitre")
    return closed & hull & image, shapely.centroid(shapes)


def _cut(group: Sequence[Scene]) -> Iterator[Share]:
    """Three strips across the longer side, drawn once for all the images of one place."""
    frame: Grid = group[0].imagery.grid
    surveys = [_surveyed(scene) for scene in group]
    on_frame = [
        onto_grid(np.array([area, *spots]), scene.imagery.grid, frame)
        for scene, (area, spots) in zip(group, surveys, strict=True)
    ]
    points = shapely.get_coordinates(np.concatenate([shapes[1:] for shapes in on_frame]))
    if not len(points):
        return
    bounds = shapely.total_bounds([shapes[0] for shapes in on_frame]).reshape(2, 2)
    axis = int(np.ptp(bounds, axis=0).argmax())
    # The area's own ends count too, so that a few labels still give three strips.
    places = np.concatenate([points[:, axis], bounds[:, axis]])
    for split, shares in CUTS.items():
        strip = bounds.copy()
        strip[:, axis] = np.quantile(places, shares).round()
        for scene, (area, _) in zip(group, surveys, strict=True):
            outline = np.array([shapely.segmentize(shapely.box(*strip.ravel()), 1024)])
            yield Share(scene, split, area & onto_grid(outline, frame, scene.imagery.grid)[0])
