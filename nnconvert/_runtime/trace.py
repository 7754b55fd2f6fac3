"""Runs a torch model and records what each layer gives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from nnconvert._model.arrays import Array
from nnconvert._runtime.call import Call, as_array, flatten, to_array, to_input, watching
from nnconvert._runtime.foreign_code import guarded

_ROUNDING = 2.0**-25  # the usual error of a float32, as a share of its value


class Trace(NamedTuple):
    layers: dict[str, list[Array]]  # in the order in which they ran
    outputs: list[Array]


def trace(
    call: Call,
    inputs: Sequence[Array],
    names: Collection[str],
    forced: Mapping[str, Sequence[Array]],
    stand_in: Callable[[str, list[Array]], list[Array] | None] = lambda *_: None,
) -> Trace:
    """Records the layers in `names`, on a copy that has never run. One in `forced` passes on those values instead.

    `stand_in` sees each layer's values, and may give others to be recorded, which spares a copy.
    """
    layers: dict[str, list[Array]] = {}

    def record(name: str, output: Any) -> Any:
        if name not in names:
            return output
        tensors = flatten(output)
        others = stand_in(name, list(map(as_array, tensors)))
        layers[name] = list(map(to_array, tensors)) if others is None else others
        if name not in forced:
            return output
        given = iter(forced[name])
        return tree_map_only(torch.Tensor, lambda own: torch.tensor(next(given)).to(own.dtype), output)

    call, modules = call.fresh(), {name.partition("#")[0] for name in names} | set(names)
    with guarded("running the model in PyTorch"), torch.no_grad(), watching(call.module, modules, record):
        return Trace(layers, [to_array(tensor) for tensor in call(*map(to_input, inputs)).values()])


class RoundedSampling(TorchFunctionMode):
    """Moves what interpolation gives by as much as the rounding of its positions may, which grows with the image."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (functional.interpolate, functional.grid_sample) and "nearest" not in kwargs["mode"]:
            noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).sign()
            return result * (1 + noise * _ROUNDING * max(args[0].shape[2:]))
        return result
