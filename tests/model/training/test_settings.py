"""Every setting has its effect, or is refused."""

import dataclasses
import json
from functools import cache

import numpy as np
import pytest
import torch
from helpers import (
    ORIGIN,
    TINY,
    Regions,
    blocks,
    build,
    make_dataset,
    picture,
    read,
    scene_table,
    write,
    write_manifest,
)
from torch.utils.data import DataLoader

from priorsam.model.inference.predict import Extras, predict
from priorsam.model.inference.predictor import MapOptions
from priorsam.model.run import Run
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.settings import TrainSettings
from priorsam.model.training import loop
from priorsam.model.training.data import load_data
from priorsam.model.training.train import train
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.priors.painting import paint_objects
from priorsam.pipeline.store.settings import PriorSettings
from priorsam.pipeline.store.store import PriorStore

# Each training setting: another value, and what else both runs need for it to show.
TRAINING = {
    "recipe": ("paper", {}),
    "backbone": ("test_efficientnet", {}),
    "pretrained": (True, {"backbone": "resnet18.a1_in1k"}),
    "fusion": ("concat", {}),
    "ssp": ("independent", {}),
    "object_pooling": (False, {}),
    "object_edges": (False, {}),
    "voting": (False, {}),
    "smoothing": (True, {}),
    "width": (8, {}),
    "crop": (128, {}),
    "epochs": (2, {"steps": None, "epochs": 1}),
    "steps": (4, {}),
    "batch_size": (2, {}),
    "accumulate": (2, {}),
    "optimizer": ("sgd", {}),
    "learning_rate": (0.002, {}),
    "backbone_rate": (0.0, {}),
    "weight_decay": (0.5, {}),
    "schedule": ("constant", {}),
    "clip": (0.001, {}),
    "select": ("loss", {"steps": 8}),
    "patience": (1, {"steps": 8}),
    "class_balance": (1.0, {}),
    "object_loss": (1.0, {}),
    "boundary_loss": (1.0, {}),
    "prior_dropout": (0.9, {}),
    "jitter": (0.5, {}),
    "fraction": (0.5, {}),
    "seed": (1, {}),
}
PRIORS = {
    "stability": 0.5,
    "max_objects": 1,
    "min_area": 900,
    "points_per_side": 3,
    "predicted_iou": 0.97,
    "nms_iou": 0.01,
}
MAPS = {"use_priors": False, "tta": True, "overlap": 0.5, "build": BuildOptions(segmenter=Regions(), precision="bf16")}


def test_no_setting_is_left_out_here():
    assert TRAINING.keys() == TrainSettings.model_fields.keys()
    assert PRIORS.keys() | {"model", "tile", "bands"} == PriorSettings.model_fields.keys()  # test_sam and test_imagery
    assert MAPS.keys() | {"priors"} == {field.name for field in dataclasses.fields(MapOptions)}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    build(
        manifest := make_dataset(folder := tmp_path_factory.mktemp("settings"), ("train", "val"), (64, 128)),
        folder / "s",
    )

    @cache
    def run(**settings):
        out = tmp_path_factory.mktemp("run")
        with pytest.MonkeyPatch.context() as patch:
            if settings["steps"] == 8:  # validation after each step, at which the two figures disagree
                figures = ({"val_loss": 1 / step, "val_miou": 1 / step, "val_oa": 1} for step in range(1, 9))
                patch.setattr(loop, "MIN_STEPS", 1)
                patch.setattr(loop.Trainer, "validate", lambda self: next(figures))
            patch.setattr("priorsam.model.training.journal.save_panels", lambda *_: None)  # slow, and not compared
            patch.setattr(loop, "smoothing_harms", lambda *_: False)  # three steps' maps are noise
            patch.setattr(loop.Journal, "write_metrics", lambda *_: None)
            report = train(manifest, out, priors=folder / "s", device="cpu", precision="fp32", **settings)
        (out / "checkpoint.pt").unlink()
        return report, (record := Run.open(out).record).trust, record.smooths

    return lambda settings: run(**TINY | {"steps": 3, "batch_size": 4} | settings)


