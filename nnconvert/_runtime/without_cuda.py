"""Lets code that was written for a GPU run on the CPU, where every export is made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nnconvert._runtime.replacing import replacing

_TYPES = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")
_IDLE_CALLS = ("set_device", "synchronize")


@contextmanager
def cuda_as_cpu() -> Iterator[None]:
    """`.cuda()`, `.to("cuda")`, `device="cuda"` and `torch.cuda.FloatTensor` all give CPU tensors."""
    with ExitStack() as stack:
        for kind in _TYPES:
            stack.enter_context(replacing(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor")))
        for name in _IDLE_CALLS:
            stack.enter_context(replacing(torch.cuda, name, lambda *_, **__: None))
        stack.enter_context(_OnCpu())
        yield


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if _is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        if func is torch.Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], "cpu", *args[2:])
        elif func is torch.Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace(".cuda.", "."), *args[2:])
        return func(*args, **kwargs)


def _is_gpu(device: object) -> bool:
    """A bare number is a GPU's index."""
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith(("cuda", "mps")))
