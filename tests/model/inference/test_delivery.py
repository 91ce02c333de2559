"""What goes to a client beside the map: legends, clean polygons and tables of areas."""

import csv
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.features
import shapely
from affine import Affine
from helpers import COLOURS, ORIGIN, blocks, picture, read, write, write_layer
from scipy import ndimage

import priorsam
from priorsam.model.run import Run
from priorsam.pipeline.rasters.raster import Raster

TRUTH = blocks(150, 210, seed=7)
PIXEL = 0.25 / 0.9996**2  # square metres, on UTM's central meridian
NAMES = ("<b>field</b>", 'roof, "o\'ld"', "=1+1")


@pytest.fixture
def mapped(trained, tmp_path, monkeypatch):
    """Maps with a run whose class names mean something in XML, CSV, SQL and a spreadsheet."""
    monkeypatch.chdir(tmp_path)
    run = Run.open(shutil.copytree(trained.run, "run"))
    classes = tuple(
        land.model_copy(update={"name": name}) for land, name in zip(run.record.classes, NAMES, strict=True)
    )
    Run("run", run.record.model_copy(update={"classes": classes})).save_record()
    write("a.tif", picture(TRUTH))
    return lambda source="a.tif", out="map.tif", **flags: priorsam.predict(
        "run", source, out, options=trained.options(), **flags
    )


def table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def layer(path):
    meta, _, wkb, columns = pyogrio.raw.read(path, layer=0)
    return shapely.from_wkb(wkb), dict(zip(meta["fields"], columns, strict=True))


def test_gdal_reads_the_legend_and_a_geopackage_has_its_style(mapped):
    mapped(vector="it's.gpkg")
    rows = ElementTree.fromstring(Raster("map.tif").vrt).iterfind("*/GDALRasterAttributeTable/Row")
    assert [[cell.text for cell in row] for row in rows] == [
        [str(i), NAMES[i], *map(str, COLOURS[i])] for i in range(3)
    ]
    with closing(sqlite3.connect("it's.gpkg")) as database:
        [(name, style)] = database.execute("SELECT f_table_name, styleQML FROM layer_styles WHERE useAsDefault")
    assert name == "it's" and [each.get("value") for each in ElementTree.fromstring(style).iter("category")] == list(
        NAMES
    )


def test_areas_equal_a_count_of_the_pixels_in_all_and_in_overlapping_zones(mapped):
    zones = [shapely.box(0, 0, 100, 150), shapely.box(50, 20, 300, 60), shapely.box(5000, 0, 5010, 10)]
    mapped(zones=write_layer(Path("z.gpkg"), zones, owner=["a", "a", "b"], name=["@west", "east", "far"]))
    classes = read("map.tif")
    whole, by_zone = table("map.areas.csv"), table("map.zones.csv")
    assert [row["class"] for row in whole] == [*NAMES[:2], "'=1+1"]
    assert [row["zone"] for row in by_zone] == ["'@west"] * 3 + ["east"] * 3
    for rows, part in ((whole, classes), (by_zone[:3], classes[:, :100]), (by_zone[3:], classes[20:60, 50:])):
        counts = np.bincount(part.ravel(), minlength=3)
        assert [int(row["pixels"]) for row in rows] == counts.tolist()
        assert [float(row["area_m2"]) for row in rows] == pytest.approx(counts * PIXEL, rel=1e-5)
        assert [float(row["share"]) for row in rows] == pytest.approx(counts / part.size, abs=1e-6)


def test_a_folders_total_counts_overlapping_ground_once_and_absent_classes_as_zero(mapped, caplog):
    field = picture(np.zeros((100, 100), np.uint8))
    write("in/a.tif", field, mask=np.indices((100, 100))[0] < 80)
    write("in/b.tif", field, transform=ORIGIN @ Affine.translation(60, 0))
    mapped("in", "maps")
    assert [int(row["pixels"]) for row in table("maps/areas.csv")] == [8000 + 10000 - 80 * 40, 0, 0]
    assert "overlap on 801 m²" in caplog.text
    mapped(write("c.tif", field, place=1), "maps")
    assert int(table("maps/areas.csv")[0]["pixels"]) == 24800


@pytest.mark.parametrize("name", ["map.areas.csv", "map.tif.aux.xml"])
def test_an_edited_sidecar_is_kept_and_a_viewed_or_deleted_one_is_made_again(mapped, name):
    mapped()
    original, written = Path(name).read_bytes(), Path("map.tif").stat().st_mtime_ns
    Path(name).unlink()
    mapped()
    assert Path(name).read_bytes() == original and Path("map.tif").stat().st_mtime_ns == written
    with rasterio.open("map.tif") as file:
        file.stats()
    assert b"STATISTICS" in Path("map.tif.aux.xml").read_bytes()
    mapped(min_area=2)
    assert b"STATISTICS" not in Path("map.tif.aux.xml").read_bytes()
    Path(name).write_bytes(edited := original.replace(b"roof", b"house"))
    with pytest.raises(priorsam.PriorsamError, match=f"{name} has been changed"):
        mapped()
    assert Path(name).read_bytes() == edited
    mapped(overwrite=True)
    assert Path(name).read_bytes() == original


def test_a_table_that_we_did_not_write_is_never_replaced(mapped):
    Path("map.areas.csv").write_text("parcel,owner\n")
    with pytest.raises(priorsam.PriorsamError, match="did not write it"):
        mapped(overwrite=True)


def test_the_raster_and_its_polygons_are_cleaned_alike(mapped):
    mapped(vector="v.gpkg", min_area=60)
    classes, (shapes, fields) = read("map.tif"), layer("v.gpkg")
    sizes = [n for value in range(3) for n in np.bincount(ndimage.label(classes == value)[0].ravel())[1:]]
    assert min(sizes) * PIXEL >= 60 and sorted(fields["area_m2"]) == pytest.approx(np.sort(sizes) * PIXEL, rel=1e-5)
    assert shapely.coverage_is_valid(shapes) and shapely.area(shapes).sum() == pytest.approx(TRUTH.size / 4)
    assert len(shapes) < len(layer(mapped(out="raw.tif", vector="raw.gpkg")[1])[0])


def test_only_the_chosen_classes_are_written_and_squared(mapped):
    house = shapely.affinity.rotate(shapely.box(50, 40, 150, 100), 25)
    write("a.tif", picture(rasterio.features.rasterize([house], TRUTH.shape).astype(np.uint8)))
    mapped(vector="v.gpkg", classes=NAMES[1], square=NAMES[1], min_area=20)
    [shape], fields = layer("v.gpkg")
    assert list(fields["class"]) == [NAMES[1]] and len(shape.exterior.coords) == 5
    assert shape.area == pytest.approx(shape.minimum_rotated_rectangle.area, rel=1e-3) == pytest.approx(1500, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"vector": "v.gpkg", "classes": "road"}, "no class 'road'"),
        ({"square": "=1+1"}, "Add --vector"),
        ({"min_area": -1}, "cannot be -1"),
        ({"zones": "far.gpkg"}, "wholly outside"),
        ({"zones": "far.gpkg", "zone_field": "x"}, "no field 'x'"),
        ({"source": "plain.png", "min_area": 1}, "no pixel size"),
        ({"min_areas": 1}, "unknown key"),
    ],
)
def test_bad_requests_are_refused_before_any_work(mapped, flags, message):
    write_layer(Path("far.gpkg"), [shapely.box(9000, 0, 9010, 10)], name=["far"])
    write("plain.png", picture(TRUTH))
    with pytest.raises(priorsam.PriorsamError, match=message):
        mapped(**flags)
    assert not Path("map.tif").exists()
