"""A model's dataflow, flattened to ONNX operators at one input size."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nnconvert._model.dtype import DType
from nnconvert._model.module import Module
from nnconvert._model.tensor import Shape, Tensor


class Port(NamedTuple):
    """A named value. `axes` is what may be declared: a fixed size, an input's symbol, or None for one that varies."""

    name: str
    dtype: DType
    shape: Shape  # at the input size that the graph was built for
    axes: tuple[int | str | None, ...]
    index_range: tuple[int, int] | None = None  # for an input of indices, the lowest and the highest valid one
    counted_axes: tuple[int, ...] = ()  # those that the input's values decide, where `shape` is only the most
    draw: Callable[[Any, Shape], Any] | None = None  # an input's values from a numpy generator, where not any will do

    @property
    def certain_shape(self) -> tuple[int | None, ...]:
        return tuple(None if axis in self.counted_axes else size for axis, size in enumerate(self.shape))


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]  # '' skips an optional one
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # ints, floats, strings, lists of those, and Tensors
    layer: str  # the module that it came from

    def renamed(self, names: Mapping[str, str]) -> "Node":
        return self._replace(inputs=renamed_values(self.inputs, names), outputs=renamed_values(self.outputs, names))


class Window(NamedTuple):
    """How a layer slides over its input, for each spatial axis."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    pads: tuple[tuple[int, int], ...]
    transposed: bool = False


@dataclass
class Layer:
    """One run of a leaf module. A shared module has a Layer for each of its places."""

    name: str
    module: Module
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # tables flattened, depth first
    multiply_adds: int = 0
    window: Window | None = None


@dataclass
class Graph:
    """Ports have the file's names, or else input0.. and output0.. Nodes and layers are in running order."""

    opset: int
    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    constants: dict[str, Tensor]  # lazy, and already in the dtype that the nodes compute in
    layers: list[Layer]
    notes: list[str] = field(default_factory=list)  # sizes that the file fixes, shapes that were guessed
    shapes: dict[str, Shape] = field(default_factory=dict)  # of every value, at the size that it was built for
    containers: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the values that each gives


def needed_nodes(nodes: list[Node], needed: set[str]) -> list[Node]:
    """The nodes that `needed` values come from. All that they read is added to `needed`."""
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


def renamed_values(values: Iterable[str], names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(names.get(value, value) for value in values)
