"""Collects the nodes and constants that the layer functions emit."""

import struct
from collections.abc import Hashable, Iterator, Sequence
from ctypes import c_float
from typing import Any, NamedTuple

from nnconvert import _limits
from nnconvert._errors import UnsupportedError
from nnconvert._layers.errors import ShapeError, Wanted, label
from nnconvert._layers.size import Dim, InputAxis, Size, free_axes, is_counted, sample, samples
from nnconvert._layers.value import Element, Value
from nnconvert._model.dtype import FLOAT32, INT64, DType
from nnconvert._model.graph import Node, Window
from nnconvert._model.module import Module, join
from nnconvert._model.notes import FixedSizeNote
from nnconvert._model.storage import Bytes, MemoryStorage
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import shape_text

# These move elements without computing, so their result has the type of their first input, even an open one.
_REARRANGING = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather", "Expand", "Pad"}
)
_LARGEST_SIZE = 1 << 62


class Place(NamedTuple):
    """The module that is being lowered."""

    name: str
    module: Module


class Builder:
    """The graph computes in float32. Layer functions add to `multiply_adds` and set `window`."""

    def __init__(self, root: Module, opset: int) -> None:
        self.opset = opset
        self.place = Place("", root)
        self.multiply_adds = 0
        self.window: Window | None = None
        self.layers_passed = 0
        self.inputs: list[Value] = []
        self.output_names: list[str] = []  # by default output0..
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self.shapes: dict[str, Shape] = {}
        self.runtime_sizes: dict[str, Sequence[Dim]] = {}
        self.notes: list[str] = []
        self._names: dict[str, int] = {}
        self._constant_values: dict[Hashable, tuple[Value, Tensor]] = {}

    def add_input(self, shape: Shape, name: str | None = None, dtype: DType | None = None) -> Value:
        """Every axis starts out free. Inputs whose first axes are equally long share that one, as their batch."""
        index = len(self.inputs)
        axes = [InputAxis(index, axis, size) for axis, size in enumerate(shape)]
        dims: list[Dim] = [Size(axis.size, frozenset({axis}), input_axis=axis) for axis in axes]
        if self.inputs and shape and samples(self.inputs[0].shape[:1]) == shape[:1]:
            dims[0] = self.inputs[0].shape[0]
        self.inputs.append(self._new_value(name or f"input{index}", Element(dtype), dims))
        return self.inputs[-1]

    def name_outputs(self, names: Sequence[str]) -> None:
        """Keeps these names free for the outputs. One that an input or an earlier output has gets a number."""
        self.output_names = [self._unique(name or "output") for name in names]

    def emit(
        self,
        op: str,
        *inputs: Value | None,
        shape: Sequence[Dim] | None = None,
        dtype: DType | None = None,
        **options: Any,
    ) -> Value:
        """Adds a node. The result has the first input's shape unless `shape` is given; None skips an optional input.

        Without `dtype`, the node computes in floats, or only rearranges. With it, inputs are taken as they are.
        """
        first = next(value for value in inputs if value)
        if dtype is None and op not in _REARRANGING:
            inputs = tuple(value and self._for_computing(value) for value in inputs)
        element = first.element if op in _REARRANGING else Element(dtype or FLOAT32)
        return self._add_node(op, inputs, [(element, first.shape if shape is None else shape)], options)[0]

    def emit_several(
        self, op: str, *inputs: Value | None, results: Sequence[tuple[DType, Sequence[Dim]]], **options: Any
    ) -> list[Value]:
        """Adds a node that computes in floats and has several results."""
        inputs = tuple(value and self._for_computing(value) for value in inputs)
        return self._add_node(op, inputs, [(Element(dtype), shape) for dtype, shape in results], options)

    def floats(self, x: Value) -> Value:
        x.element.dtype = x.element.dtype or FLOAT32
        return x if x.element.dtype == FLOAT32 else self.cast(x, FLOAT32)

    def indices(self, x: Value, lowest: int, highest: int) -> Value:
        """`x` as int64. An input that is first used so becomes one of indices in this range."""
        element = x.element
        if element.dtype is None or element.index_range:
            low, high = element.index_range or (lowest, highest)
            element.dtype, element.index_range = INT64, (max(low, lowest), min(high, highest))
        return x if element.dtype == INT64 else self.cast(x, INT64)

    def cast(self, x: Value, dtype: DType) -> Value:
        return self.emit("Cast", x, dtype=dtype, to=dtype.onnx)

    def weight(self, tensor: Tensor, role: str) -> Value:
        """A lazy constant in float32, named after this layer and `role`. Tied tensors give one constant."""
        if tensor.storage is None:
            raise self.unsupported(f"its {role} was saved without values (on the meta device)")
        if tensor.dtype.kind in ("complex", "packed"):
            raise self.unsupported(f"its {role} is {tensor.dtype}")
        return self._constant(tensor.place, join(self.place.name, role), _in_float32(tensor), tensor)

    def scalar(self, number: float, dtype: DType | None = None) -> Value:
        """A constant of no axes, in float32 unless `dtype` says otherwise."""
        return self._literal(dtype or FLOAT32, (), [number])

    def vector(self, numbers: Sequence[float], dtype: DType = INT64) -> Value:
        return self._literal(dtype, (len(numbers),), numbers)

    def sizes(self, dims: Sequence[Dim]) -> Value:
        """An int64 vector that is right in every run. It ends up a constant if all that it follows from gets fixed."""
        if not free_axes(*dims):
            return self.vector(samples(dims))
        value = self.emit("Concat", *map(self._measure, dims), shape=(len(dims),), dtype=INT64, axis=0)
        self.runtime_sizes[value.name] = dims
        return value

    def pin(self, *dims: Dim) -> Shape:
        """Fixes the input axes that `dims` follow from, with a note, and so makes numbers of them."""
        if any(map(is_counted, dims)):
            raise self.unsupported("it needs a fixed size where the input's values decide one")
        axes = sorted(free_axes(*dims), key=lambda axis: (axis.input, axis.axis))
        for axis in axes:
            axis.is_fixed = True
        if axes:
            fixed = " and ".join(f"{self._describe(axis)} at {axis.size}" for axis in axes)
            self.notes.append(FixedSizeNote(f"{label(*self.place)} fixes {fixed}."))
        return samples(dims)

    def misfit(self, x: Value | None, problem: str, wanted: Wanted | None = None) -> ShapeError:
        """`problem` goes on from the layer's label: 'needs 4 axes'."""
        shape = samples(x.shape) if x else ()
        received = f", but gets {shape_text(shape)}" if x else ""
        message = f"{label(*self.place)} {problem}{received}."
        error = ShapeError(message, self.place.name, shape, wanted or Wanted(), self.layers_passed)
        error.nodes_made = len(self.nodes)
        return error

    def unsupported(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"{label(*self.place)} cannot be exported: {problem}.")

    def literal_tensor(self, dtype: DType, shape: Shape, numbers: Sequence[float]) -> Tensor:
        if dtype == INT64 and any(not -(1 << 63) <= number < 1 << 63 for number in numbers):
            raise self.unsupported("it needs a number past 64 bits")
        if dtype == FLOAT32:
            numbers = [c_float(number).value for number in numbers]
        code = {"int64": "q", "float32": "f", "float64": "d"}[dtype.name]
        return Tensor(dtype, shape, MemoryStorage(struct.pack(f"<{len(numbers)}{code}", *numbers)))

    def _for_computing(self, x: Value) -> Value:
        """Only the model's own inputs are converted: any other integers are a node's sizes or indices."""
        return self.floats(x) if x.element.dtype is None or x.element.index_range else x

    def _add_node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        results: Sequence[tuple[Element, Sequence[Dim]]],
        options: dict[str, Any],
    ) -> list[Value]:
        _limits.GRAPH_NODES.check(len(self.nodes))
        for _, shape in results:
            self._check_result(inputs[0], samples(shape))
        values = [self._new_value(f"{self.place.name}/{op}", element, shape) for element, shape in results]
        names = [value.name if value else "" for value in inputs]
        while not names[-1]:
            names.pop()
        self.nodes.append(Node(op, tuple(names), tuple(value.name for value in values), options, self.place.name))
        return values

    def _check_result(self, x: Value | None, shape: Shape) -> None:
        _limits.RANK.check(len(shape))
        if min(shape, default=1) < 1:
            raise self.misfit(x, "needs a larger input to leave any output", Wanted(too_small=True))
        if max(shape, default=1) > _LARGEST_SIZE:
            raise self.unsupported("its output would have more elements than any machine holds")

    def _new_value(self, name: str, element: Element, shape: Sequence[Dim]) -> Value:
        value = Value(self._unique(name), element, tuple(shape))
        self.shapes[value.name] = samples(shape)
        for axis, dim in enumerate(shape):
            if isinstance(dim, Size):
                dim.seen_at = value.name, axis
        return value

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._names:
            self._names[name] += 1
            unique = f"{name}_{self._names[name]}"
        self._names[unique] = 0
        return unique

    def _literal(self, dtype: DType, shape: Shape, numbers: Sequence[float]) -> Value:
        tensor = self.literal_tensor(dtype, shape, numbers)
        return self._constant((dtype, shape, bytes(tensor.read())), f"{self.place.name}/constant", tensor, tensor)

    def _constant(self, key: Hashable, name: str, tensor: Tensor, original: Tensor) -> Value:
        """`original` is kept alive because `key` may hold its id."""
        if key not in self._constant_values:
            value = self._new_value(name, Element(tensor.dtype), tensor.shape)
            self.constants[value.name] = tensor
            self._constant_values[key] = value, original
        return self._constant_values[key][0]

    def _measure(self, dim: Dim) -> Value:
        if not isinstance(dim, Size) or not free_axes(dim):
            return self.vector([sample(dim)])
        if dim.seen_at:
            name, axis = dim.seen_at
            return self.emit("Shape", Value(name, Element(None), ()), shape=(1,), dtype=INT64, start=axis, end=axis + 1)
        assert dim.formula, "a size that `follows` is known only once its value has been emitted"
        op, left, right = dim.formula
        return self.emit(op, self._measure(left), self._measure(right), dtype=INT64)

    def _describe(self, axis: InputAxis) -> str:
        name = f"the {axis.role}" if axis.role else f"axis {axis.axis}"
        return name if axis.role and len(self.inputs) == 1 else f"{name} of {self.inputs[axis.input].name}"


def _in_float32(tensor: Tensor) -> Tensor:
    def produce() -> Iterator[Bytes]:
        from nnconvert._model.cast import cast  # costs numpy, which a lowering that reads no weights must not

        return cast(tensor, FLOAT32).chunks()

    return tensor if tensor.dtype == FLOAT32 else Tensor.computed(FLOAT32, tensor.shape, produce)
