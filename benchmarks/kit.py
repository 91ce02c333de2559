"""What the benchmarks need of SAM on a host with no network, in 16 MB and 2 MB more for each image.

    python benchmarks/kit.py IMAGE... --out KIT [--model vit_h] [--tile 512]
    python benchmarks/kit.py KIT/IMAGE.jpg --out sam.pth [--model vit_h]

A kit holds the real prompt encoder and mask decoder, and the real embedding of each image's top left tile. From those,
the second command makes a whole SAM. Its encoder has random weights of the true shapes and does all its work, but the
embedding is hidden in its position table, so loud that it is what comes out. So every program decodes real masks.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from segment_anything import sam_model_registry

from priorsam.pipeline.basics.devices import DTYPES, choose_device, choose_precision
from priorsam.pipeline.sam.generator import MaskGenerator, to_frame

LOUD = 4096
LAST_NORM = "image_encoder.neck.3."


def pack(images, kit, model, tile):
    device = choose_device()
    generator = MaskGenerator.load(model, device, DTYPES[choose_precision("auto", device)])
    kit.mkdir(parents=True, exist_ok=True)
    weights = generator.sam.state_dict()
    real = {name: weights[name] for name in weights if "image_encoder" not in name or name.startswith(LAST_NORM)}
    save_file(real, kit / "decoder.safetensors")
    for path in images:
        pixels = np.array(Image.open(path).convert("RGB"))[:tile, :tile]
        Image.fromarray(pixels).save(kit / f"{path.stem}.jpg", quality=90)
        embedding = generator.embed(to_frame(pixels)).half().contiguous()
        save_file({"embedding": embedding}, kit / f"{path.stem}.safetensors")


def stand_in(image, model):
    """SAM's weights, which give any input the masks of `image`, one of a kit's JPEGs."""
    torch.manual_seed(0)
    with choose_device():
        weights = sam_model_registry[model]().state_dict()
    weights |= load_file(image.with_name("decoder.safetensors"))
    embedding = load_file(image.with_suffix(".safetensors"))["embedding"].permute(0, 2, 3, 1).float()
    for name in weights:
        if "rel_pos" in name:
            weights[name].normal_(std=0.1)
    normed = (embedding - weights[LAST_NORM + "bias"]) / weights[LAST_NORM + "weight"]
    weights["image_encoder.pos_embed"][..., :256] = LOUD * normed
    torch.nn.init.dirac_(weights["image_encoder.neck.0.weight"]).div_(LOUD)
    torch.nn.init.dirac_(weights["image_encoder.neck.2.weight"])
    return {name: tensor.cpu() for name, tensor in weights.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="vit_h")
    parser.add_argument("--tile", type=int, default=512)
    options = parser.parse_args()
    if options.out.suffix == ".pth":
        torch.save(stand_in(options.images[0], options.model), options.out)
    else:
        pack(options.images, options.out, options.model, options.tile)
