"""Choosing where a model runs, and in what precision."""

import ctypes
import platform
from pathlib import Path

import torch

from priorsam.pipeline.errors import PriorsamError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def choose_device(name: str = "auto") -> torch.device:
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind in usable if usable[kind])
    if not usable.get(name):
        raise PriorsamError(f"torch {torch.__version__} cannot use a '{name}' device here. Use --device auto.")
    return torch.device(name)


def choose_precision(name: str, device: torch.device) -> str:
    """`auto` is bf16 only where the hardware has it: emulated bf16 is several times slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bf16" if native else "fp32"


def describe_device(device: torch.device, precision: str) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} in {precision}"
    choice = f"{device.type} in {precision}"
    if Path("/proc/driver/nvidia/version").exists() and not torch.cuda.is_available():
        return f"{choice} (this machine has an NVIDIA card that torch {torch.__version__} cannot use)"
    return choice


def keep_freed_memory() -> None:
    """Stop glibc returning each large tensor to the kernel: faulting it back in takes a sixth of a CPU run."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, top_pad, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -2, -3
        if mallopt(mmap_threshold, 2**28):
            mallopt(trim_threshold, 2**30)
            mallopt(top_pad, 2**26)  # other threads, such as a Dask worker's, have heaps of this size
