"""The GPU script runs, so that time on a GPU goes into measuring."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from priorsam.model.demo.town import draw_town
from priorsam.pipeline.sam.weights import load_sam

ONE_BLOCK = """
from functools import partial
from segment_anything.build_sam import _build_sam, sam_model_registry
sam_model_registry["vit_h"] = partial(_build_sam, 256, 1, 4, [])
"""


def test_the_gpu_script_runs_with_no_network(tmp_path):
    weights = load_sam("vit_b").state_dict()
    kept = {name: each for name, each in weights.items() if "image_encoder" not in name or "neck.3" in name}
    save_file(kept, tmp_path / "decoder.safetensors")
    embedding = torch.randn(1, 256, 64, 64, generator=torch.Generator().manual_seed(0))
    save_file({"embedding": embedding / 8}, tmp_path / "town.safetensors")
    Image.fromarray(np.moveaxis(draw_town(256, 256, seed=0)[0], 0, 2)).save(tmp_path / "town.jpg")
    (tmp_path / "sitecustomize.py").write_text(ONE_BLOCK)
    variables = {"PYTHONPATH": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "empty")}
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = Path(__file__).parents[1] / "benchmarks/gpu.sh"
    done = subprocess.run(
        [script, tmp_path / "town.jpg", "tiny"], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert all(words in done.stdout for words in ("agreement", "frame, SAM included", "step: none"))
