import numpy as np
import pytest
from helpers import CLASSES, blocks, build, picture, read, scene_table, write, write_manifest
from sklearn import metrics as sk

from priorsam.model.inference.predict import predict
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.scoring.priors import score_priors
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.painting import boundaries


def test_scores_are_those_of_the_written_map(trained, tmp_path):
    result = evaluate(trained.run, trained.manifest, options=trained.options(), out=tmp_path)
    [path] = predict(trained.run, trained.manifest, tmp_path / "map.tif", options=trained.options())
    truth, predicted = read(trained.folder / "test-labels.tif").ravel(), read(path).ravel()
    assert result.confusion == sk.confusion_matrix(truth, predicted).tolist()
    assert result.miou > 0.85 and result.bf1 > 0.9
    assert (tmp_path / "confusion.png").exists() and (tmp_path / "worst.png").exists()


def test_eroded_labels_are_scored_and_classes_match_by_name(trained, tmp_path):
    full = read(trained.folder / "test-labels.tif")
    write(tmp_path / "eroded.png", np.where(boundaries(full), 9, full).astype(np.uint8))
    table = scene_table(
        str(trained.folder / "test.tif"), str(trained.folder / "test-labels.tif"), "test", eval_label="eroded.png"
    )
    reordered = "".join(f"[[classes]]{part}" for part in CLASSES.split("[[classes]]")[:0:-1]) + "scored = false\n"
    manifest = write_manifest(tmp_path, table, head="ignore = [9]", classes=reordered)
    plain, eroded = (evaluate(trained.run, each, options=trained.options()) for each in (trained.manifest, manifest))
    assert eroded.labels == "eval_label" and eroded.oa > plain.oa and eroded.bf1 == plain.bf1
    assert eroded.classes["roof"].pixels == ((full == 1) & ~boundaries(full)).sum()
    assert eroded.miou == pytest.approx((eroded.classes["roof"].iou + eroded.classes["water"].iou) / 2)


@pytest.mark.parametrize(
    ("place", "classes", "message"),
    [(1, CLASSES, "has seen the ground"), (5, CLASSES.replace("roof", "house"), "the class 'house'")],
)
def test_seen_ground_and_unknown_classes_are_refused(trained, tmp_path, place, classes, message):
    write(tmp_path / "a.tif", picture(blocks(70, 70, seed=9)), place=place)
    write(tmp_path / "l.png", blocks(70, 70, seed=9))
    with pytest.raises(PriorsamError, match=message):
        evaluate(trained.run, write_manifest(tmp_path, scene_table("a.tif", "l.png", "test"), classes=classes))


def test_prior_fit_on_a_scene_that_can_be_counted_by_eye(tmp_path):
    seen, truth = np.zeros((2, 64, 64), np.uint8)
    seen[:, :16] = 1  # one object: three quarters roof, one quarter field
    truth[:, :12], truth[:, 48:] = 1, 2
    write(tmp_path / "a.tif", picture(seen))
    write(tmp_path / "l.png", truth)
    build(manifest := write_manifest(tmp_path, scene_table("a.tif", "l.png")), tmp_path / "s")
    fit = score_priors(manifest, tmp_path / "s")
    assert (fit.overall.coverage, fit.overall.purity, fit.overall.boundary_recall) == (0.25, 0.75, 0.25)
    assert [(each.coverage, each.purity) for each in fit.classes.values()] == [(4 / 36, 0), (1, 1), (0, None)]
