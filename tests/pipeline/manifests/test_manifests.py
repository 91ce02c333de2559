import numpy as np
import pytest
from helpers import write

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.scenes.check import check_data
from priorsam.pipeline.scenes.source import open_source

CLEAN = """[[classes]]
name = "a"
color = "#0a0bfc"

[[scenes]]
image = "top/new/{n}.tif"
label = "truth/{n}_gt.png"
"""


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def opened(folder, text):
    (folder / "m.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_source(folder / "m.toml")


def pairs(source, folder):
    return [(scene.name, scene.label.removeprefix(f"{folder.as_posix()}/")) for scene in source.labelled("train")]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("#0a0bfc", "#0A0BFC"),
        CLEAN.replace('"#0a0bfc"', "[10, 11, 252]"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("/", "\\\\"),
        CLEAN.replace("/", "\\").replace('"', "'"),
        CLEAN.replace("{n}", "*"),
        CLEAN.replace("top/new/", "**/"),
        CLEAN.replace('"top/new/{n}.tif"', '["none/{n}.tif", "./top/new/{n}.tif", "top/**/{n}.tif"]'),
    ],
)
def test_manifests_as_people_type_them(tmp_path, text):
    touch(
        tmp_path,
        "top/new/1.tif",
        "top/new/2.TIF",
        "top/new/._1.tif",
        "top/new/1.tfw",
        "truth/1_gt.png",
        "truth/2_gt.png",
    )
    source = opened(tmp_path, text)
    assert source.manifest.classes[0].color == "#0a0bfc"
    assert pairs(source, tmp_path) == [("top/new/1", "truth/1_gt.png"), ("top/new/2", "truth/2_gt.png")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("color", "colour"), "unknown key 'colour' in classes number 1"),
        (CLEAN.replace("image", "images"), "unknown key 'images' in scenes number 1"),
        (CLEAN.replace("#0a0bfc", "blue"), "'blue' is not a colour"),
        (CLEAN + '[[classes]]\nname = "b"\ncolor = [10, 11, 252]', "class 'b' and class 'a' both have #0a0bfc"),
        (CLEAN + "only = { n = [1, 7] }", "no image matches 'top/new/7.tif'"),
        (CLEAN + "only = { m = [1] }", "`only` names 'm'"),
        (CLEAN.replace("top", "bottom"), "no image matches"),
        (CLEAN + "split = train", "not valid TOML.*line 8"),
        ((CLEAN + "# é").encode("cp1252"), "not UTF-8"),
        ("version = 2\n" + CLEAN, "version"),
        (CLEAN + "".join(f'[[classes]]\nname = "{i}"\n' for i in range(254)), "at most 254"),
    ],
)
def test_mistakes_are_named_with_their_place(tmp_path, text, message):
    touch(tmp_path, "top/new/1.tif")
    with pytest.raises(PriorsamError, match=message):
        opened(tmp_path, text)


@pytest.mark.parametrize(
    "typed",
    [
        b'root = "top\\"\n[[scenes]]\nsplit = "Validation"\nimage = "new\\{n}.tif"\noptional = True',
        "root = \u201ctop\u201d\r[[scenes]]\rsplit\u00a0= 'val' # it's\rimage = \u201cnew/{n}.tif\u201d".encode(),
        'root = "top"\r\n[[scenes]]\r\nsplit = "VAL"\r\nimage = " new/{n}.tif "\r\n'.encode("utf-16"),
    ],
)
def test_a_manifest_as_typed_or_saved_on_windows_is_a_clean_one(tmp_path, typed):
    touch(tmp_path, "top/new/1.tif")
    assert [(scene.name, scene.split) for scene in opened(tmp_path, typed).scenes] == [("new/1", "val")]


def mock(folder, names, colour):
    """Each file differs, or two would be the same ground."""
    for name in names:
        pixels = np.random.default_rng(list(name.encode())).integers(1, 255, (3, 4, 4), np.uint8)
        write(
            folder / name,
            pixels if colour is None else np.tile(np.array(colour, np.uint8)[:, None, None], (1, 4, 4)),
            crs=None,
        )


