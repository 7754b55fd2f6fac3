"""What a model does that a graph cannot hold, and that one comparison would not show: state, chance, branches."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from nnconvert._errors import UnsupportedError
from nnconvert._model.arrays import Array
from nnconvert._model.module import is_running_statistic, join
from nnconvert._model.random_inputs import random_inputs
from nnconvert._runtime.call import other_types, to_array, to_input
from nnconvert._runtime.dataflow import Dataflow
from nnconvert._runtime.examples import Examples
from nnconvert._runtime.foreign_code import guarded
from nnconvert._wording import listing

_ROUNDING = 1e-5  # of the largest output; a weight constraint that runs again moves it by less
_STATE_ADVICE = (
    "An ONNX graph keeps nothing between calls. Export a method that takes the state and returns the next one, "
    "with --method."
)


class Behaviour(NamedTuple):
    output_names: list[str]
    is_random: bool
    value_reads: list[str]  # the lines at which Python looks at values that follow from the input
    doubts: list[str]  # why agreement on a few calls would prove nothing
    left_out: list[str]  # the types of what it returns beside tensors


def examine(examples: Examples, globals_before: dict[str, int]) -> Behaviour:
    """Compares a first call with a second one. Raises UnsupportedError for a model that keeps state."""
    inputs, earlier = random_inputs(examples.ports), random_inputs(examples.ports, seed=1)
    unused, used = examples.call.fresh(), examples.call.fresh()
    with guarded("running the model in PyTorch"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        tensors = [to_input(array) for array in inputs]
        seeded = torch.default_generator.manual_seed(0).get_state()
        with Dataflow(tensors) as flow:
            outputs = unused(*tensors)
        first = [to_array(tensor) for tensor in outputs.values()]
        has_drawn = not torch.equal(seeded, torch.get_rng_state())
        is_random = has_drawn and _differ(first, list(examples.call.fresh().run(inputs).values()))
        earlier_result = used.result(*map(to_input, earlier))
        buffers, counters = {name: x.clone() for name, x in used.module.named_buffers()}, dict(_counters(used.module))
        torch.set_rng_state(seeded)
        second = list(used.run(inputs).values())
    changed = [name for name, x in used.module.named_buffers() if name in buffers and _has_moved(buffers[name], x)]
    if any(map(is_running_statistic, changed)):
        raise UnsupportedError(
            f"the model normalises by batch statistics, as in training mode: each call changes {listing(changed, 2)}.\n"
            "Trace or export it again after .eval(), or give its class with --model or --code."
        )
    if changed:
        raise UnsupportedError(f"each call changes the model's state, in {listing(changed, 3)}.\n{_STATE_ADVICE}")
    if _differ(first, second):
        raise UnsupportedError(
            f"the model keeps state: after an earlier call, it gives other results for the same input.\n{_STATE_ADVICE}"
        )
    moving = [name for name, value in _counters(used.module) if counters.get(name, value) != value]
    moving += [name for name, mark in global_tensors(used.module).items() if globals_before.get(name) != mark]
    doubts = [f"calls change the model's state, in {listing(moving, 3)}, which the graph leaves as it was"]
    left_out = [] if used.taken else other_types(earlier_result)
    return Behaviour(list(outputs), is_random, flow.value_reads, doubts if moving else [], left_out)


def global_tensors(model: nn.Module) -> dict[str, int]:
    """A mark of each tensor in the model's classes and their files. No copy of the model is rid of those."""
    classes = {type(module) for _, module in model.named_modules() if not type(module).__module__.startswith("torch.")}
    scopes: dict[str, Mapping[str, object]] = {kind.__name__: vars(kind) for kind in classes}
    scopes |= {
        kind.__module__: vars(sys.modules[kind.__module__]) for kind in classes if kind.__module__ in sys.modules
    }
    return {
        f"{scope}.{name}": hash((id(value), value._version))
        for scope, values in scopes.items()
        for name, value in values.items()
        if isinstance(value, torch.Tensor)
    }


def _counters(model: nn.Module) -> Iterator[tuple[str, int]]:
    for path, module in model.named_modules():
        yield from ((join(path, name), value) for name, value in vars(module).items() if isinstance(value, int))


def _has_moved(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.shape != after.shape:
        return True
    return not torch.equal(before.to_dense().nan_to_num(), after.to_dense().nan_to_num())


def _differ(these: Sequence[Array], those: Sequence[Array]) -> bool:
    if [array.shape for array in these] != [array.shape for array in those]:
        return True
    return not all(
        np.allclose(a, b, rtol=0, atol=_ROUNDING * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)
        for a, b in zip(these, those, strict=True)
    )
