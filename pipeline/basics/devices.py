"""Choosing where a model runs and in what precision, and what differs between devices."""

import platform
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from priorsam.pipeline.errors import PriorsamError, Stopped

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TURN = threading.RLock()
"""Several threads read and write, and take turns on the device."""
_OTHER_TORCH = "pytorch.org/get-started/locally names the torch to install"


def choose_device(name: str = "auto") -> torch.device:
    usable = {"cuda": cuda_fault() is None, "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind in usable if usable[kind])
    if not usable.get(name):
        cause = cuda_fault() if name == "cuda" else f"torch {torch.__version__} cannot use a '{name}' device here"
        raise PriorsamError(f"{cause}. Use --device auto.")
    return torch.device(name)


def cuda_fault() -> str | None:
    """Why no CUDA card can be used, or None if one can."""
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use a 'cuda' device here, and {_OTHER_TORCH}"
    major, minor = torch.cuda.get_device_capability()
    # Machine code runs on later cards of its generation, and PTX on all later cards.
    for kind, _, number in (target.rstrip("af").partition("_") for target in torch.cuda.get_arch_list()):
        if kind == "sm" and int(number) // 10 != major:
            continue
        if kind not in ("sm", "compute") or int(number) <= 10 * major + minor:
            return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}. "
        f"Older cards need a build for CUDA 12.6, and {_OTHER_TORCH}"
    )


def choose_precision(name: str, device: torch.device) -> str:
    """`auto` is a 16-bit type only where the hardware has it: emulation is several times slower than fp32."""
    if name == "fp16" and device.type == "cpu":
        raise PriorsamError("--precision fp16 is for a GPU. On a CPU, use auto, bf16 or fp32.")
    if name == "int8" and not has_int8(device):
        raise PriorsamError("--precision int8 is for an x86 CPU. Here, use auto.")
    if name not in ("auto", "int8"):  # int8 is for SAM's encoder alone, and the rest is then as in auto
        return name
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def has_int8(device: torch.device) -> bool:
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available()


def sam_precision(name: str, device: torch.device, is_loose: bool) -> str:
    """Loose masks are judged by the maps that they give, so for them `auto` takes int8 over fp32."""
    precision = choose_precision(name, device)
    takes_int8 = name == "auto" and precision == "fp32" and is_loose and has_int8(device)
    return "int8" if takes_int8 or name == "int8" else precision


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, None if precision == "fp32" else DTYPES[precision], precision != "fp32")


def describe_device(device: torch.device, precision: str) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} in {precision}"
    if shutil.which("nvidia-smi") and (fault := cuda_fault()):
        return f"{device.type} in {precision} (this machine has an NVIDIA card, but {fault})"
    return f"{device.type} in {precision}"


def send(values: Any, device: torch.device) -> Tensor:
    """An array on the device. Only CUDA may be left to copy it later: MPS would read a temporary after it is freed."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def seed(number: int, device: torch.device) -> None:
    """`torch.manual_seed` would also seed the devices that we do not use."""
    torch.default_generator.manual_seed(number)
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).manual_seed(number)


def free_memory(device: torch.device) -> float:
    """Bytes that new tensors may take."""
    if device.type == "cuda":
        held = torch.cuda.memory_stats_as_nested_dict(device)
        spare = held["reserved_bytes"]["all"]["current"] - held["allocated_bytes"]["all"]["current"]
        return torch.cuda.mem_get_info(device)[0] + spare
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return float("inf")


def is_out_of_memory(error: BaseException) -> bool:
    """MPS and cuBLAS raise plain errors."""
    words = ("out of memory", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and (
        isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)
    )


@contextmanager
def stopping_if_dead() -> Iterator[None]:
    """After most CUDA faults every later call in the process fails too, so trying again is no use."""
    try:
        yield
    except RuntimeError as error:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            raise Stopped(
                f"The GPU of {platform.node()} has failed ({str(error).splitlines()[0]}). "
                "Finished work is kept: run the command again, without that GPU if it recurs."
            ) from error
        raise
