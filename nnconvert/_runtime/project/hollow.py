"""Builds a model for its names and shapes alone, which takes neither memory nor time for its weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FILLERS = {"uniform_", "normal_", "kaiming_uniform_", "constant_", "erfinv_"}
_state = threading.local()


@contextmanager
def hollow(is_on: bool) -> Iterator[None]:
    """Turns the `Hollow` modes around it on or off."""
    was_on, _state.is_on = getattr(_state, "is_on", False), is_on
    try:
        yield
    finally:
        _state.is_on = was_on


class Hollow(TorchFunctionMode):
    """Weights get no values. With `on_meta`, what `torch.empty` makes, which is every layer's weights, has no memory.

    Other tensors stay real, since constructors read them, as in `linspace(...).tolist()`.
    """

    def __init__(self, on_meta: bool) -> None:
        super().__init__()
        self._on_meta = on_meta

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(_state, "is_on", False):
            first = args[0] if args else kwargs.get("tensor")
            is_move = func in (torch.Tensor.to, torch.Tensor.cpu) and getattr(first, "is_meta", False)
            if is_move or getattr(func, "__name__", "") in _FILLERS:
                return first
            if func is torch.empty and self._on_meta:
                kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)
