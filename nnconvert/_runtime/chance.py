"""Finds the random tensors of a model that no state dict can restore."""

from collections.abc import Callable, Iterator

import torch
from torch import nn


def drawn_at_random(model: nn.Module, build_again: Callable[[], nn.Module]) -> list[str]:
    """The tensors outside its state dict that come out differently in a second build."""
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
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, list | tuple | dict) and depth < 2:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth + 1)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_meta or first.layout != torch.strided:
        return True
    return torch.equal(first, second) or torch.equal(first.nan_to_num(), second.nan_to_num())
