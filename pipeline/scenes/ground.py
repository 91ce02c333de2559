"""The ground that a scene covers. Splits, the hold-out and `evaluate` all ask here whether two scenes share any."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np
import shapely
from affine import Affine
from rasterio._err import CPLE_BaseError

from priorsam.pipeline.basics.settings import Settings
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.grid import Grid, is_on_earth
from priorsam.pipeline.geometry.shapes import cell_polygons, reprojected, transformed
from priorsam.pipeline.geometry.tiles import Tiling, Window, positions
from priorsam.pipeline.scenes.scene import Scene

TILE, CELL = 512, 16


class Ground(Settings):
    scene: str
    split: str | None
    fingerprint: str
    in_image: str
    """WKT, with the image as the unit square."""
    on_earth: str | None
    """WKT, in longitude and latitude."""
    in_world: str | None = None
    """WKT in the image's own coordinates, which are all that a site grid or a file with no CRS has."""
    site: str | None = None
    """The name of the site grid."""


def ground_of(scene: Scene) -> Ground:
    grid = scene.imagery.grid
    outline = _valid_outline(scene) if scene.imagery.has_gaps else shapely.box(*Window(0, 0, *grid.shape).bounds)
    if scene.area is not None:
        outline = outline & shapely.union_all(scene.area.geometries)
    return ground_of_grid(grid, scene.name, scene.split, scene.fingerprint, outline)


def ground_of_grid(
    grid: Grid, name: str, split: str | None, fingerprint: str, outline: shapely.Geometry | None = None
) -> Ground:
    """That of an `outline` in the grid's pixels, or of all of them."""
    outline = shapely.box(*Window(0, 0, *grid.shape).bounds) if outline is None else outline
    outline = outline.buffer(-1, join_style="mitre")  # neighbours touch, and that is no overlap
    crs, in_world, on_earth = grid.world_crs, None, None
    if grid.is_placed:
        in_world = shapely.transform(shapely.segmentize(outline, max(grid.shape) / 8), grid.to_world)
    if in_world and is_on_earth(crs):
        with suppress(CPLE_BaseError):  # a whole-disc image has corners in space
            on_earth = _unwrapped(reprojected(in_world, crs, "EPSG:4326"))
    return Ground(
        scene=name,
        split=split,
        fingerprint=fingerprint,
        in_image=transformed(outline, ~Affine.scale(*grid.shape[::-1])).wkt,
        on_earth=on_earth.wkt if on_earth else None,
        in_world=shapely.make_valid(in_world).wkt if in_world else None,
        site=crs.to_wkt().split('"')[1].casefold() if crs and not is_on_earth(crs) else None,
    )


def overlaps(first: Sequence[Ground], second: Sequence[Ground]) -> list[tuple[int, int]]:
    """The positions of pairs that share ground: as one image, on the Earth, or in coordinates that may be the same."""
    pairs: set[tuple[int, int]] = set()
    by_image = defaultdict(list)
    for j, ground in enumerate(second):
        by_image[ground.fingerprint].append(j)
    for i, ground in enumerate(first):
        same = by_image.get(ground.fingerprint, [])
        pairs.update(
            (i, j) for j in same if shapely.intersects(*shapely.from_wkt([ground.in_image, second[j].in_image]))
        )
    pairs.update(_meeting([g.on_earth for g in first], [g.on_earth for g in second]))
    if any(ground.in_world and not ground.on_earth for ground in (*first, *second)):
        meeting = _meeting([g.in_world for g in first], [g.in_world for g in second])
        pairs.update((i, j) for i, j in meeting if _may_share_coordinates(first[i], second[j]))
    return sorted(pairs)


def _meeting(first: list[str | None], second: list[str | None]) -> list[tuple[int, int]]:
    ours, theirs = (shapely.from_wkt(np.array(outlines, object)) for outlines in (first, second))
    return list(map(tuple, shapely.STRtree(theirs).query(ours, "intersects").T.tolist()))


def _may_share_coordinates(a: Ground, b: Ground) -> bool:
    """A file that has lost its CRS may be in any."""
    return any(not g.on_earth and not g.site for g in (a, b)) or (a.site is not None and a.site == b.site)


def _unwrapped(outline: shapely.Geometry) -> shapely.Geometry:
    """An outline across the antimeridian lies at both ends of the map, and not on all the longitudes between."""
    longitudes = shapely.get_coordinates(outline)[:, 0]
    if np.abs(np.diff(longitudes)).max() <= 180 and np.abs(longitudes).max() <= 180:
        return shapely.make_valid(outline)
    east = shapely.make_valid(shapely.transform(outline, lambda xy: np.column_stack([xy[:, 0] % 360, xy[:, 1]])))
    return shapely.union(east, transformed(east, Affine.translation(-360, 0)))


def leaks(grounds: Sequence[Ground]) -> list[str]:
    """Faults for ground that lies in two of train, val and test."""
    splits = {split: [ground for ground in grounds if ground.split == split] for split in ("train", "val", "test")}
    return [
        f"The {a} scene '{splits[a][i].scene}' and the {b} scene '{splits[b][j].scene}' cover the same ground. "
        "Move one to the other's split, or part them with `aoi`."
        for a, b in combinations(splits, 2)
        for i, j in overlaps(splits[a], splits[b])
    ]


def require_unseen(scenes: Sequence[Scene], seen: Sequence[Ground], run: object) -> None:
    """A val scene may not lie on ground that a run trained on, nor a test scene on any that it saw."""
    scenes, recorded = [scene for scene in scenes if scene.split != "train"], {ground.fingerprint for ground in seen}
    grounds = [ground_of(s).model_copy(update={"fingerprint": s.known_as(recorded) or s.fingerprint}) for s in scenes]
    for i, j in overlaps(grounds, seen):
        if grounds[i].split != seen[j].split:
            raise PriorsamError(
                f"{run} has seen the ground of the {grounds[i].split} scene '{grounds[i].scene}', "
                f"as its {seen[j].split} scene '{seen[j].scene}'. Score on other ground."
            )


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
