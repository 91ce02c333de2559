"""The ground that a scene covers, so that no test is scored on ground that training saw."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import shapely
from affine import Affine
from rasterio._err import CPLE_BaseError

from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.shapes import cell_polygons, reprojected, transformed
from priorsam.pipeline.scenes.tiles import Tiling, Window, positions
from priorsam.pipeline.settings import Settings

TILE, CELL = 512, 16


class Ground(Settings):
    scene: str
    split: str | None
    fingerprint: str
    in_image: str
    """WKT, with the image as the unit square."""
    on_earth: str | None
    """WKT, in longitude and latitude."""


def ground_of(scene: Scene) -> Ground:
    grid = scene.imagery.grid
    outline = _valid_outline(scene) if scene.imagery.has_gaps else shapely.box(*Window(0, 0, *grid.shape).bounds)
    if scene.area is not None:
        outline = outline & shapely.union_all(scene.area.geometries)
    outline = outline.buffer(-1, join_style="mitre")  # neighbours touch, and that is no overlap
    try:
        in_crs = transformed(shapely.segmentize(outline, 4096), grid.transform)
        on_earth = shapely.make_valid(reprojected(in_crs, grid.crs, "EPSG:4326")).wkt if grid.is_georeferenced else None
    except CPLE_BaseError:  # a whole-disc image has corners in space
        on_earth = None
    in_image = transformed(outline, ~Affine.scale(*grid.shape[::-1])).wkt
    return Ground(
        scene=scene.name, split=scene.split, fingerprint=scene.fingerprint, in_image=in_image, on_earth=on_earth
    )


def overlaps(first: Sequence[Ground], second: Sequence[Ground]) -> Iterator[tuple[Ground, Ground]]:
    """Pairs that share ground: as one image, or as two that lie on each other."""
    pairs: set[tuple[int, int]] = set()
    by_image = defaultdict(list)
    for j, ground in enumerate(second):
        by_image[ground.fingerprint].append(j)
    for i, ground in enumerate(first):
        same = by_image.get(ground.fingerprint, [])
        pairs.update(
            (i, j) for j in same if shapely.intersects(*shapely.from_wkt([ground.in_image, second[j].in_image]))
        )
    ours, theirs = (shapely.from_wkt(np.array([g.on_earth for g in grounds], object)) for grounds in (first, second))
    pairs.update(map(tuple, shapely.STRtree(theirs).query(ours, "intersects").T.tolist()))
    return ((first[i], second[j]) for i, j in sorted(pairs))


def leaks(grounds: Sequence[Ground]) -> list[str]:
    """Faults for ground that lies in two of train, val and test."""
    splits = {split: [ground for ground in grounds if ground.split == split] for split in ("train", "val", "test")}
    return [
        f"The {a.split} scene '{a.scene}' and the {b.split} scene '{b.scene}' cover the same ground. "
        "Move one to the other's split, or part them with `aoi`."
        for first, second in (("train", "val"), ("train", "test"), ("val", "test"))
        for a, b in overlaps(splits[first], splits[second])
    ]


def _valid_outline(scene: Scene) -> shapely.Geometry:
    """Wholly valid cells. Two flights may interlock, so their bounding boxes would overlap where they do not."""
    tiling = Tiling(scene.imagery.grid.shape, TILE)
    full = np.zeros(tiling.shape, bool)
    parts = []
    for tile in positions(scene.tiles(TILE)):
        window = tiling.window(*tile)
        valid = scene.imagery.valid(window)
        full[tile] = valid.all()
        if not full[tile]:
            valid = np.pad(valid, [(0, -side % CELL) for side in window.shape], constant_values=True)
            cells = valid.reshape(-1, CELL, valid.shape[1] // CELL, CELL).min((1, 3))
            parts += cell_polygons(cells, CELL, window.top, window.left)
    outline = shapely.union_all(parts + cell_polygons(full, TILE))
    return outline & shapely.box(*Window(0, 0, *tiling.scene_shape).bounds)