def counts(name, root):
    report = check_data(name, root=root)
    assert report.faults == []
    return {split: summary.scenes for split, summary in report.splits.items()}


@pytest.mark.parametrize("nested", [False, True])
def test_vaihingen_as_it_unpacks(tmp_path, nested):
    areas = [f"top_mosaic_09cm_area{n}" for n in range(1, 39) if n not in (9, 18, 19, 25, 36)]
    main, full, eroded = (
        f"ISPRS_semantic_labeling_Vaihingen{end}/" * nested
        for end in ("", "_ground_truth_COMPLETE", "_ground_truth_eroded_COMPLETE")
    )
    mock(tmp_path, [f"{main}top/{area}.tif" for area in areas], None)
    mock(
        tmp_path, [f"{main}gts_for_participants/{areas[0]}.tif", *(f"{full}{area}.tif" for area in areas)], [0, 0, 255]
    )
    mock(tmp_path, [f"{eroded}{area}_noBoundary.tif" for area in [*areas, "top_mosaic_09cm_area9"]], [0, 0, 0])
    assert counts("vaihingen", tmp_path) == {"train": 15, "val": 1, "test": 17}
    assert counts("vaihingen-samrs", tmp_path) == {"train": 12, "test": 4}
    assert all(
        scene.eval_label.endswith("_noBoundary.tif") for scene in open_source("vaihingen", tmp_path).labelled("test")
    )


@pytest.mark.parametrize("nested", [False, True])
def test_potsdam_steers_round_the_faulty_labels(tmp_path, nested):
    train = [f"{row}_{n}" for row in range(2, 8) for n in range(10 if row < 6 else 7, 13)]
    test = [
        f"{row}_{n}"
        for row, last in ((2, 14), (3, 14), (4, 15), (5, 15), (6, 15), (7, 13))
        for n in range(13, last + 1)
    ]

    def names(folder, ending, ids, own_folder=True):
        return [f"{f'Potsdam/{folder}/' * nested}{f'{folder}/' * own_folder}top_potsdam_{i}_{ending}.tif" for i in ids]

    mock(tmp_path, names("2_Ortho_RGB", "RGB", train + test) + names("4_Ortho_RGBIR", "RGBIR", train + test), None)
    mock(
        tmp_path,
        names("5_Labels_all", "label", train + test, False) + names("5_Labels_for_participants", "label", train),
        [0, 0, 255],
    )
    mock(tmp_path, names("5_Labels_all_noBoundary", "label_noBoundary", train + test, False), [0, 0, 0])
    mock(tmp_path, names("5_Labels_all", "label", ["4_12", "6_7"], False), [252, 255, 0])
    assert counts("potsdam", tmp_path) == counts("potsdam-rgbir", tmp_path) == {"train": 22, "val": 1, "test": 14}


@pytest.mark.parametrize("top", ["", "LoveDA/archives/"])
def test_loveda_with_and_without_its_test_archive(tmp_path, top):
    def unpack(part):
        for domain in ("Urban", "Rural"):
            mock(tmp_path, [f"{top}{part}/{domain}/images_png/{i}.png" for i in range(2)], None)
            mock(tmp_path, [f"{top}{part}/{domain}/masks_png/{i}.png" for i in range(2) if part != "Test"], [7])

    unpack("Train")
    unpack("Val")
    assert counts("loveda-urban", tmp_path) == {"train": 2, "test": 2}
    unpack("Test")
    assert counts("loveda", tmp_path) == {"train": 4, "test": 4, "predict": 4}
    assert check_data("loveda", root=tmp_path).splits["train"].pixels["agriculture"] == 4 * 16


def test_a_built_in_manifest_asks_for_its_root():
    with pytest.raises(PriorsamError, match="--root"):
        open_source("potsdam")
