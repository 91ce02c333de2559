import pickle

import numpy as np
import pytest
from helpers import TINY, blocks, build, make_dataset, picture, scene_table, write, write_manifest

from priorsam.model.settings import TrainSettings
from priorsam.model.training.data import load_data
from priorsam.pipeline.geometry.tiles import Tiling
from priorsam.pipeline.priors.painting import boundaries


def data(manifest, store=None, **settings):
    return load_data(manifest, store, TrainSettings(**TINY, fusion="acmf" if store else "none", **settings))


def test_image_label_and_priors_stay_aligned_through_augmentation_and_across_seams(trained):
    crops, cut_objects = data(trained.manifest, trained.store).training, 0
    for i in range(60):
        image, label, sgo, sgb = (part.numpy() for part in crops[i])
        assert np.array_equal(np.array([1, 0, 2])[image.argmax(0)], label)
        assert np.array_equal(sgo > 0, label > 0)
        assert all(len(np.unique(label[sgo == number])) == 1 for number in np.unique(sgo))
        assert not (sgb & ~boundaries(label))[1:-1, 1:-1].any() and sgb.sum() > 0.8 * boundaries(label).sum()
        cut_objects += (boundaries(sgo) & ~boundaries(label)).any()  # one roof, with another id in each tile
    assert cut_objects > 30


def coordinates_dataset(folder, shape=(400, 450)):
    """Each pixel holds its own position, so a crop shows where it came from."""
    write(folder / "a.tif", np.mgrid[: shape[0], : shape[1]].astype(np.uint16))
    write(folder / "l.tif", blocks(*shape))
    return write_manifest(folder, scene_table("a.tif", "l.tif"))


def touched(crops, count, shape=(400, 450)):
    seen = np.zeros(shape, int)
    for image, label, _, _ in map(crops.__getitem__, range(count)):
        np.add.at(seen, tuple(image[:, label != 255].long().numpy()), 1)
    return seen


def test_held_out_ground_is_the_same_for_every_seed_and_no_training_crop_touches_it(tmp_path):
    manifest = coordinates_dataset(tmp_path)
    first, second = (data(manifest, seed=seed, jitter=0) for seed in (0, 1))
    held_out = touched(first.validation, len(first.validation))
    assert first.validation.cells == second.validation.cells
    assert held_out.max() == 1 and held_out.mean() == pytest.approx(0.125, abs=0.03)
    trained_on = touched(second.training, 500) > 0
    assert not (trained_on & (held_out > 0)).any() and (trained_on | (held_out > 0)).mean() > 0.97


def test_a_fraction_keeps_a_fixed_part_of_the_ground(tmp_path):
    manifest = coordinates_dataset(tmp_path)
    whole, half, other_seed = (
        data(manifest, fraction=part, seed=seed, jitter=0).training for part, seed in ((1, 0), (0.5, 0), (0.5, 7))
    )
    assert half.cells == other_seed.cells and len(half) == pytest.approx(len(whole) / 2, abs=1.5)
    kept = np.zeros((400, 450), bool)
    for cell in half.cells:
        kept[Tiling(kept.shape, 64).window(cell.row, cell.column).slices] = True
    assert not touched(half, 200)[~kept].any()


def test_a_crop_depends_only_on_the_seed_and_its_number(trained):
    crops, other_seed = (data(trained.manifest, trained.store, seed=seed).training for seed in (0, 1))
    in_another_process = pickle.loads(pickle.dumps(crops))
    assert all(a.equal(b) for a, b in zip(crops[5], in_another_process[5], strict=True))
    assert not crops[5].image.equal(crops[6].image) and not crops[5].image.equal(other_seed[5].image)


def test_crops_fall_on_labelled_ground_and_nodata_carries_nothing(tmp_path):
    truth, valid = blocks(300, 300), np.tri(300, dtype=bool)
    label = np.full_like(truth, 9)
    label[100:240, 90:230] = truth[100:240, 90:230]
    write(tmp_path / "a.tif", picture(truth), mask=valid)
    write(tmp_path / "l.tif", label)
    build(manifest := write_manifest(tmp_path, scene_table("a.tif", "l.tif"), head="ignore = [9]"), tmp_path / "s")
    loaded = data(manifest, tmp_path / "s")
    assert loaded.imagery.mean == pytest.approx(picture(truth)[:, valid].mean(1))
    assert loaded.imagery.std == pytest.approx(picture(truth)[:, valid].std(1))
    blanks = 0
    for image, label, sgo, _ in map(loaded.training.__getitem__, range(50)):
        blank = image[0] == np.float32(loaded.imagery.mean[0])
        assert (label != 255).any() and (label[blank] == 255).all() and not sgo[blank].any()
        blanks += blank.any()
    assert blanks


def test_staging_is_reused_until_a_source_changes(tmp_path):
    manifest = make_dataset(tmp_path, ("train", "val"), (70, 70))
    first, again = data(manifest).identities, data(manifest).identities
    write(tmp_path / "val-labels.tif", blocks(70, 70, seed=9), place=1)
    changed = data(manifest)
    assert first == again and [key for key in first if first[key] != changed.identities[key]] == ["val val"]
    assert np.array_equal(changed.validation[0].label, blocks(70, 70, seed=9)[:64, :64])
