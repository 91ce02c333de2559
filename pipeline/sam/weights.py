"""Finding, identifying and loading SAM's weights."""

import hashlib
import pickle
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from segment_anything import sam_model_registry
from segment_anything.modeling import Sam
from torch import Tensor

from priorsam.pipeline.basics.files import full_disk
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.sam.releases import RELEASES

# From the names in transformers to those in segment-anything. The order matters.
_RENAMES = [
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"neck\.conv1", "neck.0"),
    (r"neck\.layer_norm1", "neck.1"),
    (r"neck\.conv2", "neck.2"),
    (r"neck\.layer_norm2", "neck.3"),
    (r"mask_embed\.conv1", "mask_downscaling.0"),
    (r"mask_embed\.layer_norm1", "mask_downscaling.1"),
    (r"mask_embed\.conv2", "mask_downscaling.3"),
    (r"mask_embed\.layer_norm2", "mask_downscaling.4"),
    (r"mask_embed\.conv3", "mask_downscaling.6"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"layer_norm", "norm"),
    (r"\.point_embed\.", ".point_embeddings."),
    (r"(_head|_mlps\.\d)\.layers\.0", r"\1.layers.1"),
    (r"proj_in", "layers.0"),
    (r"proj_out", "layers.2"),
    (r".*\.positional_embedding", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
]
_ENCODER_MATRIX = re.compile(r"(vision|image)_encoder\..*\.(attn\.qkv|attn\.proj|lin1|lin2)\.weight")


def fetch_sam(model: str) -> Path:
    """The published weights of `model`, downloaded unless they are in the Hugging Face cache."""
    release = RELEASES[model]
    try:
        return Path(hf_hub_download(release.repository, "model.safetensors", revision=release.revision))
    except OSError as error:
        if full_disk(error):
            raise
        raise PriorsamError(
            f"Could not download {release.repository} ({type(error).__name__}). "
            f"Run `priorsam weights fetch --model {model}` where there is a network, or give --checkpoint."
        ) from error


def load_sam(model: str, checkpoint: Path | None = None, dtype: torch.dtype = torch.float32) -> Sam:
    """The stock module on the CPU, with nothing initialised. The encoder's matrices are in `dtype`.

    In float32 the tensors share the file's pages. Otherwise each is read and cast in turn: mapped pages would count as
    ours beside their copies, and reading the whole file first takes seconds of page faults.
    """
    path = checkpoint or fetch_sam(model)
    with torch.device("meta"):
        sam = sam_model_registry[model]()
    try:
        sam.load_state_dict(_read(path, dtype), assign=True)
    except RuntimeError as error:
        raise PriorsamError(f"{path} does not hold SAM {model} weights. Give the --model that it is for.") from error
    return sam.requires_grad_(False)


def weights_identity(sam: Sam) -> str:
    """A hash of the tensors, so the same weights in another file format are the same weights."""
    digest = hashlib.sha256()
    for name, tensor in sorted(sam.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:32]


def _stored(path: Path, mapped: bool) -> Iterator[tuple[str, Tensor]]:
    if path.suffix.lower() == ".safetensors":
        with safe_open(path, "pt", backend="mmap" if mapped else "pread") as file:
            yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
    else:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        while tensors:
            yield tensors.popitem()


def _read(path: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    try:
        tensors = {
            name: tensor.to(dtype if _ENCODER_MATRIX.fullmatch(name) else torch.float32)
            for name, tensor in _stored(path, mapped=dtype == torch.float32)
        }
    except (AttributeError, OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise PriorsamError(f"Cannot read {path} as weights. Give a whole .safetensors or .pth file.") from error
    if any(name.startswith("vision_encoder.") for name in tensors):
        return {stock_name(name): tensor for name, tensor in tensors.items()}
    return tensors


def stock_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
