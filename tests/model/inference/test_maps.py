import io
import zipfile
from itertools import product

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import rasterio
import rasterio.features
import rasterio.warp
import shapely
import torch
from affine import Affine
from helpers import (
    COLOURS,
    NAMES,
    ORIGIN,
    TINY,
    UTM,
    Regions,
    blocks,
    build,
    picture,
    read,
    scene_table,
    write,
    write_manifest,
)
from PIL import Image
from rasterio.control import GroundControlPoint
from rio_cogeo import cog_validate

from priorsam.model.inference import blocks as mapping
from priorsam.model.inference.export import export_onnx
from priorsam.model.inference.predict import Extras, predict
from priorsam.model.inference.predictor import Predictor
from priorsam.model.run import Run
from priorsam.model.training.train import train
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.geometry.grid import Grid
from priorsam.pipeline.geometry.shapes import transformed
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.priors.build import priors_of_array
from priorsam.pipeline.scenes.scene import Scene

TRUTH = blocks(150, 210, seed=7)
PIXELS = picture(TRUTH)


@pytest.fixture
def mapped(trained, tmp_path):
    def run(source, out="map.tif", options=None, **extras):
        return predict(
            trained.run,
            source,
            tmp_path / out,
            options=options or trained.options(priors=tmp_path / "s"),
            extras=Extras(**extras),
        )

    return run


@pytest.mark.parametrize(("shape", "overlap"), [((150, 210), 0.25), ((64, 129), 0.5), ((201, 40), 0.1)])
def test_blocks_of_any_size_give_the_plain_blend_and_vote(trained, monkeypatch, shape, overlap):
    """The image is noise, so that the network is unsure and every window and vote counts."""
    image = picture(blocks(*shape)) // 2 + np.random.default_rng(0).integers(128, size=(3, *shape), dtype=np.uint8)
    predictor = Predictor(trained.run, trained.options(overlap=overlap))
    object.__setattr__(predictor.record, "trust", trust := (0.5, 0, 2))
    sgo, sgb = priors_of_array(np.moveaxis(image, 0, 2), tile=64, options=predictor.options.build)
    mean = np.float32(predictor.record.imagery.mean)[:, None, None]
    layers = [np.pad(each, [(0, 0), (0, 64), (0, 64)]) for each in (image - mean, sgo[None], sgb[None])]
    shared = round(64 * overlap)
    ramp = np.minimum(np.minimum(np.arange(64), np.arange(64)[::-1]) + 0.5, shared) ** 2
    sums = np.zeros((3, shape[0] + 64, shape[1] + 64))
    for top, left in product(*({*range(0, side - 64, 64 - shared), max(side - 64, 0)} for side in shape)):
        pixels, ids, edges = (torch.tensor(each[:, top : top + 64, left : left + 64]) for each in layers)
        logits = predictor.mapper.network(pixels[None] + torch.tensor(mean), ids.unique(return_inverse=True)[1], edges)
        sums[:, top : top + 64, left : left + 64] += logits.softmax(1)[0].detach().numpy() * np.outer(ramp, ramp)
    scores = (sums / sums.sum(0).clip(1e-9))[:, : shape[0], : shape[1]]
    for number in range(1, sgo.max() + 1):
        vote = scores[:, sgo == number].mean(1)
        scores[:, sgo == number] += trust[vote.argmax()] * vote[:, None]

    maps = []
    for side in (2048, 64, 128):
        monkeypatch.setattr(mapping, "BLOCK", side)
        maps.append(predictor(np.moveaxis(image, 0, 2)))
    assert np.array_equal(maps[1], maps[2]) and len(np.unique(maps[0])) == 3
    assert all(np.mean(each == scores.argmax(0)) > 0.999 for each in maps)

    object.__setattr__(predictor.record, "smooths", True)
    smooth = []
    for side in (64, 128):
        monkeypatch.setattr(mapping, "BLOCK", side)
        smooth.append(predictor(np.moveaxis(image, 0, 2)))
    assert np.array_equal(*smooth) and not np.array_equal(smooth[0], maps[1])


