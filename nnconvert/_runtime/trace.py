"""Runs a torch model and records what each layer gives."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.backends import mha
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from nnconvert._model.arrays import Array
from nnconvert._runtime.foreign_code import guarded

_ROUNDING = 2.0**-25  # the usual error of a float32, as a share of its value


class Trace(NamedTuple):
    layers: dict[str, list[Array]]  # in the order in which they ran
    outputs: list[Array]


def trace(
    model: nn.Module, inputs: Sequence[Array], names: Collection[str], forced: Mapping[str, Sequence[Array]]
) -> Trace:
    """Records the layers in `names`. One that is in `forced` passes on those values in place of its own."""
    layers: dict[str, list[Array]] = {}

    def record(name: str, output: Any) -> Any:
        if name not in names:
            return output
        layers[name] = [_to_array(tensor) for tensor in flatten(output)]
        if name not in forced:
            return output
        others = iter(forced[name])
        return tree_map_only(torch.Tensor, lambda own: torch.tensor(next(others)).to(own.dtype), output)

    modules = {name.partition("#")[0] for name in names} | set(names)
    with guarded("running the model in PyTorch"), torch.no_grad(), watching(model, modules, record):
        outputs = model(*(_to_input(array) for array in inputs))
    return Trace(layers, [_to_array(tensor) for tensor in flatten(outputs)])


@contextmanager
def watching(model: nn.Module, modules: Collection[str], seen: Callable[[str, Any], Any]) -> Iterator[None]:
    """Passes each output of `modules` through `seen`. A module's second run is named `name#2`."""
    runs: Counter[str] = Counter()

    def hook(name: str) -> Callable[..., Any]:
        def after(module: nn.Module, inputs: Any, output: Any) -> Any:
            runs[name] += 1
            return seen(name if runs[name] == 1 else f"{name}#{runs[name]}", output)

        return after

    with ExitStack() as hooks:
        hooks.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)  # it passes nested tensors between the layers, which no export does
        for name, module in model.named_modules():
            if name in modules:
                hooks.enter_context(module.register_forward_hook(hook(name)))
        yield


class RoundedSampling(TorchFunctionMode):
    """Moves what interpolation gives by as much as the rounding of its positions may, which grows with the image."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (functional.interpolate, functional.grid_sample) and "nearest" not in kwargs["mode"]:
            noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).sign()
            return result * (1 + noise * _ROUNDING * max(args[0].shape[2:]))
        return result


def flatten(value: Any) -> list[torch.Tensor]:
    """The tensors in nested results, depth first."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    return [tensor for item in value for tensor in flatten(item)] if isinstance(value, list | tuple) else []


def _to_input(array: Array) -> torch.Tensor:
    tensor = torch.tensor(array)
    return tensor.float() if tensor.dtype == torch.float16 else tensor  # a float16 export is held against float32


def _to_array(tensor: torch.Tensor) -> Array:
    return tensor.detach().numpy().copy()  # the next layer may work in place
