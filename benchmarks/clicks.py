"""Test scores against the number of clicks, which are simulated from the training labels.

    python benchmarks/clicks.py MANIFEST... --out DIR [--clicks 5 10 30 100 300] [--draws 3]
    python benchmarks/clicks.py MANIFEST --out DIR --layers clicks-0.geojson clicks-1.geojson

Run it again to continue. It draws DIR/clicks.png, shares its priors with study.py, and needs the `bench` extra.
"""

import argparse
import json
import shutil
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier
from study import DINOV2_B, STORES, VARIANTS, Variant, quick_scoring

import priorsam
from priorsam.pipeline.basics.guest import keep_freed_memory
from priorsam.pipeline.geometry.tiles import Window
from priorsam.pipeline.labels.reading import open_labels
from priorsam.pipeline.rasters.raster import write_geotiff
from priorsam.pipeline.scenes.scene import Scene
from priorsam.pipeline.scenes.source import open_manifest

SIDES = {name: VARIANTS[name] for name in ("default", "none", "slic")} | {
    "slower": Variant("DINOv2-B", {"backbone": DINOV2_B}, "sam"),
    "forest": Variant("A random forest on colour and texture"),
    "mislabelled": Variant("One click in ten mislabelled", store="sam"),
    "moved": Variant("Every click moved by 3 px", store="sam"),
}
FOREST_STRIDE = 2


def whole(scene):
    return Window(0, 0, *scene.imagery.grid.shape)


@cache
def training_labels(manifest):
    source, contents = open_manifest(manifest)
    return [(scene, open_labels(scene, contents).read(whole(scene))) for scene in source.split("train")]


def simulated(manifest, count, draw):
    """(scene, row, column, class) for `count` random pixels of each class."""
    rng, labels, clicks = np.random.default_rng(draw), [each for _, each in training_labels(manifest)], []
    for land in range(len(open_manifest(manifest)[1].classes)):
        areas = [np.count_nonzero(each == land) for each in labels]
        for i, taken in enumerate(rng.multivariate_hypergeometric(areas, count)):
            pixels = rng.choice(np.flatnonzero(labels[i] == land), taken, replace=False)
            clicks += [(i, *divmod(int(pixel), labels[i].shape[1]), land) for pixel in pixels]
    return np.array(clicks)


def from_layer(manifest, layer):
    source, contents = open_manifest(manifest)
    contents = contents.model_copy(update={"sparse": True})
    points = [open_labels(scene, contents, str(layer.absolute())).points for scene in source.split("train")]
    return np.array(
        [(i, *pixel, land) for i, own in enumerate(points) for pixel, land in zip(own.pixels, own.classes, strict=True)]
    )


