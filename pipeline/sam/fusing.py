"""Running the engine's hot functions as compiled kernels, or as they are."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from priorsam.pipeline.basics.progress import log

# A fit of the normal distribution function on ±4, as 0.5 + x·p(x²). The GELU is then within 3e-4 of the true one.
_CDF = (
    2.25885505e-08,
    -1.58884532e-06,
    4.77642612e-05,
    -8.12191228e-04,
    8.76370983e-03,
    -6.45544555e-02,
    3.97870300e-01,
)


class Fuse(Protocol):
    def __call__[Function: Callable](self, function: Function, /) -> Function: ...


def plain[Function: Callable](function: Function) -> Function:
    return function


def fuser(device: torch.device) -> Fuse:
    """Compiles on first use. torch keeps the kernels on disk. Without a working compiler, nothing is compiled."""
    if device.type == "mps":
        return plain
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(64, device=device))
    except Exception as error:  # torch has no one type for a missing compiler, header or Triton
        log.info("SAM is not compiled, since torch cannot compile here (%s).", str(error).strip().splitlines()[0])
        return plain
    return _compiled


@cache
def _compiled(function: Callable) -> Any:
    compiled = torch.compile(function, fullgraph=True)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.is_cuda and argument.dtype == torch.int64:
                torch._dynamo.maybe_mark_dynamic(argument, 0)  # lists of indices differ in length from tile to tile
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # inductor's advice on its settings
            return compiled(*arguments)

    return call


def replayed(function: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """As one CUDA graph, for inputs like `example`. The host is then free to queue what comes next."""
    function(held := example.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        result = function(held)

    def replay(x: Tensor) -> Tensor:
        held.copy_(x)
        graph.replay()
        return result.clone()

    return replay


def gelu(x: Tensor) -> Tensor:
    """May overwrite `x`. Compiled for 16 bits it is a polynomial, whose error is below theirs."""
    if not torch.compiler.is_compiling():
        return torch.ops.aten.gelu_(x)
    if x.dtype == torch.float32:
        return F.gelu(x)
    near = x.float().clamp(-4, 4)
    series: Any = _CDF[0]
    for term in _CDF[1:]:
        series = series * (near * near) + term
    return (x.float() * (0.5 + near * series)).to(x.dtype)
