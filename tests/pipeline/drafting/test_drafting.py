"""`data init` gives the classes that the labels mean, or asks."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import shapely
from affine import Affine
from helpers import (
    COLOURS,
    NAMES,
    ORIGIN,
    blocks,
    cli,
    labels_of,
    picture,
    polygons,
    write,
    write_features,
    write_layer,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from priorsam.model.inference.predict import predict
from priorsam.pipeline.drafting.draft import draft_manifest
from priorsam.pipeline.drafting.names import pair_files
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.scenes.check import check_data
from priorsam.pipeline.scenes.source import open_manifest

TRUTH = blocks(160, 240, seed=2)
SHAPES, KINDS = zip(*((shape, values["kind"]) for shape, values in polygons(TRUTH)), strict=True)
NAMED = np.array(["background", "roof", "water"])[TRUTH]
ROWS, COLUMNS = np.indices((96, 96))
DISCS = (np.hypot(ROWS - 30, COLUMNS - 33) < 20) + 2 * (np.hypot(ROWS - 70, COLUMNS - 66) < 17).astype(np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("ortho.tif", picture(TRUTH))


def drafted(images="ortho.tif", labels="l.gpkg", **flags):
    """Each image's class names, pixel by pixel."""
    Path("m.toml").unlink(missing_ok=True)
    draft_manifest(images, labels, "m.toml", overwrite=True, **flags)
    assert check_data("m.toml").faults == []
    return labels_of("m.toml")


def assert_right(names, expected=NAMED):
    known = names != ""
    assert known.mean() > 0.7 and np.array_equal(names[known], expected[known])


def chips(count=8, classes=DISCS, name="images/{}.tif"):
    for i in range(count):
        write(name.format(i), picture(classes, i), place=i + 1)
    return range(count)


def same_partition(names, classes):
    """The share of pixels that lie in the commonest drafted class of their true one. The classes must be as many."""
    assert len(set(names.ravel()) - {""}) == len(np.unique(classes))
    return sum(np.unique_counts(names[classes == c]).counts.max() for c in np.unique(classes)) / classes.size


def test_the_class_field_is_found_among_others_whatever_it_is_called():
    count = len(KINDS)
    others = {
        "osm_id": range(count),
        "area": shapely.area(SHAPES),
        "user": ["a", "b"] * count,
        "name": map(str, range(count)),
    }
    others = {name: list(values)[:count] for name, values in others.items()}
    write_layer(Path("l.gpkg"), SHAPES, **others, kod=[NAMES.index(kind) * 10 for kind in KINDS], bruk=KINDS)
    assert_right(drafted()["ortho"])
    assert_right(drafted(label_field="kod")["ortho"], np.array(["background", "10", "20"])[TRUTH])


def test_a_doubt_about_the_field_is_a_question_that_the_flag_settles():
    write_layer(Path("buildings.gpkg"), SHAPES, material=["tin" if kind == "roof" else "tile" for kind in KINDS])
    with pytest.raises(PriorsamError, match=r"'material' \(tile, tin.*--label-field"):
        drafted(labels="buildings.gpkg")
    assert set(drafted(labels="buildings.gpkg", label_field="material")["ortho"].ravel()) > {"tin", "tile"}
    assert_right(
        drafted(labels="buildings.gpkg", label_field="none")["ortho"], np.where(TRUTH, "buildings", "background")
    )
    with pytest.raises(PriorsamError, match="no field 'Material'"):
        drafted(labels="buildings.gpkg", label_field="Material")


def test_features_with_no_class_are_ignored_and_counted_and_spellings_are_one_class():
    kinds = [" ", None, KINDS[2].upper() + " ", *KINDS[3:]]
    write_features(Path("l.geojson"), [(shape, {"kind": kind}) for shape, kind in zip(SHAPES, kinds, strict=True)])
    names = drafted(labels="l.geojson")["ortho"]
    assert_right(names)
    assert all(names[int(point.y), int(point.x)] == "" for point in shapely.point_on_surface(SHAPES[:2]))
    report = json.loads(cli("data", "check", "m.toml", "--json").stdout)
    assert report["notes"] == ["2 features have no class, so their ground is ignored."] and report["faults"] == []
    assert sum(split["pixels"]["roof"] for split in report["splits"].values()) == (names == "roof").sum()


def test_an_outline_layer_is_the_area_beside_a_layer_with_a_class_field():
    write_layer(Path("l.gpkg"), [shapely.box(0, 0, 200, 160)], "Untersuchungsgebiet")
    inside = [i for i, shape in enumerate(SHAPES) if shape.bounds[0] < 190]
    write_layer(Path("l.gpkg"), [SHAPES[i] for i in inside], "mapped", kind=[KINDS[i] for i in inside])
    names = drafted()["ortho"]
    assert np.array_equal(names[:, :190], NAMED[:, :190]) and (names[:, 200:] == "").all()


def test_a_class_inside_another_lies_on_top():
    write_layer(Path("l.gpkg"), [shapely.box(0, 0, 240, 160), *SHAPES], kind=["zone", *KINDS])
    assert_right(drafted()["ortho"], np.where(TRUTH, NAMED, "zone"))