@pytest.mark.parametrize("name", TRAINING)
def test_each_training_setting_changes_the_run(outcome, name):
    value, both = TRAINING[name]
    if name == "epochs":
        both = both | {"batch_size": 2}
    assert outcome(both) != outcome(both | {name: value})


def test_each_prior_setting_changes_the_objects():
    from priorsam.model.demo.town import draw_town
    from priorsam.pipeline.sam.generator import MaskGenerator

    generator = MaskGenerator.load("vit_b", torch.device("cpu"), torch.float32)
    tile, embedding = np.moveaxis(draw_town(256, 256, 0)[0], 0, 2), {}
    generator.embed = lambda framed, embed=generator.embed: (
        embedding.get(0) if embedding else embedding.setdefault(0, embed(framed))
    )
    usual = {"preset": "paper", "points_per_side": 6, "stability": 0.93}
    before = paint_objects(generator, tile, PriorSettings(**usual))
    for name, value in PRIORS.items():
        assert not np.array_equal(before, paint_objects(generator, tile, PriorSettings(**usual | {name: value}))), name


@pytest.mark.parametrize("name", MAPS)
def test_each_map_option_makes_a_finished_map_again(trained, tmp_path, name):
    def confidence(options):
        source, extras = trained.folder / "test.tif", Extras(confidence=True)
        return read(predict(trained.run, source, tmp_path / "map.tif", options=options, extras=extras)[1])

    assert not np.array_equal(
        confidence(trained.options()), confidence(dataclasses.replace(trained.options(), **{name: MAPS[name]}))
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "val"}, "no splits"),
        ({"root": "."}, "--root has nothing"),
        ({"extras": {"png": True}}, "--png cannot"),
        ({"extras": {"simplify": 2}}, "Add --vector"),
    ],
)
def test_map_settings_that_could_do_nothing_are_refused(trained, tmp_path, arguments, message):
    with pytest.raises(PriorsamError, match=message):
        extras = Extras(**arguments.get("extras", {}))
        predict(trained.run, trained.folder / "test.tif", tmp_path / "map.tif", **arguments | {"extras": extras})


def test_a_flag_beats_the_config_and_idle_settings_are_refused(trained, tmp_path):
    def run(out, config, **flags):
        (tmp_path / "c.toml").write_text(
            "".join(f"{key} = {json.dumps(value)}\n" for key, value in (TINY | config).items())
        )
        return train(trained.manifest, tmp_path / out, config=tmp_path / "c.toml", **flags)

    assert run("a", {"steps": 3, "object_loss": 1}, epochs=1, fusion="none").steps == round(200 * 230 / 64**2 / 8)
    assert run("b", {"epochs": 9}, steps=2, fusion="none").steps == 2
    for flags, message in (({"steps": 2, "epochs": 2}, "both give"), ({"object_loss": 1}, "needs priors")):
        with pytest.raises(PriorsamError, match=message):
            run("c", {"fusion": "none"}, **flags)


def test_a_recipe_is_the_same_in_python():
    settings = TrainSettings(recipe="paper", batch_size=4)
    assert (settings.optimizer, settings.learning_rate, settings.object_loss, settings.batch_size) == (
        "sgd",
        0.01,
        1,
        4,
    )


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        ({}, "frozen"),
        ({"recipe": "default", "backbone": "vit_base_patch14_reg4_dinov2.lvd142m"}, "frozen"),
        ({"backbone": "resnet18"}, "full"),
        ({"backbone_rate": 0.1}, "full"),
    ],
)
def test_settings_that_only_the_full_recipe_honours_imply_it(settings, recipe):
    assert TrainSettings(**settings).recipe == recipe and TrainSettings(**settings, epochs=3).steps is None


def test_the_papers_preset_is_the_first_releases_defaults_and_a_store_keeps_it(tmp_path):
    image, options = write(tmp_path / "a.tif", picture(blocks(64, 64))), BuildOptions(segmenter=Regions())
    build_priors(image, tmp_path / "s", preset="paper", options=options)
    kept = build_priors(image, tmp_path / "s", options=options).settings.model_dump()
    assert list(kept.values()) == ["vit_h", 512, None, 0.96, 50, 50, 32, 0.88, 0.7]


