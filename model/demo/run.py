"""The demo's stages. They are the same calls that the commands make."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from affine import Affine

from priorsam.flags import DeviceFlags, Location
from priorsam.model.demo.town import CLASSES, draw_town
from priorsam.model.inference.predict import predict
from priorsam.model.inference.predictor import MapOptions
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.scoring.tally import Evaluation
from priorsam.model.training.train import train
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.files import is_free, write_bytes
from priorsam.pipeline.basics.progress import Progress, as_callback, log, silent
from priorsam.pipeline.basics.tables import Part, Picture, Shown
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.labels.reading import open_labels
from priorsam.pipeline.outputs.output import Origin, Output
from priorsam.pipeline.outputs.pictures import (
    boundary_picture,
    claim_picture,
    class_palette,
    object_picture,
    save_panels,
    scene_picture,
)
from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.rasters.raster import Raster, write_geotiff
from priorsam.pipeline.scenes.source import open_manifest
from priorsam.pipeline.store.lookup import require_priors

DISTRICTS = {"train": (512, 1024), "test": (512, 512)}
HEADING = "# A synthetic town, drawn by `priorsam demo`."
PIXEL, CRS = 0.3, "EPSG:32632"
TRAINING: dict[str, Any] = {"crop": 128, "steps": 120}


@dataclass(frozen=True)
class Demo(Shown):
    scores: Evaluation
    picture: Path
    map: Path

    def parts(self) -> list[Part]:
        return [*self.scores.parts(), f"Picture: {self.picture}", f"Map: {self.map}"]

    def pictures(self) -> list[Picture]:
        return [Picture.read(self.picture)]


@command
def run_demo(
    out: Location = "priorsam-demo",
    *,
    options: BuildOptions | None = None,
    overwrite: bool = False,
    progress: Progress | bool = silent,
    **flags: Unpack[DeviceFlags],
) -> Demo:
    """Draw a town into `out`, then build priors, train, score and map. A second call continues the first."""
    folder, options, progress = Path(out), (options or BuildOptions()).given(flags), as_callback(progress)
    manifest, store, run = folder / "town.toml", folder / "priors.zarr", folder / "run"
    is_demo = manifest.is_file() and manifest.read_bytes().startswith(HEADING.encode())
    if not is_demo and not is_free(str(folder)):
        raise PriorsamError(f"{folder} exists and is not a demo. Choose a new or empty folder.")
    picture = claim_picture(folder / "demo.png", Origin([manifest]), overwrite)
    log.info("1/4 Drawing a town. It is synthetic, so its scores say nothing about real imagery.")
    _write_town(manifest)
    log.info("2/4 Building priors with SAM ViT-B.")
    build_priors(manifest, store, options=options, progress=progress)
    log.info("3/4 Training on a frozen DINOv2.")
    train(
        manifest,
        run,
        priors=store,
        cache=folder / "staged",
        device=options.device,
        precision="auto" if options.precision == "int8" else options.precision,
        overwrite=overwrite,
        progress=progress,
        **TRAINING,
    )
    log.info("4/4 Mapping a district that it has not seen.")
    how = MapOptions(priors=store, build=options)
    scores = evaluate(run, manifest, options=how, overwrite=overwrite, progress=progress)
    [map_file] = predict(run, manifest, folder / "map.tif", options=how, overwrite=overwrite, progress=progress)
    _draw(picture, manifest, store, map_file)
    return Demo(scores, picture.path, map_file)


def _write_town(manifest: Path) -> None:
    lines = [
        HEADING,
        'name = "synthetic town"',
        "",
        "[priors]",
        'model = "vit_b"',
    ]
    for value, (name, colour) in enumerate(CLASSES.items()):
        lines += ["", "[[classes]]", f'name = "{name}"', f'color = "{colour}"', f"value = {value}"]
    for split in DISTRICTS:
        lines += ["", "[[scenes]]", f'split = "{split}"', f'image = "{split}.tif"', f'label = "{split}-labels.tif"']
    if not manifest.exists():
        write_bytes(str(manifest), "\n".join([*lines, ""]).encode())

    for seed, (split, (height, width)) in enumerate(DISTRICTS.items()):
        image, labels = draw_town(height, width, seed)
        place = {
            "crs": CRS,
            "transform": Affine(PIXEL, 0, 500_000, 0, -PIXEL, 5_400_000 - 1000 * seed),
        }
        for path, bands in (
            (manifest.with_name(f"{split}.tif"), image),
            (manifest.with_name(f"{split}-labels.tif"), labels[np.newaxis]),
        ):
            if not path.exists():
                write_geotiff(str(path), bands, **place)


def _draw(output: Output, manifest: Path, store: Path, map_file: Path) -> None:
    source, contents = open_manifest(manifest)
    [scene] = source.split("test")
    _, [priors] = require_priors(source, [scene], store)
    window, picture = scene_picture(scene)
    (sgo, sgb), palette = priors.read(window), class_palette(contents.classes)
    panels = [
        ("image (synthetic)", picture),
        ("SGO: objects", object_picture(sgo)),
        ("SGB: boundaries", boundary_picture(sgb)),
        ("prediction", palette[Raster(map_file.as_posix()).read(window)[0]]),
        ("truth", palette[open_labels(scene, contents).read(window)]),
    ]
    save_panels(output, panels, len(panels), contents.classes)
