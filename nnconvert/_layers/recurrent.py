"""Recurrent layers, as ONNX's own operators."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

from nnconvert._layers import expect, layout
from nnconvert._layers.builder import Builder
from nnconvert._layers.dense import matrix_shape
from nnconvert._layers.size import sample
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.rows import cut
from nnconvert._model.tensor import Shape, Tensor

Kind = Literal["RNN_TANH", "RNN_RELU", "GRU", "LSTM"]
# ONNX's operator, and for each of its gates that gate's place in PyTorch's order.
_OPERATORS = {
    "RNN_TANH": ("RNN", [0]),
    "RNN_RELU": ("RNN", [0]),
    "GRU": ("GRU", [1, 0, 2]),
    "LSTM": ("LSTM", [0, 3, 1, 2]),
}


class Direction(NamedTuple):
    """Each tensor holds its gates one after another, in PyTorch's order."""

    weight_ih: Tensor
    weight_hh: Tensor
    biases: tuple[Tensor, ...]  # that of the input and that of the state, or none
    projection: Tensor | None = None


class Variant(NamedTuple):
    """How a layer of one direction differs from PyTorch's, which starts from zeros and reads every step."""

    gates: list[int]  # for each of ONNX's gates, its place in the stored order
    options: dict[str, Any]  # the operator's attributes
    states: list[Value]  # to start from, each [batch, size]
    lengths: Value | None  # of each sample, in int32


def recur(
    b: Builder, x: Value, kind: Kind, directions: Sequence[Direction], suffix: str = "", variant: Variant | None = None
) -> list[Value]:
    """One layer over [steps, batch, features]. Gives all outputs, then each last state as [directions, batch, size]."""
    op, gates = _OPERATORS[kind]
    gates, options, starts, lengths = variant or Variant(gates, {}, [], None)
    hidden, inputs, width = _check(b, directions, len(gates))
    expect.size(b, x, 2, inputs)
    steps, batch, count = *x.shape[:2], len(directions)

    def stacked(tensors: Sequence[Tensor], role: str, shape: Shape, order: Sequence[int] = gates) -> Value:
        parts = [gate(tensor, index, len(order)) for tensor in tensors for index in order]
        whole = Tensor.computed(parts[0].dtype, shape, lambda: chain.from_iterable(part.chunks() for part in parts))
        return b.weight(whole, role + suffix)

    rows = len(gates) * hidden
    from_input = stacked([each.weight_ih for each in directions], "weight_ih", (count, rows, inputs))
    from_state = stacked([each.weight_hh for each in directions], "weight_hh", (count, rows, width))
    biases = [bias for each in directions for bias in each.biases]
    bias = stacked(biases, "bias", (count, 2 * rows)) if biases else None
    projections = [each.projection for each in directions if each.projection]
    projection = stacked(projections, "weight_hr", (count, width, hidden), [0]) if projections else None
    if projection:  # the state meets nothing but this matrix, so the operator can carry it unprojected
        from_state = b.emit("MatMul", from_state, projection, shape=(count, rows, hidden))
    states = [(FLOAT32, (count, batch, hidden))] * (2 if op == "LSTM" else 1)
    results = [(FLOAT32, (steps, count, batch, hidden)), *states]
    operands = x, from_input, from_state, bias, lengths, *(layout.unsqueeze(b, start, 0) for start in starts)
    values = b.emit_several(op, *operands, results=results, **_options(kind, hidden, count) | options)
    if projection:
        matrix = layout.swap_axes(b, projection, 1, 2)
        values[:2] = [b.emit("MatMul", value, matrix, shape=(*value.shape[:-1], width)) for value in values[:2]]
    b.multiply_adds += sample(steps * batch) * count * (rows * (inputs + width) + (width * hidden if projection else 0))
    return [layout.flatten(b, layout.swap_axes(b, values[0], 1, 2), 2), *values[1:]]


def _options(kind: Kind, hidden: int, directions: int) -> dict[str, Any]:
    options: dict[str, Any] = {"hidden_size": hidden, "direction": "forward" if directions == 1 else "bidirectional"}
    if kind == "RNN_RELU":
        options["activations"] = ["Relu"] * directions
    if kind == "GRU":
        options["linear_before_reset"] = 1
    return options


def _check(b: Builder, directions: Sequence[Direction], gates: int) -> tuple[int, int, int]:
    """Returns the hidden size, the input size and the output size."""
    first = directions[0]
    rows, inputs = matrix_shape(b, first.weight_ih, "weight_ih")
    hidden = rows // gates
    width = matrix_shape(b, first.projection, "weight_hr")[0] if first.projection else hidden
    for each in directions:
        expect.weight_shape(b, each.weight_ih, "weight_ih", (gates * hidden, inputs))
        expect.weight_shape(b, each.weight_hh, "weight_hh", (rows, width))
        expect.weight_shape(b, each.projection, "weight_hr", (width, hidden))
        for bias in each.biases:
            expect.weight_shape(b, bias, "bias", (rows,))
        tensors = filter(None, (each.weight_ih, each.weight_hh, *each.biases, each.projection))
        if any(tensor.dtype != first.weight_ih.dtype or tensor.dtype.kind != "float" for tensor in tensors):
            raise b.unsupported("its weights are not all of one float type")
    return hidden, inputs, width


def gate(tensor: Tensor, index: int, gates: int) -> Tensor:
    """One of the equal parts of its first axis."""
    rows = tensor.shape[0] // gates
    return cut(tensor, 0, index * rows, (index + 1) * rows)
