"""What are the priors worth? Trains each variant on several seeds, and prints a table of test scores.

    python benchmarks/study.py MANIFEST... --out DIR [--layered MANIFEST]

Run it again to continue. It needs the `bench` extra.
"""

import argparse
import hashlib
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load, save

from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.scoring.evaluate import evaluate
from priorsam.model.scoring.report import Report
from priorsam.model.training.train import train
from priorsam.pipeline.basics.files import write_bytes
from priorsam.pipeline.basics.guest import keep_freed_memory
from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.priors.tile import release_sam
from priorsam.pipeline.scenes.source import open_manifest

DINOV2_B = "vit_base_patch14_reg4_dinov2.lvd142m"
UNET_TIME = 10  # times that of the defaults


@dataclass(frozen=True)
class Variant:
    title: str
    settings: dict = field(default_factory=dict)
    store: str | None = None
    tta: bool = False


class Superpixels:
    """In SAM's place: SLIC regions of about 2,500 px, which cost almost nothing."""

    def identity(self, settings):
        return "slic"

    def prepare(self, settings):
        return "cpu", "fp32"

    def __call__(self, tile, settings):
        from skimage.segmentation import slic

        return slic(tile, n_segments=max(1, tile[..., 0].size // 2500)).astype(np.uint16)


STORES = {
    "sam": {},
    "paper": {"preset": "paper", "tile": 1024},
    "slic": {"options": BuildOptions(segmenter=Superpixels())},
}
VARIANTS = {
    "default": Variant("The defaults", store="sam"),
    "none": Variant("No priors: `--fusion none`", {"fusion": "none"}),
    "pooling": Variant("With `object_pooling`", {"object_pooling": True}, "sam"),
    "slic": Variant("Superpixels in place of SAM's objects", store="slic"),
    "slower": Variant("DINOv2-B with `--crop 512` and `--tta`", {"backbone": DINOV2_B, "crop": 512}, "sam", tta=True),
    "layers": Variant("With further layers", store="sam"),
    "unet": Variant("U-Net, given ten times the time", {"fusion": "none", "backbone": "resnet18", "patience": 10**6}),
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
        self.encoder = torch.nn.ModuleDict({"backbone": unet.encoder})
        self.decoder, self.head = unet.decoder, unet.segmentation_head

    def forward(self, image, *priors):
        image = (image - self.mean[:, None, None]) / self.std[:, None, None]
        return self.head(
            self.decoder(self.encoder.backbone(image.contiguous(memory_format=torch.channels_last)))
        ).float()


@contextmanager
def quick_scoring(folder):
    """Runs on one frozen encoder share the test scenes' tokens in `folder`, and nobody reads their reports."""

    def tokens(network, image):
        if network not in names:
            names[network] = network.encoder.identity()
        pixels = hashlib.md5(image.cpu().contiguous().numpy()).hexdigest()
        if not (kept := folder / f"{names[network]}-{pixels}").exists():
            write_bytes(str(kept), save({"tokens": encode(network, image).contiguous()}))
        return load(kept.read_bytes())["tokens"].to(image.device)

    encode, names = PriorSamDBNet.tokens, {}
    with (
        patch.object(PriorSamDBNet, "tokens", tokens),
        patch.object(Report, "write", lambda report, result, *_: result),
    ):
        yield


def unet_steps(manifest, stem, seed):
    """From the time of the defaults at this seed, and of a few steps. It is kept, so that the run can continue."""
    if not (kept := Path(f"{stem}-unet-{seed}.steps")).exists():
        times = {}

        def clock(stage, done, total):
            times[stage, done] = time.perf_counter()

        train(
            manifest,
            f"{stem}-unet-{seed}-trial-{time.time_ns()}",
            steps=12,
            progress=clock,
            **VARIANTS["unet"].settings,
        )
        seconds = UNET_TIME * json.loads(Path(f"{stem}-default-{seed}/study.json").read_text())["seconds"]
        kept.write_text(str(round(seconds * 10 / (times["Training", 11] - times["Training", 1]))))
    return int(kept.read_text())


def measure(manifest, stem, name, variant, seed):
    keep_freed_memory()
    folder = Path(f"{stem}-{name}-{seed}")
    if not (result := folder / "study.json").exists():
        store, settings = variant.store and f"{stem}-{variant.store}.zarr", dict(variant.settings)
        with ExitStack() as stack:
            if name == "unet":
                for module in ("network.dbnet", "weights"):
                    stack.enter_context(patch(f"priorsam.model.{module}.PriorSamDBNet", UNet))
                settings["steps"] = unet_steps(manifest, stem, seed)
            start = time.perf_counter()
            train(manifest, folder, priors=store, seed=seed, **settings)
            seconds = time.perf_counter() - start
            with quick_scoring(folder.with_name("tokens")):
                test = evaluate(folder, manifest, priors=store, tta=variant.tta)
        write_bytes(str(result), json.dumps({"miou": test.miou, "bf1": test.bf1, "seconds": seconds}).encode())
    return json.loads(result.read_text())


def main(variants, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("manifests", nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="for the priors and the runs")
    parser.add_argument("--layered", help="the first manifest again, with `extra` layers, for the variant `layers`")
    parser.add_argument(
        "--only", nargs="+", choices=variants, default=list(variants), help="`unet` needs `default` done"
    )
    parser.add_argument("--model", default="vit_h", help="SAM's size")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which share the cores")
    options = parser.parse_args()
    stems = {path: options.out / (open_manifest(path)[1].name or Path(path).stem) for path in options.manifests}
    for manifest, stem in stems.items():
        for store in {variants[name].store for name in options.only} - {None}:
            build_priors(manifest, f"{stem}-{store}.zarr", model=options.model, **STORES[store])
    release_sam()
    layered = {options.layered: stems[options.manifests[0]]} if options.layered else {}

    print("| Data | Variant | mIoU | BF1 | Seconds of training |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(
        options.jobs,
        multiprocessing.get_context("spawn"),
        torch.set_num_threads,
        (max(1, torch.get_num_threads() // options.jobs),),
    ) as pool:
        for names in ([name for name in options.only if name != "unet"], {"unet"} & set(options.only)):
            rows = {
                (stem.name, name): [
                    pool.submit(measure, manifest, stem, name, variants[name], seed) for seed in range(options.seeds)
                ]
                for name in names
                for manifest, stem in (layered if name == "layers" else stems).items()
            }
            for (data, name), runs in rows.items():
                columns = 100 * np.array([[run.result()[key] for run in runs] for key in ("miou", "bf1")])
                cells = [f"{c.mean():.1f}" + (f" ± {c.std(ddof=1):.1f}" if len(c) > 1 else "") for c in columns]
                print(
                    f"| {data} | {variants[name].title} |",
                    " | ".join(cells),
                    f"| {runs[0].result()['seconds']:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main(VARIANTS, __doc__)
