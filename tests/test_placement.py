"""Whole commands on a second device, where a tensor that is left on the host is an error."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import shapely
import torch
from helpers import NAMES, TINY, blocks, make_dataset, read, write_features
from segment_anything.build_sam import _build_sam

import priorsam
from priorsam.pipeline.sam.weights import load_sam

RUNS = {
    "full": TINY | {"steps": 2, "object_loss": 1.0, "boundary_loss": 0.1},
    "frozen": TINY | {"recipe": "frozen", "backbone": "test_vit", "backbone_rate": 0.0, "steps": 2},
    "clicks": {"recipe": "frozen", "backbone": "test_vit", "pretrained": False, "crop": 64},
}
DRIVER = """
from functools import partial
import elsewhere, pytest, torch
from segment_anything.build_sam import _build_sam, sam_model_registry
sam_model_registry["vit_b"] = partial(_build_sam, 64, 1, 2, [])
with pytest.raises(RuntimeError, match="two devices"):
    torch.ones(2, device=elsewhere.DEVICE) + torch.ones(2)
elsewhere.main()
"""


def test_every_tensor_is_on_the_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_dataset(tmp_path, ("train", "val"), (128, 128))
    real = {name: each for name, each in load_sam("vit_b").state_dict().items() if "image_encoder" not in name}
    torch.save(_build_sam(64, 1, 2, []).state_dict() | real, "sam.pth")
    truth = blocks(128, 128)
    pixels = [pixel for land in range(3) for pixel in np.argwhere(truth == land)[::97][:12]]
    points = [(shapely.Point(x + 0.5, y + 0.5), {"class": NAMES[truth[y, x]]}) for y, x in pixels]
    priorsam.draft_manifest("train.tif", write_features(Path("clicks.geojson"), points), "clicks.toml")

    loose = "--points-per-side 2 --predicted-iou 0 --stability 0"
    lines = [f"priors build m.toml --out p.zarr --model vit_b --checkpoint sam.pth {loose}"]
    for name, settings in RUNS.items():
        Path(f"{name}.settings").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        manifest = "clicks.toml" if name == "clicks" else "m.toml"
        lines += [f"train {manifest} --priors p.zarr --out {name} --config {name}.settings"]
        lines += [f"predict {name} train.tif --out {name}.tif" + " --tta" * (name == "frozen")]
    done = subprocess.run([sys.executable, "-c", DRIVER, *lines], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    calls = [int(line.split()[0]) for line in done.stdout.splitlines() if line.endswith("on the device")]
    assert len(calls) == len(lines) and min(calls) > 100

    for name in RUNS:
        priorsam.predict(name, "train.tif", f"{name}-cpu.tif", tta=name == "frozen", device="cpu", precision="fp32")
        assert np.mean(read(f"{name}.tif") == read(f"{name}-cpu.tif")) > 0.999
