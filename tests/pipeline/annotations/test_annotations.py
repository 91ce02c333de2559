"""Annotation tools' exports, against the masks that they were made from."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import COLOURS, labels_of, picture, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pycocotools import mask as coco

from priorsam.pipeline.annotations.coco import _runs
from priorsam.pipeline.annotations.marks import from_runs
from priorsam.pipeline.drafting.draft import draft_manifest
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.scenes.check import check_data
from priorsam.pipeline.scenes.source import open_manifest

HEIGHT, WIDTH = 40, 60
POND = [4, 4, 34, 4, 34, 30, 4, 30]
ROOF = np.zeros((HEIGHT, WIDTH), bool)
ROOF[10:20, 20:45] = True
ROOF[13:16, 36:40] = False
TRUTH = np.zeros((HEIGHT, WIDTH), np.uint8)
TRUTH[4:30, 4:34] = 2
TRUTH[ROOF] = 1  # the first class lies on top, as it was drawn last
NAMED = np.array(["background", "roof", "water"])[TRUTH]
SUBSETS = {"train": range(4), "valid": range(4, 6), "test": range(6, 7)}

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def runs(mask):
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
    return np.diff([0, *edges, mask.size]).tolist()


def write_coco(outlines=True):
    categories = [{"id": 0, "name": "things", "supercategory": "none"}]
    categories += [
        {"id": number, "name": name, "supercategory": "things"} for number, name in ((3, "roof"), (7, "water"))
    ]
    for subset, numbers in SUBSETS.items():
        images, annotations = [], []
        for i in numbers:
            write(f"export/{subset}/{i % 4}.png", picture(TRUTH, i))
            images.append({"id": 50 - i, "file_name": f"{i % 4}.png", "width": WIDTH, "height": HEIGHT})
            counts = coco.encode(np.asfortranarray(ROOF, np.uint8))["counts"].decode() if i % 2 else runs(ROOF.T)
            for category, segmentation in ((7, [POND]), (3, {"size": [HEIGHT, WIDTH], "counts": counts})):
                annotations.append(
                    {
                        "image_id": 50 - i,
                        "category_id": category,
                        "segmentation": segmentation if outlines else [],
                        "bbox": [1, 1, 5, 5],
                    }
                )
        contents = {"images": images, "categories": categories, "annotations": annotations}
        Path(f"export/{subset}/_annotations.coco.json").write_text(json.dumps(contents))
    return "export"


def write_labelme():
    Image.fromarray(ROOF[10:20, 20:45]).save(encoded := io.BytesIO(), "PNG")
    mask = {"points": [[20, 10], [44, 19]], "mask": base64.b64encode(encoded.getvalue()).decode()}
    shapes = [
        {"label": "water", "shape_type": "rectangle", "points": [[34, 30], [4, 4]]},
        {"label": "roof", "shape_type": "mask", **mask},
    ]
    for subset, numbers in SUBSETS.items():
        for i in numbers:
            write(f"export/{subset}/{i}.png", picture(TRUTH, i))
            contents = {"shapes": shapes, "imagePath": f"..\\old\\{i}.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT}
            Path(f"export/{subset}/{i}.json").write_text(json.dumps(contents))
    return "export"


def write_cvat():
    rle = ", ".join(map(str, runs(ROOF[10:20, 20:45])))
    shapes = f'<mask label="roof" rle="{rle}" left="20" top="10" width="25" height="10" z_order="0"/><tag label="day"/>'
    shapes += '<box label="water" xtl="6" ytl="2" xbr="32" ybr="32" rotation="90" z_order="-1"/>'
    images = ""
    for subset, numbers in SUBSETS.items():
        for i in numbers:
            write(f"export/images/{subset.title()}/{i % 4}.png", picture(TRUTH, i))
            images += f'<image name="{i % 4}.png" subset="{subset.title()}" width="60" height="40">{shapes}</image>'
    labels = "".join(
        f"<label><name>{name}</name><color>#FF000{i}</color></label>" for i, name in enumerate(("roof", "water"))
    )
    Path("export/annotations.xml").write_text(
        f"<annotations><meta><project><labels>{labels}</labels></project></meta>{images}</annotations>"
    )
    return "export/annotations.xml"


def write_yolo():
    roof = [20, 10, 45, 10, 45, 20, 20, 20, 20, 10, 36, 13, 36, 16, 40, 16, 40, 13, 36, 13]  # a hole, by a slit
    rows = [
        " ".join(map(str, [i, *(np.reshape(ring, (-1, 2)) / (WIDTH, HEIGHT)).ravel()]))
        for i, ring in enumerate((roof, POND))
    ]
    for subset, numbers in SUBSETS.items():
        Path(f"export/{subset}/labels").mkdir(parents=True)
        for i in numbers:
            write(f"export/{subset}/images/{i}.png", picture(TRUTH, i))
            Path(f"export/{subset}/labels/{i}.txt").write_text("\r\n".join(rows) + "\r\n\r\n")
    Path("export/data.yaml").write_text(
        "train: ../train/images\nval: /home/someone/valid/images\ntest: test/images\nnames: [roof, water]"
    )
    return "export/data.yaml"


def drafted(*sources):
    draft_manifest(sources[0], sources[1] if sources[1:] else None, "m.toml")
    return labels_of("m.toml")


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("make", [write_coco, write_labelme, write_cvat, write_yolo])
def test_an_export_gives_its_masks_and_keeps_its_splits(make, alone):
    found = drafted(make()) if alone else drafted("export", make())
    assert len(found) == 7 and all(np.array_equal(names, NAMED) for names in found.values())
    report, (_, manifest) = check_data("m.toml"), open_manifest("m.toml")
    assert report.faults == [] and [land.name for land in manifest.classes] == ["background", "roof", "water"]
    assert {split: each.scenes for split, each in report.splits.items()} == {"train": 4, "val": 2, "test": 1}


@given(st.integers(0, 999), st.integers(1, 90), st.integers(1, 90))
def test_compressed_runs_equal_pycocotools(seed, height, width):
    rng = np.random.default_rng(seed)
    mask = rng.random((height, width)) < rng.random() ** 3
    text = coco.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    assert np.array_equal(from_runs(_runs(text), (width, height)).T, mask)


def test_boxes_alone_are_refused():
    with pytest.raises(PriorsamError, match="only boxes"):
        drafted(write_coco(outlines=False))


def test_a_box_among_outlines_is_ignored_ground_and_a_missing_file_is_background():
    write_yolo()
    Path("export/train/labels/0.txt").unlink()
    Path("export/train/labels/1.txt").write_text("1 0.5 0.5 0.5 0.5")
    found = drafted("export/data.yaml")
    assert (found["export/train/images/0"] == "background").all() and (
        found["export/train/images/1"] == ""
    ).sum() == 20 * 30
    assert "1 features are boxes with no outline, so their ground is ignored." in check_data("m.toml").notes
    Path("export/train/labels/1.txt").write_text("5 0.1 0.1 0.5 0.1 0.5 0.5")
    assert "1.txt, line 1, is not a known class" in check_data("m.toml").faults[0]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_shapes_drawn_on_a_turned_photo_land_on_its_stored_pixels(orientation):
    stored = np.zeros((HEIGHT, WIDTH), np.uint8)
    stored[5:15, 8:30] = 1
    for name, pixels in (("a.jpg", COLOURS[stored]), ("upright.png", stored)):
        (exif := Image.Exif())[274] = orientation
        Image.fromarray(pixels).save(name, exif=exif)
    upright = ImageOps.exif_transpose(Image.open("upright.png"))
    shape = {"label": "roof", "points": list(shapely.box(*upright.getbbox()).exterior.coords)}
    Path("a.json").write_text(
        json.dumps(
            {"shapes": [shape], "imagePath": "a.jpg", "imageWidth": upright.width, "imageHeight": upright.height}
        )
    )
    assert np.array_equal(drafted("a.jpg", "a.json")["a"] == "roof", stored)
