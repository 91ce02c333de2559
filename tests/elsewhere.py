"""A second device with no GPU: its tensors hold CPU ones, and mixing the two kinds is an error, as it is on CUDA.

`python elsewhere.py 'COMMAND' ...` runs commands on it. A process can register such a device only once.
"""

import shlex
import sys
from collections import Counter
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

aten, CALLS = torch.ops.aten, Counter()
COPIES = aten.copy_.default, aten._copy_from.default
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_  # their indices may be on the host


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("elsewhere", Backend())
DEVICE = torch.device("elsewhere", 0)


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        with torch.inference_mode(inner.is_inference()):
            held = cls._make_wrapper_subclass(
                cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=DEVICE
            )
        held.inner = inner
        return held

    def __tensor_flatten__(self):  # so that a module swaps its parameters for these
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Held(tensors["inner"])

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, *args, **kwargs or {})


def run(function, *args, **kwargs):
    CALLS[function.__name__] += 1
    if function is aten._has_compatible_shallow_copy_type.default:  # a module asks this as it moves
        return False
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    indexes = function.overloadpacket in INDEXING and isinstance(args[0], Held)
    checked = [each for each in given if not indexes or each.is_floating_point()]
    if function not in COPIES and any(not isinstance(each, Held) and each.ndim for each in checked):
        raise RuntimeError(f"{function} mixes two devices")
    if function is aten._copy_from.default:
        function, args = aten.copy_.default, (args[1], args[0])
    leaves = (device := kwargs.get("device")) is not None and device.type == "cpu"
    kwargs |= {"device": torch.device("cpu")} if device else {}
    args, kwargs = tree_map_only(Held, lambda held: held.inner, (args, kwargs))
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        result = function(*args, **kwargs)
    originals = {id(getattr(each, "inner", each)): each for each in given}

    def outer(inner):
        if function._schema.is_mutable and id(inner) in originals:
            return originals[id(inner)]
        return inner if leaves else Held(inner)

    return tree_map_only(torch.Tensor, outer, result)


LIBRARY = torch.library.Library("aten", "IMPL")
MAKERS = aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m, aten._copy_from.default
for maker in (*MAKERS, aten.arange.default, aten.arange.start, aten.arange.start_step):
    LIBRARY.impl(maker, partial(run, maker), "PrivateUse1")
# Only backends with kernels of their own are sent here.
LIBRARY.impl("convolution_overrideable", partial(run, aten.convolution.default), "PrivateUse1")


def main():
    from priorsam.pipeline.basics import devices

    devices.choose_device = lambda name="auto": DEVICE

    from priorsam.cli.main import app
    from priorsam.model.inference.blocks import BATCH_PIXELS
    from priorsam.pipeline.sam.generator import BATCHES, ENCODER_BUDGET

    for table in (BATCH_PIXELS, BATCHES, ENCODER_BUDGET):
        table[DEVICE.type] = table["cpu"]
    for line in sys.argv[1:]:
        CALLS.clear()
        app(shlex.split(line), standalone_mode=False)
        print(f"{CALLS.total()} calls on the device")


if __name__ == "__main__":
    main()
