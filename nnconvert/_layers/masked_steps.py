"""Sequences with steps left out anywhere, for ONNX's recurrent operators, which can only leave out the last ones.

The steps that count are moved to the front, and their outputs are moved back. A mask is [batch, steps], of 0 and 1.
"""

from nnconvert._layers import layout
from nnconvert._layers.arithmetic import Operand, binary, compare, multiply, positions, reduce, subtract, where
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32, INT32, INT64


def pack(b: Builder, x: Value, mask: Value) -> tuple[Value, Value]:
    """`x` with the steps that count first, in their order; and as int32 how many those are, but at least 1."""
    steps = x.shape[1]
    mask = b.floats(mask)
    rank = subtract(b, multiply(b, mask, b.emit("Squeeze", b.sizes([steps]), shape=())), positions(b, steps))
    results = [(FLOAT32, mask.shape), (INT64, mask.shape)]
    _, order = b.emit_several("TopK", rank, b.sizes([steps]), results=results, axis=1)
    lengths = b.cast(binary(b, "Max", reduce(b, "Sum", mask, [1]), 1), INT32)
    return _take_steps(b, x, order), lengths


def unpack(b: Builder, outputs: Value, mask: Value, before: Value) -> Value:
    """The packed `outputs` at their own steps. A step that was left out repeats the last, or [batch, size] `before`."""
    counts = b.cast(b.emit("CumSum", b.floats(mask), b.scalar(1, INT64)), INT64)
    return _take_steps(b, layout.concat(b, [layout.unsqueeze(b, before, 1), outputs], 1), counts)


def blend(b: Builder, mask: Value, chosen: Value, otherwise: Operand) -> Value:
    """`chosen` for the samples or steps that `mask` has a 1 for, which may lack their last axes."""
    while mask.rank < chosen.rank:
        mask = layout.unsqueeze(b, mask, -1)
    return where(b, compare(b, "Greater", mask, 0), chosen, otherwise)


def _take_steps(b: Builder, x: Value, steps: Value) -> Value:
    """x[i, steps[i, j]] for each sample i."""
    starts = binary(b, "Mul", positions(b, x.shape[0]), b.sizes([x.shape[1]]), INT64)
    rows = binary(b, "Add", steps, layout.unsqueeze(b, starts, 1), INT64)
    return layout.take(b, layout.flatten(b, x, 0, 1), 0, rows)
