"""Gets a model of unknown code ready to be exported or timed."""

import copy

import torch
from torch import nn

from nnconvert._runtime.foreign_code import guarded


def own_copy(model: nn.Module) -> nn.Module:
    """A copy that we may change. deepcopy alone refuses a weight that a hook has computed, as pruning's does."""
    attributes = (value for _, module in model.named_modules() for value in vars(module).values())
    computed = {id(x): x.detach().clone() for x in attributes if isinstance(x, torch.Tensor) and not x.is_leaf}
    with guarded("copying the model"):
        return copy.deepcopy(model, computed)


def prepared(model: nn.Module) -> nn.Module:
    """On the CPU, in float32 and in evaluation mode."""
    with guarded("preparing the model"):
        model.eval()  # an override may return nothing
        return _without_wrappers(in_float32(model))


def in_float32(model: nn.Module) -> nn.Module:
    """On the CPU too. Unlike `Module.to`, it reaches the tensors that are plain attributes."""
    for _, module in model.named_modules():
        plain = {name: value.detach().cpu() for name, value in vars(module).items() if isinstance(value, torch.Tensor)}
        vars(module).update({name: x.float() if x.is_floating_point() else x for name, x in plain.items()})
    return model.cpu().float()


def has_python_modules(model: nn.Module) -> bool:
    return not isinstance(model, torch.jit.ScriptModule)


def part_of(model: nn.Module, name: str) -> nn.Module:
    with guarded(f"taking --module {name}"):
        parts: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        return parts[name]


def _without_wrappers(model: nn.Module) -> nn.Module:
    """DataParallel would look for the GPUs that it was trained on."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _without_wrappers(model.module)
    for name, child in model.named_children():
        if (bare := _without_wrappers(child)) is not child:
            setattr(model, name, bare)
    return model
