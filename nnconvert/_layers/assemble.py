"""Turns what a Builder collected into a Graph, now that it is known which input axes stayed free."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnconvert._layers.builder import Builder, Place
from nnconvert._layers.size import Dim, InputAxis, Size, free_axes, is_counted, known, samples
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32, INT64
from nnconvert._model.graph import Graph, Layer, Node, Port, Window, needed_nodes


class PendingLayer(NamedTuple):
    """A Layer whose ports are not settled yet."""

    place: Place
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    multiply_adds: int
    window: Window | None


def assemble(
    b: Builder,
    outputs: Sequence[Value],
    runs: Sequence[PendingLayer],
    containers: Mapping[str, Sequence[Value]] | None = None,
) -> Graph:
    is_named = len(b.output_names) == len(outputs)
    output_names = b.output_names if is_named else [f"output{index}" for index in range(len(outputs))]
    names = _name_outputs(b, outputs, output_names)
    symbols = _symbols(b.inputs)

    def declared(dim: Dim) -> int | str | None:
        if isinstance(dim, Size) and dim.input_axis in symbols:
            return symbols[dim.input_axis]
        return known(dim)

    def port(value: Value, name: str | None = None) -> Port:
        name = name or names.get(value.name, value.name)
        dtype, axes = value.element.dtype or FLOAT32, tuple(map(declared, value.shape))
        counted = tuple(axis for axis, dim in enumerate(value.shape) if is_counted(dim))
        return Port(name, dtype, samples(value.shape), axes, value.element.index_range, counted)

    layers = [
        Layer(*run.place, tuple(map(port, run.inputs)), tuple(map(port, run.outputs)), run.multiply_adds, run.window)
        for run in runs
    ]
    results = list(map(port, outputs, output_names))
    nodes = [node.renamed(names) for node in _fold_fixed_sizes(b)]
    needed = {port.name for ports in (results, *(layer.outputs for layer in layers)) for port in ports}
    nodes = needed_nodes(nodes, needed)
    constants = {name: tensor for name, tensor in b.constants.items() if name in needed}
    shapes = {names.get(name, name): shape for name, shape in b.shapes.items()}
    given = {name: tuple(names.get(v.name, v.name) for v in values) for name, values in (containers or {}).items()}
    return Graph(b.opset, list(map(port, b.inputs)), results, nodes, constants, layers, b.notes, shapes, given)


def _name_outputs(b: Builder, outputs: Sequence[Value], output_names: Sequence[str]) -> dict[str, str]:
    """New names for the values that become outputs. One that cannot be renamed is copied."""
    computed = {name for node in b.nodes for name in node.outputs}
    names: dict[str, str] = {}
    for value, output_name in zip(outputs, output_names, strict=True):
        if value.name in names or value.name not in computed:
            value = b.emit("Identity", value)
        names[value.name] = output_name
    return names


def _symbols(inputs: Sequence[Value]) -> dict[InputAxis, str]:
    """A distinct name for each free axis."""
    symbols: dict[InputAxis, str] = {}
    for value in inputs:
        for axis in sorted(free_axes(*value.shape) - symbols.keys(), key=lambda axis: (not axis.role, axis.axis)):
            name = axis.role or ("batch" if axis.axis == 0 and value.rank > 1 else "")
            symbols[axis] = name if name and name not in symbols.values() else f"{value.name}_axis{axis.axis}"
    return symbols


def _fold_fixed_sizes(b: Builder) -> list[Node]:
    fixed = {name: dims for name, dims in b.runtime_sizes.items() if not free_axes(*dims)}
    for name, dims in fixed.items():
        b.constants[name] = b.literal_tensor(INT64, (len(dims),), samples(dims))
    return [node for node in b.nodes if node.outputs[0] not in fixed]
