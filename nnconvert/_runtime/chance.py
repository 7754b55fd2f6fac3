"""Finds the random tensors of a model that no state dict can restore."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn


def drawn_at_random(model: nn.Module, build_again: Callable[[], nn.Module]) -> list[str]:
    """The tensors, arrays and lists of indices outside its state dict that come out differently in a second build."""
    first = _loose_tensors(model)
    second = _loose_tensors(build_again()) if first else {}
    return [name for name, tensor in first.items() if name in second and not _are_equal(tensor, second[name])]


def _loose_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    listed = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    found = {}
    for path, module in model.named_modules():
        recomputed = {name.rpartition("_")[0] for name in module._parameters} if module._forward_pre_hooks else set()
        for name, value in (vars(module) | module._buffers).items():
            tensors = () if name in recomputed else _tensors_in(value, 0)  # as by weight norm or pruning
            for index, tensor in enumerate(x for x in tensors if id(x) not in listed and not nn.parameter.is_lazy(x)):
                found[f"{path}.{name}".lstrip(".") + (f"[{index}]" if index else "")] = tensor
    return found


def _tensors_in(value: object, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif _holds_numbers(value):
        yield torch.from_numpy(np.array(value, float))
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, list | tuple | dict) and depth < 2:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth + 1)


def _holds_numbers(value: object) -> bool:
    """An array, or a list of indices such as a shuffled order."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, list) and bool(value) and all(isinstance(item, int | np.integer) for item in value)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_meta or first.layout != torch.strided:
        return True
    return torch.equal(first, second) or torch.equal(first.nan_to_num(), second.nan_to_num())
