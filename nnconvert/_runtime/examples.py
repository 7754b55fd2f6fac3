"""Inputs that a model of unknown code accepts: their shapes, their dtypes and the range of their indices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._model.arrays import Array
from nnconvert._model.dtype import BOOL, FLOAT32, INT64, DType
from nnconvert._model.graph import Port
from nnconvert._model.inputs import InputHint, InputSpec
from nnconvert._model.random_inputs import SPREADS, Spread, random_inputs
from nnconvert._model.tensor import Shape
from nnconvert._runtime.call import Call, to_input
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.input_search import guess_inputs, weighted_layers
from nnconvert._runtime.recurrent import state_positions
from nnconvert._wording import listing

_INPUT_TYPES = (FLOAT32, INT64, BOOL)
_MOST_TYPE_TRIALS = 81
_ONES = (1, 1)  # valid as an index, a length, a mask and a divisor


class Examples(NamedTuple):
    call: Call
    ports: list[Port]  # named after the method's arguments
    evidence: str | None = None  # for shapes that came from a hint
    doubts: tuple[str, ...] = ()  # about dtypes
    spread: Spread = "normal"  # at which no output is empty, if there is one

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.tensors_at(None)

    def tensors_at(self, shapes: Sequence[Shape] | None) -> list[torch.Tensor]:
        """Other values than those that an export is verified on."""
        return [to_input(array) for array in random_inputs(self.ports, shapes, 1, self.spread)]


def find_examples(
    model: nn.Module, typed: Sequence[InputSpec] | None, hints: Sequence[InputHint] = (), method: str = "forward"
) -> Examples:
    """What is not `typed` is worked out by trials, on copies of the model."""
    call, evidence = Call(model, method), None
    if typed is None:
        guess = guess_inputs(call, hints)
        calls = [guess.packed(call)]
        # Only a dtype that follows from an argument's name is kept: trials cannot show that of an unused one.
        specs, evidence = [InputSpec(None, s.shape, s.dtype if s.name else None) for s in guess.inputs], guess.evidence
    else:
        calls, specs = list(_packings(call, typed)), list(typed)
    try:
        call, ports = _first_that_runs(calls, specs)
    except UsageError:
        if not any(spec.index_range for spec in specs):
            raise
        specs = [InputSpec(spec.name, spec.shape) for spec in specs]  # recorded whole numbers may stand for floats
        call, ports = _first_that_runs(calls, specs)
    doubts = []
    for position, spec in enumerate(specs):
        if spec.dtype is None:
            dtypes = _fitting_dtypes(call, ports, position)
            ports[position] = ports[position]._replace(dtype=dtypes[0])
            doubts += [_doubt(ports[position], dtypes)] if len(dtypes) > 1 else []
        if spec.index_range is None:
            ports[position] = _with_widest_range(call, ports, position)
    return Examples(call, ports, evidence, tuple(doubts), _spread_with_results(call, ports))


def outputs_for(call: Call, inputs: Sequence[Array]) -> list[Array] | None:
    """Those of a copy that has never run, with the same random numbers each time. None if it fails."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return list(call.fresh().run(inputs).values())
    except CodeError:
        return None


def _packings(call: Call, typed: Sequence[InputSpec]) -> Iterator[Call]:
    parameters, keys = call.parameters(), tuple(spec.name or "" for spec in typed)
    if parameters.keys() >= set(keys) and keys != tuple(parameters)[: len(keys)]:
        yield replace(call, packing="keywords", keys=keys)
        return
    for key, own in zip(keys, parameters, strict=False):
        if key != own and key in parameters:
            raise UsageError(f"--input-shape names {key} in the place of {own}. Name each input after its argument.")
    takes_one = sum(parameters.values()) == 1
    if takes_one and len(typed) > len(parameters):
        yield replace(call, packing="tuple")
    if len(typed) == len(parameters) + 1 > 2:
        yield from (replace(call, pair=at) for at in state_positions(list(parameters)) or [len(parameters) - 1])
    yield call
    if takes_one:
        yield replace(call, packing="tuple")
        yield from [replace(call, packing="dict", keys=keys)] if all(keys) else []


