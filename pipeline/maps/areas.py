"""How much ground each class of a map covers: in all, in each zone, and over maps that may overlap."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely

from priorsam.pipeline.basics.files import redact
from priorsam.pipeline.basics.tables import Table, percent
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.shapes import burn, cell_polygons, onto_grid
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.manifests.manifest import IGNORE
from priorsam.pipeline.rasters.imagery import Imagery
from priorsam.pipeline.rasters.raster import Raster
from priorsam.pipeline.scenes.ground import ground_of_grid, overlaps
from priorsam.pipeline.vectors.features import class_keys, features_on, stored
from priorsam.pipeline.vectors.layers import layers_of, vector_fingerprint

BLOCK = 1024
Zone = tuple[int, str]
"""A feature's id and its name."""


class Zones:
    def __init__(self, location: str, name_field: str | None) -> None:
        self.location, self.label, self.identity = location, redact(location), vector_fingerprint(location)
        if len(layers := layers_of(location)) != 1:
            raise PriorsamError(f"{self.label} has {len(layers)} layers. Save the zones as a file of one layer.")
        first = stored(location, None, max_features=1000)
        if (shapely.get_dimensions(first.shapes) < 2).any():
            raise PriorsamError(f"{self.label} holds points or lines, and zones are polygons.")
        if name_field and name_field not in first.fields:
            raise PriorsamError(
                f"{self.label} has no field '{name_field}'. Give --zone-field one of: {', '.join(first.fields)}."
            )

        def merit(name: str) -> tuple[bool, ...]:
            values = first.fields[name]
            is_distinct = len(set(class_keys(values)) - {""}) == len(set(first.numbers.tolist()))
            return "name" in name.lower(), is_distinct, values.dtype == object

        named = [name for name, values in first.fields.items() if values.dtype.kind != "f" and any(merit(name)[:2])]
        self.field = name_field or max(named, key=merit, default=None)

    def on(self, imagery: Imagery) -> tuple[shapely.STRtree, list[Zone]]:
        features = features_on(self.location, None, imagery)
        names = class_keys(features.fields[self.field] if self.field else features.numbers)
        return shapely.STRtree(features.shapes), list(zip(features.numbers.tolist(), names, strict=True))


@dataclass
class Areas:
    """Pixels and square metres, by class name."""

    is_metric: bool = True
    whole: dict[str, np.ndarray] = field(default_factory=dict)
    zones: dict[Zone, dict[str, np.ndarray]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, other: "Areas") -> None:
        self.is_metric &= other.is_metric
        for ours, theirs in ((self.whole, other.whole), *((self.zones[z], each) for z, each in other.zones.items())):
            _add(ours, theirs)

    @property
    def square_metres(self) -> float:
        return float(sum(sums[1] for sums in self.whole.values()))

    def rows(self) -> list[Sequence[object]]:
        return [("class", "pixels", "area_m2", "area_ha", "share"), *self._rows(self.whole)]

    def zone_rows(self) -> list[Sequence[object]]:
        rows = [(zone[1], zone[0], *row) for zone in sorted(self.zones) for row in self._rows(self.zones[zone])]
        return [("zone", "feature", *self.rows()[0]), *rows]

    def table(self) -> Table:
        rows = [
            (name, f"{hectares:,.2f}" if self.is_metric else f"{pixels:,}", percent(share))
            for name, pixels, _, hectares, share in self._rows(self.whole)
        ]
        return Table("Areas", ("class", "hectares" if self.is_metric else "pixels", "share"), rows)

    def _rows(self, sums: dict[str, np.ndarray]) -> Iterator[tuple]:
        unit = int(self.is_metric)
        total = sum(each[unit] for each in sums.values()) or 1
        for name in self.whole:
            pixels, metres = own = sums.get(name, np.zeros(2)).tolist()
            area = (round(metres, 4), round(metres / 1e4, 8)) if self.is_metric else (None, None)
            yield name, int(pixels), *area, round(own[unit] / total, 8)


def measure(raster: Raster, names: Sequence[str], zones: Zones | None, counted: Sequence[Raster] = ()) -> Areas:
    """Ground that the maps `counted` cover is left out."""
    grid, empty = raster.grid, np.zeros((len(names), 2))
    areas = Areas(grid.pixel_size is not None, dict(zip(names, empty, strict=True)))
    covered = shapely.STRtree([part for other in counted for part in onto_grid(_outline(other), other.grid, grid)])
    tree, owners = zones.on(Imagery(raster, nodata=False)) if zones else (shapely.STRtree([]), [])

    def sums(classes: np.ndarray, ground: np.ndarray) -> dict[str, np.ndarray]:
        columns = (np.bincount(classes.ravel(), weights, 256) for weights in (None, ground.ravel()))
        return dict(zip(names, np.column_stack(list(columns)), strict=False))

    for window, classes in raster.blocks(BLOCK, IGNORE):
        ground = grid.ground_areas(window)
        classes = np.where(burn(covered, window), IGNORE, classes) if counted else classes
        _add(areas.whole, sums(classes, ground))
        for i in tree.query(shapely.box(*window.bounds), "intersects"):  # one at a time, since zones may overlap
            left, top, right, bottom = np.floor(tree.geometries[i].bounds).astype(int).tolist()
            part = Window(top, left, bottom - top + 1, right - left + 1).intersection(window)
            if all(part.shape):
                inside, there = burn(shapely.STRtree(tree.geometries[i : i + 1]), part) > 0, part.within(window)
                _add(areas.zones[owners[i]], sums(classes[there][inside], ground[there][inside]))
    return areas


def earlier_overlaps(rasters: Sequence[Raster]) -> list[list[Raster]]:
    """For each map, those before it that may share its ground."""
    grounds = [ground_of_grid(raster.grid, raster.location, None, raster.location) for raster in rasters]
    earlier: list[list[Raster]] = [[] for _ in rasters]
    for i, j in overlaps(grounds, grounds):
        earlier[i] += [rasters[j]] if j < i else []
    return earlier


def _outline(raster: Raster) -> np.ndarray:
    blocks = raster.blocks(BLOCK, IGNORE)
    parts = [part for w, classes in blocks for part in cell_polygons(classes != IGNORE, 1, w.top, w.left)]
    return shapely.segmentize(np.array(parts, object), BLOCK / 8)


def _add(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> None:
    for name, sums in theirs.items():
        ours[name] = ours.get(name, 0) + sums