def test_a_run_supplies_what_is_left_out_and_goes_on_after_an_early_stop(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "MIN_STEPS", 1)
    monkeypatch.setattr(loop.Trainer, "validate", lambda self: {"val_loss": 1.0, "val_miou": 0.5, "val_oa": 0.5})
    first = {"priors": trained.store, "init": trained.run, "recipe": "default", "seed": 4, "precision": "fp32"}
    assert train(trained.manifest, tmp_path, steps=9, patience=1, **first).steps == 2
    assert train(trained.manifest, tmp_path).steps == 2
    assert train(trained.manifest, tmp_path, steps=10, accumulate=2).steps == 3
    record = Run.open(tmp_path).record
    assert (record.settings.seed, record.settings.width, record.precision, len(record.seen)) == (4, 16, "fp32", 4)
    for change, message in (({"steps": 2}, "has taken 3 steps"), ({"precision": "bf16"}, "precision fp32")):
        with pytest.raises(PriorsamError, match=message):
            train(trained.manifest, tmp_path, **change)


@dataclasses.dataclass(frozen=True)
class InPrecision(Regions):
    precision: str = "fp32"

    def prepare(self, settings):
        return "cpu", self.precision


def test_a_store_supplies_what_is_left_out_and_keeps_to_one_precision(tmp_path, monkeypatch):
    def run(head="tile = 256", options=None, **settings):
        manifest = write_manifest(tmp_path, scene_table("*.tif"), head=f"[priors]\n{head}")
        return build_priors(manifest, tmp_path / "s", options=BuildOptions(**options or {}), **settings)

    monkeypatch.setattr(BuildOptions, "engine", property(lambda self: InPrecision(precision=self.precision)))
    write(tmp_path / "a.tif", picture(blocks(64, 128)))
    run(options={"precision": "fp32"}, tile=64, stability=0.5)
    write(tmp_path / "b.tif", picture(blocks(64, 128, 1)))
    report = run()
    assert (report.tiles_built, report.settings.stability, PriorStore.open(tmp_path / "s").precisions) == (
        2,
        0.5,
        {"fp32"},
    )
    with pytest.raises(PriorsamError, match="tile 64, not 128"):
        run("tile = 128")
    with pytest.raises(PriorsamError, match="precision fp32, not bf16"):
        run(options={"precision": "bf16"})
    assert run(options={"precision": "bf16", "overwrite": True}).tiles_built == 4


def test_a_class_with_no_training_pixel_is_named(tmp_path, caplog):
    manifest = make_dataset(tmp_path, ("train", "val"), (70, 70))
    write(tmp_path / "train-labels.tif", np.tri(70, dtype=np.uint8))
    load_data(manifest, None, TrainSettings(fusion="none", **TINY))
    assert "No training pixel has the class 'water'," in caplog.text


def test_an_images_accuracy_covers_all_its_areas(trained, tmp_path):
    truth = blocks(64, 192)
    write(tmp_path / "a.tif", picture(truth), transform=ORIGIN @ ORIGIN.translation(0, 9000))
    truth[:, :64] = 2
    write(tmp_path / "l.png", truth)
    areas = [[*(ORIGIN @ (left, 9064)), *(ORIGIN @ (right, 9000))] for left, right in ((0, 64), (64, 192))]
    manifest = write_manifest(tmp_path, *(scene_table("a.tif", "l.png", "test", aoi=area) for area in areas))
    result = evaluate(trained.run, manifest, options=trained.options(priors=tmp_path / "s"))
    assert result.scenes == {"a": result.oa} and result.oa < 0.8


def test_a_loader_gets_new_crops_in_each_epoch_or_says_how(trained):
    crops = load_data(trained.manifest, None, TrainSettings(fusion="none", **TINY)).training
    with pytest.raises(PriorsamError, match=r"sampler=data\.training\.sampler"):
        DataLoader(crops, 4, shuffle=True)
    loader = DataLoader(crops, len(crops), sampler=crops.sampler())
    [first], [second] = list(loader), list(loader)
    assert first.image[1].equal(crops[1].image) and second.image[1].equal(crops[len(crops) + 1].image)