def spoiled(clicks, side, classes):
    rng, clicks = np.random.default_rng(0), clicks.copy()
    if side == "mislabelled":
        wrong = rng.choice(len(clicks), len(clicks) // 10, replace=False)
        clicks[wrong, 3] = (clicks[wrong, 3] + rng.integers(1, classes, len(wrong))) % classes
    if side == "moved":
        angles = rng.uniform(0, 2 * np.pi, len(clicks))
        clicks[:, 1:3] += np.rint(3 * np.column_stack([np.sin(angles), np.cos(angles)])).astype(int)
    return clicks[np.unique(clicks[:, :3], axis=0, return_index=True)[1]]


def sparse_manifest(manifest, clicks, folder):
    """A layer for each scene, since pictures with no georeference cannot share one."""
    contents, lines = open_manifest(manifest)[1], ["sparse = true"]
    lines += [f"[[classes]]\nname = {json.dumps(land.name)}" for land in contents.classes]
    for i, (scene, _) in enumerate(training_labels(manifest)):
        own, grid = clicks[clicks[:, 0] == i], scene.imagery.grid
        rows = [
            f"{x},{y},{contents.classes[land].name}"
            for (x, y), land in zip(grid.to_world(own[:, 2:0:-1] + 0.5), own[:, 3], strict=True)
        ]
        (folder / f"{i}.csv").write_text("\n".join(["x,y,class", *rows]))
        lines.append(f'[[scenes]]\nimage = {json.dumps(scene.image)}\nlabel = "{i}.csv"\nlabel_field = "class"')
    (folder / "clicks.toml").write_text("\n".join(lines))
    return folder / "clicks.toml"


@cache
def texture(image):
    """Each colour's mean at three scales, and the spread and the edges of brightness at those."""
    pixels = Scene("", image).imagery
    colours = pixels.read(Window(0, 0, *pixels.grid.shape), [1, 2, 3])[0].astype(np.float32)
    grey, planes = colours.mean(0), list(colours)
    for size in (5, 15, 41):
        means = ndimage.uniform_filter(
            [*colours, grey**2, ndimage.gaussian_gradient_magnitude(grey, 1)], (0, size, size)
        )
        planes += [*means[:3], np.sqrt(np.abs(means[3] - means[:3].mean(0) ** 2)), means[4]]
    planes += [planes[i] - planes[i + 1] for i in (3, 4, 8, 9)]
    return np.stack([plane[::FOREST_STRIDE, ::FOREST_STRIDE] for plane in planes], 2).astype(np.float16)


def forest(manifest, clicks, folder):
    scenes = [scene for scene, _ in training_labels(manifest)]
    features = [texture(scenes[i].image)[row // FOREST_STRIDE, column // FOREST_STRIDE] for i, row, column, _ in clicks]
    model = RandomForestClassifier(50, n_jobs=-1, random_state=0).fit(features, clicks[:, 3])
    for scene in open_manifest(manifest)[0].split("test"):
        cells = texture(scene.image)
        classes = model.predict(cells.reshape(-1, cells.shape[2])).reshape(cells.shape[:2]).astype(np.uint8)
        classes = classes.repeat(FOREST_STRIDE, 0).repeat(FOREST_STRIDE, 1)[whole(scene).slices]
        place = {key: value for key, value in scene.imagery.grid.profile.items() if key in ("crs", "transform")}
        write_geotiff(str(folder / f"{scene.name}.tif"), classes[None], **place)
    return priorsam.score(folder, manifest, values="positions")


def measure(manifest, stem, side, clicks, name):
    if not (result := Path(f"{stem}-clicks-{name}-{side}.json")).exists():
        (folder := result.with_suffix("")).mkdir(exist_ok=True)
        clicks, variant = spoiled(clicks(), side, len(open_manifest(manifest)[1].classes)), SIDES[side]
        store = variant.store and f"{stem}-{variant.store}.zarr"
        if side == "forest":
            scores = forest(manifest, clicks, folder)
        else:
            priorsam.train(sparse_manifest(manifest, clicks, folder), folder / "run", priors=store, **variant.settings)
            with quick_scoring(folder.with_name("tokens")):
                scores = priorsam.evaluate(folder / "run", manifest, priors=store)
        result.write_text(json.dumps([100 * scores.miou, 100 * scores.bf1]))
        shutil.rmtree(folder)
    return json.loads(result.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=SIDES, default=["default", "none", "slic", "forest"])
    parser.add_argument("--clicks", nargs="+", type=int, default=[5, 10, 30, 100, 300], help="for each class")
    parser.add_argument("--model", default="vit_h", help="SAM's size")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--layers", nargs="+", type=Path, help="clicks to use in place of simulated ones")
    options = parser.parse_args()

    keep_freed_memory()
    figure = Figure((4.5 * len(options.manifests), 3.6), layout="constrained")
    panels = dict(zip(options.manifests, figure.subplots(1, len(options.manifests), squeeze=False)[0], strict=True))
    print("| Data | Variant |", *(f"{count} |" for count in (["mIoU / BF1"] if options.layers else options.clicks)))
    for manifest, side in product(options.manifests, options.only):
        stem = options.out / (open_manifest(manifest)[1].name or Path(manifest).stem)
        if store := SIDES[side].store:
            priorsam.build_priors(manifest, f"{stem}-{store}.zarr", model=options.model, **STORES[store])
        draws = (
            [{layer.stem: partial(from_layer, manifest, layer) for layer in options.layers}]
            if options.layers
            else [
                {f"{count}-{draw}": partial(simulated, manifest, count, draw) for draw in range(options.draws)}
                for count in options.clicks
            ]
        )
        means = np.array(
            [
                np.mean([measure(manifest, stem, side, clicks, name) for name, clicks in each.items()], 0)
                for each in draws
            ]
        )
        print(
            f"| {stem.name} | {SIDES[side].title} |", *(f"{miou:.1f} / {bf1:.1f} |" for miou, bf1 in means), flush=True
        )
        if not options.layers:
            panels[manifest].semilogx(options.clicks, means[:, 0], marker="o", label=SIDES[side].title.replace("`", ""))
            panels[manifest].set(title=stem.name, xlabel="simulated clicks a class", ylabel="test mIoU")
            panels[manifest].set_xticks(options.clicks, options.clicks)
    if not options.layers:
        figure.legend(*panels[manifest].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(options.out / "clicks.png", dpi=100)


if __name__ == "__main__":
    main()