def test_a_map_is_a_valid_cog_with_colours_names_and_nodata(mapped, tmp_path):
    truth, valid = blocks(530, 600), np.add.outer(np.arange(530), np.arange(600)) > 800
    path, confidence = mapped(write(tmp_path / "a.tif", picture(truth), mask=valid), confidence=True)
    assert cog_validate(path, strict=True)[0] and cog_validate(confidence, strict=True)[0]
    with rasterio.open(path) as file:
        assert (file.crs, file.transform, file.nodata, file.overviews(1)) == (UTM, ORIGIN, 255, [2])
        assert [file.colormap(1)[i][:3] for i in range(3)] == list(map(tuple, COLOURS))
        assert [file.tags()[f"CLASS_{i}"] for i in range(3)] == list(NAMES)
    assert np.array_equal(read(path) == 255, ~valid) and np.mean((read(path) == truth)[valid]) > 0.95
    assert read(confidence)[valid].min() >= 33 and read(confidence)[valid].max() <= 100
    assert {entry.name for entry in tmp_path.iterdir()} == {
        "a.tif",
        "s",
        "map.tif",
        "map.confidence.tif",
        "map.tif.aux.xml",
        "map.areas.csv",
        ".priorsam",
    }
    assert not list(tmp_path.glob(".priorsam/*.blocks"))


@pytest.mark.parametrize("shape", [(1, 1), (255, 1031), (5000, 90)])
def test_scenes_of_any_shape_come_out_whole(mapped, tmp_path, shape):
    truth = blocks(*shape)
    classes = read(mapped(write(tmp_path / "a.tif", picture(truth)))[0])
    assert classes.shape == shape and classes.max() < 3
    assert truth.size == 1 or np.mean(classes == truth) > 0.95


GCPS = [GroundControlPoint(y, x, *(ORIGIN @ (x, y)), 0) for y, x in ((0, 0), (0, 210), (150, 0))]
GRIDS = {
    "none": {"crs": None},
    "no EPSG code": {"crs": "+proj=laea +lat_0=47 +lon_0=9 +ellps=GRS80", "transform": Affine(0.5, 0, 10, 0, -0.5, 20)},
    "degrees, not square": {"crs": "EPSG:4326", "transform": Affine(4.5e-6, 0, 9, 0, -4.5e-6, 45)},
    "rotated": {"transform": ORIGIN @ Affine.rotation(30)},
    "control points": {"crs": UTM, "gcps": GCPS},
}


@pytest.mark.parametrize("grid", GRIDS)
def test_any_georeference_is_kept(mapped, tmp_path, grid):
    source = write(tmp_path / "a.tif", PIXELS, **GRIDS[grid])
    with rasterio.open(source) as theirs, rasterio.open(mapped(source, vector=tmp_path / "v.gpkg")[0]) as ours:
        assert (ours.crs, ours.transform, ours.gcps[1]) == (theirs.crs, theirs.transform, theirs.gcps[1])
        assert [(p.row, p.x) for p in ours.gcps[0]] == [(p.row, p.x) for p in theirs.gcps[0]]
        assert np.mean(ours.read(1) == TRUTH) > 0.94


def test_every_real_sample_maps_onto_its_own_grid(shared, trained, tmp_path):
    for number, path in enumerate(sorted(shared.glob("data/samples/*/*.tif"))):
        folder, imagery = tmp_path / str(number), Scene("", path.as_posix()).imagery
        # A run for this kind of imagery: its bands and its range of values.
        sample = imagery.sample(list(imagery.tags))
        pixels = np.stack([np.resize(band, (64, 128)) for band in sample])
        tags = " ".join(imagery.tags.values()).replace("other", "undefined")
        write(folder / "a.tif", pixels, tags=tags, crs=None, photometric="minisblack")
        write(folder / "l.png", blocks(64, 128))
        manifest = write_manifest(folder, scene_table("a.tif", "l.png"))
        train(manifest, folder / "run", fusion="none", steps=1, **TINY | {"width": 8})
        [result] = predict(folder / "run", path, folder / "map.tif", options=trained.options(overlap=0.05))
        assert cog_validate(result, strict=True)[0], path
        with rasterio.open(path) as theirs, rasterio.open(result) as ours:
            assert (ours.crs, ours.transform, ours.shape) == (theirs.crs, theirs.transform, theirs.shape), path
            assert np.array_equal(ours.read(1) != 255, imagery.valid(Window(0, 0, *ours.shape))), path
    assert number > 15