@pytest.mark.parametrize(("kinds", "is_question"), [(("forest", "crop"), False), (("a1", "b2"), True)])
def test_scattered_samples_make_no_background(kinds, is_question):
    squares = [shapely.box(x, y, x + 8, y + 8) for x in range(0, 240, 40) for y in range(0, 160, 40)]
    write_layer(Path("l.gpkg"), squares, kind=kinds * 12)
    if is_question:
        with pytest.raises(PriorsamError, match=r"--sparse.*--complete"):
            drafted()
    names = drafted(complete=False if is_question else None)["ortho"]
    assert set(names.ravel()) == {"", *kinds} and (names != "").sum() == 24 * 64
    assert "background" in drafted(complete=True)["ortho"]


@pytest.mark.parametrize("form", ["nested.zip", "l.gdb", "l.tab", "l.geojsonl", "Q; R!/l.shp", "two"])
def test_vector_formats_and_names(form):
    Path("parts").mkdir()
    if form == "two":
        for name, suffix in (("roof", "fgb"), ("water", "shp")):
            write_layer(
                Path(f"parts/{name}.{suffix}"), [s for s, kind in zip(SHAPES, KINDS, strict=True) if kind == name]
            )
    elif form == "l.geojsonl":
        features = json.loads(write_features(Path(form), polygons(TRUTH)).read_text())["features"]
        Path(form).write_text("\n".join(map(json.dumps, features)))
    else:
        write_layer(Path(form if form.startswith("l.") else "parts/l.shp"), SHAPES, kind=KINDS, geometry="Polygon")
    if form.endswith(".zip"):
        with zipfile.ZipFile(form, "w") as archive:
            for path in Path("parts").iterdir():
                archive.write(path)
    elif "!" in form:
        shutil.move("parts", Path(form).parent)
    assert_right(drafted(labels="parts" if form == "two" else form)["ortho"])


def test_chips_with_their_own_files_are_complete_even_with_a_file_of_no_bytes():
    Path("labels").mkdir()
    for i in range(8):
        write(f"images/img_{i}.tif", picture(DISCS, i), transform=ORIGIN @ Affine.translation(100 * i, 0))
        write_features(Path(f"labels/bld_{i}.geojson"), [(shapely.box(100 * i + 5, 5, 100 * i + 15, 15), {})])
    Path("labels/bld_3.geojson").write_text("")
    counts = [(names == "feature").sum() + 1000 * (names == "").sum() for names in drafted("images", "labels").values()]
    assert sorted(counts) == [0] + [100] * 7


