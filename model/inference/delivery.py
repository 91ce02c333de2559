"""The files of one scene's map, and the totals of a folder of maps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import shapely

from priorsam.model.inference.predictor import Piece
from priorsam.pipeline.basics.files import locked
from priorsam.pipeline.basics.progress import log
from priorsam.pipeline.geometry.grid import Grid
from priorsam.pipeline.labels.legends import legend_of
from priorsam.pipeline.manifests.manifest import IGNORE, MAX_CLASSES, LandClass
from priorsam.pipeline.maps.areas import Areas, Zones, earlier_overlaps, measure
from priorsam.pipeline.maps.polygons import trace
from priorsam.pipeline.maps.sieve import sieved
from priorsam.pipeline.maps.squaring import trace_squared
from priorsam.pipeline.outputs.legends import LegendOutput, class_style
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.outputs.pictures import class_palette
from priorsam.pipeline.outputs.rasters import Draft, scratch_folder
from priorsam.pipeline.outputs.texts import RECORDS, TableOutput
from priorsam.pipeline.outputs.vectors import Batch, in_batches, write_features
from priorsam.pipeline.rasters.raster import Raster

KINDS: dict[str, type[Output]] = {"legend": LegendOutput, "areas": TableOutput, "zones": TableOutput}
"""The sidecars, which are made from the finished map."""


@dataclass(frozen=True)
class Finish:
    """What is done to a map after the network."""

    classes: Sequence[LandClass]
    min_area: float
    simplify: float
    shown: Sequence[int]
    """The classes that get polygons."""
    squared: Sequence[int]
    zones: Zones | None

    def made_with(self, kind: str) -> object:
        polygons, zones = (self.simplify + 0.0, self.shown, self.squared), self.zones
        return self.min_area + 0.0, {"vector": polygons, "zones": zones and (zones.identity, zones.field)}.get(kind)

    def write_map(self, pieces: Iterable[Piece], grid: Grid, outputs: Mapping[str, Output]) -> None:
        """`outputs` holds the `map`, and may hold its `confidence` and `vector`."""
        with scratch_folder(outputs["map"].path.parent) as scratch:
            with (
                self._draft(scratch / "map.tif", grid, outputs["map"]) as classes,
                Draft(scratch / "confidence.tif", grid, "uint8", IGNORE, outputs.get("confidence")) as confidence,
            ):
                confidence.dataset.set_band_description(1, "confidence, per cent")
                for window, piece in pieces:
                    classes.write(window, piece[0])
                    if outputs.keys() & {"confidence", "vector"}:
                        confidence.write(window, piece[1])
            if self.min_area:
                raw = Raster(classes.path.as_posix())
                with self._draft(scratch / "clean.tif", grid, outputs["map"]) as classes:
                    for window, values in sieved(raw, self.min_area):
                        classes.write(window, values)
            if (vector := outputs.get("vector")) and not vector.done:
                batches = self._polygons(Raster(classes.path.as_posix()), Raster(confidence.path.as_posix()), scratch)
                write_features(vector, batches, grid, style=class_style(self.classes, self.shown))
            confidence.publish(overviews="average")
            classes.publish()

    def write_sidecars(self, outputs: Mapping[str, Output]) -> None:
        """All of them for a new map, since a GIS may have cached the old one's statistics in the legend."""
        due = {kind: output for kind, output in outputs.items() if not (output.done and outputs["map"].done)}
        if isinstance(legend := due.get("legend"), LegendOutput):
            legend.write_classes(self.classes)
        if due.keys() & {"areas", "zones"}:
            names = [land.name for land in self.classes]
            _write_tables(measure(Raster(outputs["map"].path.as_posix()), names, self.zones), due)

    def totals(self, folder: Path, overwrite: bool, made_with: object = None) -> dict[str, Output]:
        kinds = ["areas", "zones"][: 1 + bool(self.zones)]
        return {kind: TableOutput(folder / f"{kind}.csv", Origin(), made_with, overwrite=overwrite) for kind in kinds}

    def write_totals(self, folder: Path, overwrite: bool) -> None:
        """Over all our maps in the folder, whichever command wrote them."""
        with locked(folder / RECORDS):
            stems = (str(table).removesuffix(".areas.csv") for table in sorted(folder.rglob("*.areas.csv")))
            maps = [path for stem in stems for path in (Path(f"{stem}.tif"), Path(f"{stem}.png")) if path.exists()]
            states = [(path.relative_to(folder), path.stat().st_size, path.stat().st_mtime_ns) for path in maps]
            outputs = self.totals(folder, overwrite, (states, self.made_with("zones")))
            if maps and not all(output.done for output in outputs.values()):
                _write_tables(total_areas(maps, self.zones), outputs)

    def _draft(self, path: Path, grid: Grid, output: Output) -> Draft:
        draft = Draft(path, grid, "uint8", IGNORE, output, {f"CLASS_{i}": c.name for i, c in enumerate(self.classes)})
        draft.dataset.write_colormap(1, dict(enumerate(map(tuple, class_palette(self.classes).tolist()))))
        draft.dataset.set_band_description(1, "class")
        return draft

    def _polygons(self, classes: Raster, confidence: Raster, scratch: Path) -> Iterator[Batch]:
        grid, table = classes.grid, np.full(256, MAX_CLASSES, np.uint8)  # the classes that are not shown become one
        table[[*self.shown, IGNORE]] = [*self.shown, IGNORE]
        if self.squared:
            least = self.min_area / prod(grid.pixel_size or (1, 1))
            regions = trace_squared(classes, self.squared, scratch, self.simplify, confidence, table, least)
        else:
            regions = trace(classes, self.simplify, confidence, table)
        shown = ((region.shape, region) for region in regions if region.value != MAX_CLASSES)
        for shapes, batch in in_batches(shown):
            yield (
                # With no neighbours, a polygon needs no vertex along a straight edge.
                shapely.simplify(shapes, 1e-6) if len(self.shown) == 1 else shapes,
                {
                    "class": np.array([self.classes[region.value].name for region in batch], object),
                    "value": np.array([region.value for region in batch], np.int64),
                    f"area_{grid.area_unit}": np.array([region.area for region in batch]),
                    "confidence": np.array([region.mean / 100 for region in batch]).round(3),
                },
            )


def total_areas(maps: Sequence[Path], zones: Zones | None = None) -> Areas:
    """Ground that several maps cover counts once, as the first of them has it."""
    total, rasters, twice = Areas(), [Raster(path.as_posix()) for path in maps], 0.0
    for raster, earlier in zip(rasters, earlier_overlaps(rasters), strict=True):
        legend = legend_of(raster)
        names = [legend[str(i)].name if str(i) in legend else str(i) for i in range(len(legend))]
        total.add(own := measure(raster, names, zones, earlier))
        twice += measure(raster, names, None).square_metres - own.square_metres if earlier else 0
    if twice:
        log.warning(
            "The maps overlap on %s m². The total counts that ground once, as the first map by name has it.",
            f"{twice:,.0f}",
        )
    return total


def _write_tables(areas: Areas, outputs: Mapping[str, Output]) -> None:
    for kind, rows in (("areas", areas.rows), ("zones", areas.zone_rows)):
        if isinstance(table := outputs.get(kind), TableOutput):
            table.write_rows(rows())