@pytest.mark.parametrize(
    "place",
    [
        {"crs": 'LOCAL_CS["site",UNIT["foot",0.3048]]', "transform": ORIGIN @ Affine.scale(0.5 / 0.3048)},
        {"crs": UTM, "gcps": [GroundControlPoint(2 * p.row, 2 * p.col, p.x, p.y, 0) for p in GCPS]},
    ],
)
def test_finer_imagery_is_resampled_however_it_is_placed(mapped, tmp_path, place):
    before = read(mapped(write(tmp_path / "a.tif", PIXELS))[0])
    after, vector = mapped(
        write(tmp_path / "b.tif", PIXELS.repeat(2, 1).repeat(2, 2), **place), "b.map.tif", vector=tmp_path / "v.gpkg"
    )
    assert (
        np.array_equal(read(after)[::2, ::2], read(after)[1::2, 1::2])
        and np.mean(read(after)[::2, ::2] == before) > 0.99
    )
    assert pyogrio.raw.read(vector, columns=["area_m2"])[3][0].sum() == pytest.approx(TRUTH.size / 4, rel=0.002)


def test_areas_are_true_across_a_large_scene_in_web_mercator():
    grid = Grid((1000, 1000), Affine(2000, 0, 0, 0, -2000, 9e6), rasterio.CRS.from_epsg(3857).to_wkt())
    shapes = shapely.box(0, [0, 0, 900], [100, 1000, 100], [100, 1000, 1000])
    in_degrees = rasterio.warp.transform_geom(
        "EPSG:3857", "EPSG:4326", list(transformed(shapely.segmentize(shapes, 1), grid.transform))
    )
    geodesic = [
        abs(pyproj.Geod(ellps="WGS84").geometry_area_perimeter(shapely.geometry.shape(s))[0]) for s in in_degrees
    ]
    areas = grid.ground_areas(Window(0, 0, 1000, 1000))
    assert [areas[:100, :100].sum(), areas.sum(), areas[900:, :100].sum()] == pytest.approx(geodesic, rel=1e-4)


def test_next_years_flight_at_another_resolution_and_band_order(mapped, tmp_path):
    finer = PIXELS[::-1].repeat(2, 1).repeat(2, 2)
    new = write(
        tmp_path / "new/a.tif",
        finer,
        transform=ORIGIN @ Affine.scale(0.5),
        tags="blue green red",
        photometric="minisblack",
    )
    before, after = read(mapped(write(tmp_path / "a.tif", PIXELS))[0]), read(mapped(new, "new.tif")[0])
    assert after.shape == (300, 420) and np.mean(after[::2, ::2] == before) > 0.99


@pytest.mark.parametrize(
    ("pixels", "profile", "message"),
    [
        (PIXELS.astype(np.uint16) * 257, {}, "uint16 pixels, but the training imagery has uint8"),
        (PIXELS[0], {}, "has the bands"),
        (PIXELS, {"transform": ORIGIN @ Affine.scale(20)}, "too coarse"),
    ],
)
def test_unlike_imagery_is_refused_before_any_prior_is_built(mapped, tmp_path, pixels, profile, message):
    with pytest.raises(PriorsamError, match=message):
        mapped(write(tmp_path / "a.tif", pixels, **profile))
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("name", ["v.gpkg", "v.geojson", "(1) v.gpkg"])
def test_polygons_burned_back_equal_the_map(mapped, tmp_path, name):
    path, confidence, vector = mapped(write(tmp_path / "a.tif", PIXELS), vector=tmp_path / name, confidence=True)
    meta, _, wkb, columns = pyogrio.raw.read(vector)
    fields, shapes = dict(zip(meta["fields"], columns, strict=True)), shapely.from_wkb(wkb)
    assert shapely.is_valid(shapes).all() and [NAMES[value] for value in fields["value"]] == list(fields["class"])
    in_utm = rasterio.warp.transform_geom(meta["crs"], UTM, list(shapes))
    assert np.array_equal(
        rasterio.features.rasterize(zip(in_utm, fields["value"], strict=True), TRUTH.shape, 9, transform=ORIGIN),
        read(path),
    )
    assert fields["area_m2"].sum() == pytest.approx(TRUTH.size / 4, rel=0.002)
    assert np.average(fields["confidence"], weights=fields["area_m2"]) == pytest.approx(
        read(confidence).mean() / 100, abs=0.001
    )


