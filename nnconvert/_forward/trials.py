"""The inputs that a model is tried on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnconvert._forward.ort_sessions import Results
from nnconvert._model.arrays import Array
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH
from nnconvert._model.random_inputs import Spread
from nnconvert._model.tensor import Shape


class Trial(NamedTuple):
    inputs: list[Array]
    results: Callable[[], Results]  # onnxruntime's
    spread: Spread

    @property
    def shapes(self) -> list[Shape]:
        return [array.shape for array in self.inputs]


def trial_shapes(inputs: Sequence[Port]) -> list[list[Shape]]:
    """The inputs' shapes, and where the batch is dynamic those for one sample more."""
    symbols = [axis for port in inputs for axis in port.axes]
    batch = BATCH if BATCH in symbols else next(iter(symbols), None)  # others' models have other names for it
    shapes = [port.shape for port in inputs]
    if not isinstance(batch, str) or any(len(port.axes) != len(port.shape) for port in inputs):
        return [shapes]
    return [shapes, [tuple(n + (axis == batch) for axis, n in zip(p.axes, p.shape, strict=True)) for p in inputs]]
