"""Makes what torch's exporters give fit to deploy: our names for its ports and axes, and no taps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx_ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from nnconvert._model.graph import Port
from nnconvert._runtime.dynamic_axes import Place
from nnconvert._runtime.torch_export import Capture

Axes = tuple[int | str | None, ...]


class Exported(NamedTuple):
    proto: onnx.ModelProto
    layers: dict[str, tuple[str, ...]]  # the values that each layer gives; empty where the code has no layers


def is_free(capture: Capture, place: Place) -> bool:
    """Code such as `len(x)` bakes a size in, and torch may still declare it dynamic."""
    shape = capture.model.graph.inputs[place[0]].shape
    lowest, highest = capture.bounds.get(place, (1, None))
    return shape is not None and not isinstance(shape[place[1]], int) and lowest != highest


def finish(capture: Capture, inputs: Sequence[Port], outputs: Mapping[str, Axes]) -> Exported:
    """`outputs` has each output's name, and its axes as they were seen in torch."""
    model, graph = capture.model, capture.model.graph
    taps = {
        name: [_original(graph.outputs.pop()) for _ in range(count)][::-1]
        for name, count in reversed(capture.taps.items())
    }
    RemoveUnusedNodesPass()(model)
    _name_axes(graph, inputs)
    for node in graph:
        if node.attributes.get_int("ceil_mode"):
            _drop_outside_windows(node)
    _name_ports(graph, [port.name for port in inputs], outputs, capture.has_no_counts)
    computed = {value for node in graph for value in node.outputs}
    layers = {name: tuple(str(v.name) for v in taps[name]) for name in capture.taps if computed.issuperset(taps[name])}
    return Exported(onnx_ir.serde.serialize_model(model), layers)


def _original(value: onnx_ir.Value) -> onnx_ir.Value:
    """A value that is returned twice is copied for its second place."""
    node = value.producer()
    return _original(node.inputs[0]) if node and node.op_type == "Identity" and node.inputs[0] else value


def _drop_outside_windows(pool: onnx_ir.Node) -> None:
    """Before opset 22, ONNX's ceil_mode counts a last window that torch drops, so its checker rejects the shapes."""
    sizes, counts = (value.shape[2:] if value and value.shape else () for value in (pool.inputs[0], pool.outputs[0]))
    kernel, strides, pads = (pool.attributes.get_ints(name, ()) for name in ("kernel_shape", "strides", "pads"))
    dilations = pool.attributes.get_ints("dilations", [1] * len(kernel))
    overhangs = [
        (count - 1) * stride + (cells - 1) * dilation + 1 - size - before
        for size, count, cells, stride, dilation, before in zip(
            sizes, counts, kernel, strides, dilations, pads, strict=False
        )
        if isinstance(size, int) and isinstance(count, int)
    ]
    if len(overhangs) == len(kernel):
        ends = list(zip(pads[len(kernel) :], overhangs, strict=True))
        pool.attributes.add(onnx_ir.AttrInt64s("pads", [*pads[: len(kernel)], *(max(min(end), 0) for end in ends)]))
        pool.attributes.add(onnx_ir.AttrInt64("ceil_mode", int(any(needed > stated for stated, needed in ends))))


def _name_axes(graph: onnx_ir.Graph, inputs: Sequence[Port]) -> None:
    """The exporter's symbols become the inputs' own, and its formulas become open sizes."""
    ours: dict[str, int | str | None] = {}
    for value, port in zip(graph.inputs, inputs, strict=True):
        ours |= {str(symbol): axis for symbol, axis in zip(value.shape or (), port.axes, strict=False)}
        value.shape = onnx_ir.Shape(port.axes)
    for value in (output for node in onnx_ir.traversal.RecursiveGraphIterator(graph) for output in node.outputs):
        if value.shape is not None:
            value.shape = onnx_ir.Shape([a if isinstance(a, int) else ours.get(str(a)) for a in value.shape])


def _name_ports(graph: onnx_ir.Graph, inputs: Sequence[str], outputs: Mapping[str, Axes], has_no_counts: bool) -> None:
    for position, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:position]:  # it has a name already
            graph.append(copy := onnx_ir.node("Identity", [value]))
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[position] = copy.outputs[0]
    inner = (value for node in onnx_ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs)
    for value in [*graph.initializers.values(), *inner]:
        if value.name in {*inputs, *outputs}:
            value.name = f"{value.name}/inner"
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    for value, seen in zip(graph.outputs, outputs.values(), strict=True):
        stated = value.shape if value.shape is not None and len(value.shape) == len(seen) else [None] * len(seen)
        # A size that never changed may still follow from the values, as the number of boxes does.
        axes = [None if isinstance(axis, int) and axis != own else axis for axis, own in zip(seen, stated, strict=True)]
        value.shape = onnx_ir.Shape(seen if has_no_counts else axes)