def test_simplified_polygons_still_tile_the_scene(mapped, tmp_path):
    y, x = np.indices(TRUTH.shape)
    source = write(tmp_path / "a.tif", picture((x + y) // 50 % 3))  # slanted edges, which pixels make stairs of
    exact, simple = (
        shapely.from_wkb(pyogrio.raw.read(mapped(source, vector=tmp_path / "v.gpkg", simplify=s)[1])[2]) for s in (0, 2)
    )
    assert shapely.count_coordinates(simple) < 0.7 * shapely.count_coordinates(exact)
    assert shapely.area(simple).sum() == pytest.approx(TRUTH.size / 4) == shapely.union_all(simple).area


def test_a_folder_skips_finished_frames_and_remakes_changed_ones(mapped, tmp_path):
    for i in range(2):
        write(tmp_path / f"in/{i}.png", picture(TRUTH, seed=i))
    paths = mapped(tmp_path / "in", "in/maps", png=True)
    times = [path.stat().st_mtime_ns for path in paths]
    write(tmp_path / "in/1.png", PIXELS[:, ::-1])
    assert mapped(tmp_path / "in", "in/maps", png=True) == paths
    assert [path.stat().st_mtime_ns == time for path, time in zip(paths, times, strict=True)] == [True, False]
    assert np.mean(np.array(Image.open(paths[1])) == TRUTH[::-1]) > 0.95


def test_no_foreign_file_is_replaced(mapped, tmp_path):
    source = write(tmp_path / "a.tif", PIXELS)
    (tmp_path / "mine.gpkg").write_text("years of work")
    for arguments in ({"out": "a.tif"}, {"vector": tmp_path / "mine.gpkg"}):
        with pytest.raises(PriorsamError, match="priorsam did not write it"):
            mapped(source, **arguments)
    with pytest.raises(PriorsamError, match="would lose the georeference"):
        mapped(source, "map.png")
    assert np.array_equal(read(source), PIXELS[0]) and not (tmp_path / "map.tif").exists()


def test_priors_come_from_the_training_store_or_are_built_once_into_the_run(mapped, trained, tmp_path):
    (log := tmp_path / "log").touch()
    options = trained.options(Regions(str(log)))
    mapped(trained.folder / "test.tif", options=options)
    assert log.read_text() == ""
    for out in ("1.tif", "2.tif"):
        mapped(write(tmp_path / "kept.tif", PIXELS), out, options)
    assert len(log.read_text().splitlines()) == 12 and (trained.run / "priors.zarr/kept").is_dir()


def test_priors_with_other_settings_are_refused(mapped, tmp_path):
    build(source := write(tmp_path / "a.tif", PIXELS), tmp_path / "s", tile=128)
    with pytest.raises(PriorsamError, match="tile 128, not 64"):
        mapped(source)


def test_an_array_maps_as_its_file_does_and_tta_commutes_with_turns(mapped, trained, tmp_path):
    image = np.moveaxis(PIXELS, 0, 2)
    assert np.array_equal(
        Predictor(trained.run, trained.options())(image), read(mapped(write(tmp_path / "a.tif", PIXELS))[0])
    )
    predictor = Predictor(trained.run, trained.options(tta=True, use_priors=False))
    assert np.array_equal(np.rot90(predictor(np.rot90(image[:64, :64])), -1), predictor(image[:64, :64]))
    assert np.mean(predictor(image) == TRUTH) > 0.85


def test_a_submission_is_a_flat_zip_of_grey_pngs(trained, tmp_path):
    write(tmp_path / "Test/Urban/5.png", PIXELS)
    manifest = write_manifest(tmp_path, scene_table("Test/Urban/*.png", split="predict"))
    predict(trained.run, manifest, tmp_path / "sub.zip", split="predict", options=trained.options(use_priors=False))
    with zipfile.ZipFile(tmp_path / "sub.zip") as archive:
        assert archive.namelist() == ["5.png"]
        image = Image.open(io.BytesIO(archive.read("5.png")))
    assert image.mode == "L" and np.mean(np.array(image) == TRUTH) > 0.85


@pytest.mark.filterwarnings("error:.*axis name")
def test_onnx_logits_equal_torchs_at_any_batch_size(trained, tmp_path):
    import onnxruntime

    export_onnx(trained.run, tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    session, network = onnxruntime.InferenceSession(tmp_path / "m.onnx"), Run.open(trained.run).network()
    for batch in (1, 3):
        sgo = np.stack([blocks(64, 64, seed) for seed in range(batch)]).astype(np.int32)
        inputs = {
            "image": np.stack([picture(ids) for ids in sgo]).astype(np.float32),
            "sgo": sgo,
            "sgb": (sgo == 2).astype(np.int32),
        }
        expected = network(*map(torch.from_numpy, inputs.values())).detach().numpy()
        assert np.abs(session.run(["logits"], inputs)[0] - expected).max() < 1e-3