def blurred(colours, factor):
    image = Image.fromarray(colours)
    return np.array(image.resize((96 // factor,) * 2, Image.Resampling.BOX).resize((96, 96), Image.Resampling.BILINEAR))


GREYS = np.array([0, 255, 128], np.uint8)
MASKS = {
    "colour JPEG": lambda path: Image.fromarray(COLOURS[DISCS]).save(path + ".jpg", quality=75),
    "grey JPEG": lambda path: Image.fromarray(GREYS[DISCS]).save(path + ".jpg", quality=80),
    "resized colours": lambda path: Image.fromarray(blurred(COLOURS[DISCS], 2)).save(path + ".png"),
    "resized greys": lambda path: Image.fromarray(blurred(GREYS[DISCS], 2)).save(path + ".png"),
    "spread greys": lambda path: write(path + ".png", np.array([85, 170, 255], np.uint8)[DISCS]),
    "a mask for each class": lambda path: [
        write(f"{path}_{NAMES[c]}.png", (c == DISCS) * np.uint8(255)) for c in (1, 2)
    ],
    "a folder for each class": lambda path: [
        write(path.replace("/", f"/{NAMES[c]} area/") + ".jpg", (c == DISCS) * np.uint8(255)) for c in (1, 2)
    ],
}


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("home", ["masks", "images"])
def test_masks_in_any_form_and_place_give_their_classes(form, home):
    Path(home).mkdir()
    for i in chips():
        MASKS[form](f"{home}/{i}")
    found = drafted("images", home)
    assert len(found) == 8 and all(same_partition(names, DISCS) > 0.985 for names in found.values())


def test_one_colour_on_transparency_has_a_background_and_ids_saved_as_jpeg_are_refused():
    for i in chips():
        write(f"masks/{i}.png", np.stack([DISCS > 0] * 4) * np.uint8(200))
        write(f"ids/{i}.jpg", DISCS)
    assert same_partition(drafted("images", "masks")["images/0"], DISCS > 0) == 1
    with pytest.raises(PriorsamError, match="again as PNG"):
        drafted("images", "ids")
    with pytest.raises(PriorsamError, match="own labels"):
        drafted("images", "images")


def test_255_after_small_ids_is_ignored():
    write("l.tif", np.where(np.tri(160, 240, -120), 255, TRUTH).astype(np.uint8))
    assert np.array_equal(drafted(labels="l.tif")["ortho"] == "", np.tri(160, 240, -120))


def test_names_come_from_a_label_map_an_attribute_table_and_our_own_maps(trained):
    expected = np.array(NAMES)[TRUTH]
    write("voc/SegmentationClass/ortho.png", np.moveaxis(COLOURS[TRUTH], 2, 0))
    write("voc/SegmentationObject/ortho.png", TRUTH)
    rows = [f"{name}:{','.join(map(str, colour))}::" for name, colour in zip(NAMES, COLOURS, strict=True)]
    Path("voc/labelmap.txt").write_text("\r\n".join(["# label:color_rgb:parts:actions", *rows[::-1]]))
    assert_right(drafted(labels="voc")["ortho"], expected)

    write("l.tif", TRUTH * 10 + 10)
    fields = "".join(
        f'<FieldDefn index="{i}"><Name>{name}</Name><Type>{2 * i}</Type><Usage>0</Usage></FieldDefn>'
        for i, name in enumerate(("Value", "Cover"))
    )
    rows = "".join(f'<Row index="{i}"><F>{10 * i + 10}</F><F>{name}</F></Row>' for i, name in enumerate(NAMES))
    table = f"<GDALRasterAttributeTable>{fields}{rows}</GDALRasterAttributeTable>"
    Path("l.tif.aux.xml").write_text(f'<PAMDataset><PAMRasterBand band="1">{table}</PAMRasterBand></PAMDataset>')
    assert_right(drafted(labels="l.tif")["ortho"], expected)

    predict(trained.run, "ortho.tif", "map.tif", options=trained.options(use_priors=False))
    assert np.mean(drafted(labels="map.tif")["ortho"] == expected) > 0.85


@pytest.mark.parametrize("name", ["{{{}}} a*", " {} é's", "50% #{}", "a\\b {}", "{}_{{x,y}}"])
def test_any_legal_file_name_works(name):
    for i in chips(name=f"im/{name}.tif"):
        write(f"gt/{name.format(i)}.png", DISCS)
    assert len(drafted("im", "gt")) == 8


WORDS = st.sampled_from(["", "img_", "area ", "RGB-", "2019_"])


@given(WORDS, WORDS, st.sets(st.tuples(st.sampled_from(["north", "south"]), st.integers(0, 30)), min_size=6), st.data())
def test_files_pair_only_where_they_differ_in_what_one_side_shares(ours, theirs, places, data):
    places = sorted(places | {("north", 40), ("south", 41)})
    lost = data.draw(st.sampled_from([place for place in places if place[1] < 40]))
    images = {f"/a/{ours}{side}_{number}.tif": (side, number) for side, number in places}
    labels = {place: f"/b/{theirs}{place[0]}_{place[1]:03}_mask.png" for place in places if place != lost}
    expected = {image: labels[place] for image, place in images.items() if place != lost}
    assert pair_files(list(images), [*labels.values(), f"/b/{theirs}east_{lost[1]}_mask.png"]) == expected


@pytest.mark.parametrize("sides", [[40], [400, 60, 60], [150, 100, *[50] * 9], [40] * 30])
def test_splits_are_near_70_15_15_with_a_rare_class_in_train_and_val(sides):
    for i, side in enumerate(sides):
        classes = np.tri(side, dtype=np.uint8)
        classes[:3, :3] = classes[-3:, :3] = 2 if i < 2 else 0
        write(f"images/{i}.tif", picture(classes, i), place=i)
        write(f"masks/{i}.png", classes)
    draft_manifest("images", "masks", "m.toml")
    splits = check_data("m.toml").splits
    ground = np.array([sum(splits[name].pixels.values()) for name in ("train", "val", "test")])
    assert ground.sum() == np.square(sides).sum() and ground / ground.sum() == pytest.approx(
        [0.7, 0.15, 0.15], abs=0.04
    )
    assert splits["train"].pixels["class_2"] and splits["val"].pixels["class_2"]


def test_overlapping_chips_with_no_crs_stay_together():
    for i in range(24):
        place = {"crs": None, "transform": ORIGIN @ Affine.translation(1000 * (i // 2) + 48 * (i % 2), 0)}
        write(f"images/{i}.tif", picture(DISCS, i), **place)
        write(f"masks/{i}.png", DISCS)
    drafted("images", "masks")
    splits = {int(Path(scene.image).stem): scene.split for scene in open_manifest("m.toml")[0].scenes}
    assert all(splits[i] == splits[i + 1] for i in range(0, 24, 2)) and len(set(splits.values())) == 3


def test_check_notes_unpaired_files_and_missing_classes():
    for i in chips():
        write(f"masks/{i}.png", DISCS if i == 0 else DISCS % 2)
    write("masks/99.png", DISCS)
    write("images/50.tif", picture(DISCS), place=50)
    drafted("images", "masks")
    notes = "\n".join(check_data("m.toml").notes)
    assert all(part in notes for part in ("masks/99.png", "images/50.tif", "val split has no pixel of 'class_2'"))
