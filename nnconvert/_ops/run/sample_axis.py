"""Which part of an output belongs to which sample. Where the graph does not declare it, a guess has to be tried."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.samples import batch_axis, batch_size_of, lead
from nnconvert._model.arrays import Array
from nnconvert._model.graph import Graph, Port

_NOTICEABLE = 0.01  # of the largest output; rounding in half precision stays below
_COUNTING_OPERATORS = {"NonMaxSuppression", "NonZero", "Compress", "Unique"}


class Output(NamedTuple):
    values: Array
    axis: int | None  # along which the samples lie; None if they cannot be told apart
    is_guess: bool = False  # that each sample has an equal share of that axis, in order
    lists_findings: bool = False  # so one row is a list of one, and keeps its axis


def counts_findings(model: OnnxModel) -> bool:
    """Whether the input's values may decide the length of an axis, as a detector's do."""
    if isinstance(model.structure, Graph):
        return False  # its ports say so, with `counted_axes`
    return any(node.op_type in _COUNTING_OPERATORS for node in model.structure.graph.node)


def with_axis(values: Array, port: Port, inputs: Sequence[Port], size: int, counts: bool) -> Output:
    """An output of `size` samples, with the axis that they lie along or seem to. `counts` as `counts_findings` says."""
    declared, first = port.axes[: values.ndim], lead(inputs)
    batch = batch_size_of(first)
    if isinstance(batch, str) and batch in declared:
        return Output(values, declared.index(batch))
    if batch == size == 1 and declared[:1] == (1,) and batch_axis(first) == 0:  # as a detector's [1, boxes, 4]
        return Output(values, 0)
    other_symbols = {axis for given in inputs for axis in given.axes if isinstance(axis, str)}
    varying = [n for n, length in enumerate(declared) if not isinstance(length, int) and n not in port.counted_axes]
    varying.sort(key=lambda axis: declared[axis] in other_symbols)  # time may come before the batch
    usual = (batch_axis(first), 0)
    if varying and values.shape[varying[0]] % size == 0:
        return Output(values, varying[0], is_guess=True, lists_findings=counts and varying[0] not in usual)
    for axis in usual:
        if values.shape[axis : axis + 1] == (size,):
            return Output(values, axis, is_guess=declared[axis : axis + 1] != (batch,) or batch is None)
    return Output(values, None)


def share(values: Array, axis: int, sample: int, size: int) -> Array:
    return np.array_split(values, size, axis)[sample]


def is_own_share(output: Output, sample: int, size: int, alone: Array, copies: int, counts: bool) -> bool:
    """Whether a sample's share of `output` is what a batch of only `copies` of it gave."""
    assert output.axis is not None
    if alone.ndim == output.values.ndim - 1:  # the model squeezes a batch of one
        alone = np.expand_dims(alone, output.axis)
    if alone.ndim != output.values.ndim:
        return False
    given, own = share(output.values, output.axis, sample, size), share(alone, output.axis, 0, copies)
    if given.shape != own.shape:
        return False
    # One row each is the batch axis, even where values depend on the batch, as with dynamic quantization.
    return (given.shape[output.axis] == 1 and not counts) or not differ(given, own)


def differ(a: Array, b: Array) -> bool:
    with np.errstate(all="ignore"):
        gap = np.abs(a.real.astype(float) - b.real).max(initial=0)
        return bool(gap > _NOTICEABLE * np.abs(a).max(initial=0))