def _first_that_runs(calls: Sequence[Call], specs: Sequence[InputSpec]) -> tuple[Call, list[Port]]:
    """Any input may hold numbers, indices or a mask. As many as possible are taken for numbers."""
    choices = [_INPUT_TYPES if s.dtype is None else [FLOAT32 if s.dtype.kind == "float" else s.dtype] for s in specs]
    mixed = sorted(islice(product(*choices), _MOST_TYPE_TRIALS), key=lambda dtypes: -dtypes.count(FLOAT32))
    all_indices = tuple(INT64 if INT64 in dtypes else dtypes[0] for dtypes in choices)
    failure = None
    for call in dict.fromkeys(calls):
        names, trying = _names(call, specs), call.fresh()
        for dtypes in dict.fromkeys([*mixed, all_indices]):
            ports = [
                Port(name, dtype, spec.shape, spec.shape, spec.index_range or _ONES)
                for name, spec, dtype in zip(names, specs, dtypes, strict=True)
            ]
            try:
                if trying.run(random_inputs(ports)):
                    return call, ports
                failure = failure or "the model gives no tensor."
            except CodeError as error:
                failure = failure or str(error)
    raise UsageError(f"{failure}\nCheck --input-shape: it takes the whole shape, batch included, once per input.")


def _names(call: Call, specs: Sequence[InputSpec]) -> list[str]:
    own = list(call.keys or call.parameters())
    if call.packing == "tuple" and len(specs) > 1:
        own = [f"{own[0]}{position}" for position in range(len(specs))]
    if call.pair is not None:
        own[call.pair : call.pair + 1] = [f"{own[call.pair]}{position}" for position in range(2)]
    return [own[position] if position < len(own) else f"input{position}" for position in range(len(specs))]


def _fitting_dtypes(call: Call, ports: list[Port], position: int) -> list[DType]:
    """Those that nothing speaks against, the likeliest first. Most code that takes numbers also runs on indices."""
    others, port = random_inputs(ports), ports[position]

    def outputs(values: Array, dtype: DType) -> list[Array] | None:
        return outputs_for(call, [*others[:position], np.asarray(values, dtype.name), *others[position + 1 :]])

    if port.dtype == BOOL:
        return [BOOL]
    whole = (np.arange(math.prod(port.shape)).reshape(port.shape) % 3 != 1).astype(int)
    different, plain = 1 - whole, outputs(whole, port.dtype)
    if plain is None:  # lengths may not be 0
        whole = np.ones(port.shape)
        different, plain = 2 * whole, outputs(whole, port.dtype)
    if port.dtype == FLOAT32:
        counts_fractions = not _are_equal(plain, outputs(whole * 1.5, FLOAT32))
        if counts_fractions or _are_equal(plain, outputs(different, FLOAT32)) or not outputs(whole, INT64):
            return [FLOAT32]
    is_mask = _are_equal(plain, outputs(whole * 2, INT64))
    return [INT64, BOOL] if is_mask and outputs(whole, BOOL) else [INT64]


def _doubt(port: Port, dtypes: Sequence[DType]) -> str:
    sizes = ",".join(map(str, port.shape))
    return (
        f"nothing shows the dtype of {port.name}, since the model takes {listing(dtypes)} alike. "
        f"Type it, as in --input-shape {sizes}:{dtypes[0]}"
    )


def _with_widest_range(call: Call, ports: list[Port], position: int) -> Port:
    """Indices may reach as far as an embedding's table, and lengths as far as an axis of another input."""
    port = ports[position]
    if port.dtype.kind == "float":
        ranges: list[tuple[int, int] | None] = [None]
    else:
        tables = {len(layer.matrix) for layer in weighted_layers(call.module) if "Embedding" in layer.kind}
        lengths = {size for other in ports for size in other.shape[1:2]} if len(port.shape) == 1 else set()
        ranges = [(0, size - 1) for size in sorted(tables, reverse=True)] if port.dtype != BOOL else []
        ranges += [(1, size) for size in sorted(lengths, reverse=True) if port.dtype != BOOL]

    def runs_within(index_range: tuple[int, int] | None) -> bool:
        changed = [*ports[:position], port._replace(index_range=index_range), *ports[position + 1 :]]
        return outputs_for(call, random_inputs(changed)) is not None

    for index_range in (*ranges, (0, 1), _ONES):
        if runs_within(index_range) and all(runs_within((end, end)) for end in index_range or ()):
            return port._replace(index_range=index_range)
    return port._replace(index_range=(0, 0))


def _spread_with_results(call: Call, ports: Sequence[Port]) -> Spread:
    """A detector that finds nothing may skip half of its code, and a trace with it."""
    for spread in SPREADS:
        outputs = outputs_for(call, random_inputs(ports, seed=1, spread=spread))
        if outputs and all(array.size for array in outputs):
            return spread
    return "normal"


def _are_equal(these: list[Array] | None, those: list[Array] | None) -> bool:
    if these is None or those is None or len(these) != len(those):
        return False
    return all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(these, those, strict=True))
