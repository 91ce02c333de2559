"""What are the priors worth? Trains each variant for equal steps on several seeds, and prints a table.

    python benchmarks/study.py MANIFEST... --out DIR

Run it again to continue. It needs the `bench` extra.
"""

import argparse
import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from scipy import ndimage
from torch.utils.data import DataLoader

from priorsam.model.inference.predictor import MapOptions
from priorsam.model.run import Run
from priorsam.model.scoring import metrics
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.training.data import load_data
from priorsam.model.training.train import train
from priorsam.pipeline.files import write_bytes
from priorsam.pipeline.priors.arrays import ScenePriors
from priorsam.pipeline.priors.build import build_priors
from priorsam.pipeline.priors.store import PriorStore
from priorsam.pipeline.priors.tile import release_sam
from priorsam.pipeline.scenes.source import open_manifest

SMALL = {"backbone": "mobilenetv4_conv_small.e2400_r224_in1k", "width": 32, "crop": 128, "steps": 300}


@dataclass(frozen=True)
class Variant:
    title: str
    settings: dict = field(default_factory=dict)
    store: str = "0.96"
    seeds: int = 3


PLAIN = {"object_pooling": False, "object_edges": False}
PAPER = PLAIN | {"object_loss": 1.0, "boundary_loss": 0.1}
VARIANTS = {
    "none": Variant("No priors: `--fusion none`", {"fusion": "none"}, seeds=5),
    "unet": Variant("U-Net", {"fusion": "none"}, seeds=5),
    "default": Variant("The defaults", seeds=5),
    "stability": Variant("The defaults, on priors of stability 0.92", store="0.92"),
    "misplaced": Variant("The defaults, on priors from the wrong place", store="misplaced"),
    "pool": Variant("ACMF and object pooling", {"object_edges": False}),
    "acmf": Variant("ACMF", PLAIN),
    "obj": Variant("ACMF and Lobj", PAPER | {"boundary_loss": 0}),
    "bdy": Variant("ACMF and Lbdy", PAPER | {"object_loss": 0}),
    "paper": Variant("ACMF and both losses: the paper's method", PAPER),
    "independent": Variant("The same with independent SSP", PAPER | {"ssp": "independent"}),
    "concat": Variant("The same with concat in place of ACMF", PAPER | {"fusion": "concat"}),
    "half": Variant("The paper's method on half the ground", PAPER | {"fraction": 0.5}),
}


class UNet(torch.nn.Module):
    """segmentation-models-pytorch's, in the network's place, so that crops, optimiser and scoring are the same."""

    priors = None

    def __init__(self, architecture, pretrained=False):
        import segmentation_models_pytorch as smp

        super().__init__()
        a = architecture
        self.register_buffer("mean", torch.zeros(a.bands))
        self.register_buffer("std", torch.ones(a.bands))
        unet = smp.Unet(f"tu-{a.backbone}", encoder_weights=pretrained or None, in_channels=a.bands, classes=a.classes)
        self.encoder, self.decoder, self.head = unet.encoder, unet.decoder, unet.segmentation_head

    def forward(self, image, sgo, sgb):
        image = (image - self.mean[:, None, None]) / self.std[:, None, None]
        return self.head(self.decoder(self.encoder(image.contiguous(memory_format=torch.channels_last)))).float()


def misplace(source, target):
    """Copy a store, with each tile's priors given half a turn. They look as real, and describe other ground."""
    shutil.copytree(source, draft := target.with_suffix(".partial"), dirs_exist_ok=True)
    store = PriorStore.open(draft)
    for record in store.scenes.values():
        priors = ScenePriors(store.location, record)
        for window in priors.tiling.windows(store.done(record)):
            sgo, sgb = (priors.read_layer(name, window).copy() for name in ("sgo", "sgb"))
            for box in ndimage.find_objects((sgo > 0).view(np.uint8)):  # the rest may be nodata
                sgo[box], sgb[box] = np.rot90(sgo[box], 2), np.rot90(sgb[box], 2)
            priors.write(window, sgo, sgb)
    draft.rename(target)


@torch.no_grad()
def validation_scores(run, manifest, store):
    """Crop by crop, since held-out blocks are no scenes that `evaluate` could map."""
    data, network = load_data(manifest, store, run.record.settings), run.network()
    confusion, edges = 0, 0
    for image, label, sgo, sgb in DataLoader(data.validation, 8):
        for truth, predicted in zip(label.numpy(), network(image, sgo, sgb).argmax(1).numpy(), strict=True):
            confusion += metrics.confusion_matrix(truth, predicted, len(data.classes))
            edges += metrics.boundary_counts(truth, predicted)
    return metrics.scores_from(confusion, data.classes, edges)


def measure(manifest, stem, name, seed):
    variant, folder = VARIANTS[name], Path(f"{stem}-{name}-{seed}")
    if not (result := folder / "study.json").exists():
        store = f"{stem}-{variant.store}.zarr"
        with ExitStack() as stack:
            for module in ("run", "weights") if name == "unet" else ():
                stack.enter_context(patch(f"priorsam.model.{module}.PriorSamDBNet", UNet))
            train(manifest, folder, priors=store, seed=seed, **SMALL | variant.settings)
            val = validation_scores(Run.open(folder), manifest, store)
            test = evaluate(folder, manifest, options=MapOptions(priors=store))
        write_bytes(str(result), json.dumps([val.miou, val.bf1, test.miou, test.bf1]).encode())
    return json.loads(result.read_text())


def prepare_priors(manifest, stem, tile):
    for stability in (0.96, 0.92):
        build_priors(manifest, f"{stem}-{stability}.zarr", tile=tile, stability=stability)
    if not (misplaced := Path(f"{stem}-misplaced.zarr")).exists():
        misplace(f"{stem}-0.96.zarr", misplaced)
    release_sam()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="for the priors and the runs")
    parser.add_argument("--tile", type=int, default=1024, help="SAM's")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    options = parser.parse_args()
    for manifest in options.manifests:
        name = open_manifest(manifest)[1].name or Path(manifest).stem
        prepare_priors(manifest, stem := options.out / name, options.tile)
        print(f"\n| {name} | Seeds | Validation mIoU | Validation BF1 | Test mIoU | Test BF1 |\n{'|---' * 6}|")
        with ProcessPoolExecutor(
            options.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
        ) as pool:
            rows = [pool.map(partial(measure, manifest, stem, key), range(v.seeds)) for key, v in VARIANTS.items()]
            for variant, runs in zip(VARIANTS.values(), rows, strict=True):
                cells = [f"{column.mean():.1f} ± {column.std(ddof=1):.1f}" for column in 100 * np.transpose([*runs])]
                print(f"| {variant.title} | {variant.seeds} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
