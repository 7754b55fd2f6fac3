"""Writes ONNX with the weights streamed. The onnx library holds five copies of them, and takes 0.25 s to import."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import c_float
from itertools import starmap
from pathlib import Path
from typing import Any

from nnconvert import __version__
from nnconvert._errors import UnsupportedError
from nnconvert._formats.parsing import onnx_fields as pb
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._formats.parsing.wire import Span, field_header, fields, varint
from nnconvert._formats.write.stream import Track, write_tensors
from nnconvert._model.graph import Graph, Node, Port, needed_nodes
from nnconvert._model.source import Source
from nnconvert._model.tensor import Tensor

# The oldest IR version that knows each opset, so that the oldest possible runtime takes the file.
IR_VERSIONS = {11: 6, 12: 7, 13: 7, 14: 7, 15: 8, 16: 8, 17: 8, 18: 8}
IR_VERSIONS |= {19: 9, 20: 9, 21: 10, 22: 10, 23: 11, 24: 12, 25: 13, 26: 13, 27: 13, 28: 14}
# A protobuf message must stay below 2 GiB. The margin leaves room for `expose`.
INLINE_LIMIT = (2 << 30) - (16 << 20)
# External tensors start on a page, so that they can be mapped. Smaller ones stay inline, for shape inference.
_PAGE_BYTES = 4096

# For each kind of attribute, alone and as a list: its field number and its type code.
_ATTRIBUTES = {float: ((2, 1), (7, 6)), int: ((3, 2), (8, 7)), str: ((4, 3), (9, 8)), Tensor: ((5, 4), (10, 9))}


def write_onnx(path: Path, graph: Graph, track: Track = iter) -> None:
    """The same graph gives the same bytes. From `INLINE_LIMIT` on, the weights go to `data_path(path)`."""
    needed = _needed_values(graph)
    constants = {name: tensor for name, tensor in graph.constants.items() if name in needed}
    write_with_weights(path, *_serialised(graph), constants, track)


def without_weights(graph: Graph) -> bytes:
    """The ModelProto that `write_onnx` would write, but for its initializers."""
    model, structure = _serialised(graph)
    return model + _field(pb.Model.GRAPH, structure)


def _serialised(graph: Graph) -> tuple[bytes, bytes]:
    """The model without its graph, and the graph without its weights."""
    model = _field(pb.Model.IR_VERSION, ir_version(graph.opset))
    model += _field(pb.Model.PRODUCER, "nnconvert") + _field(pb.Model.PRODUCER_VERSION, __version__)
    model += _field(pb.Model.OPSETS, _field(pb.Opset.DOMAIN, "") + _field(pb.Opset.VERSION, graph.opset))
    needed = _needed_values(graph)
    structure = _nodes(graph, lambda node: not needed.isdisjoint(node.outputs)) + _field(pb.Graph.NAME, "model")
    structure += _fields(pb.Graph.INPUTS, map(_port, graph.inputs))
    structure += _fields(pb.Graph.OUTPUTS, map(_port, graph.outputs))
    return model, structure


def unwritten_nodes(graph: Graph) -> bytes:
    """Bytes that, appended to the file, add the nodes that were left out since they only show a layer's values."""
    needed = _needed_values(graph)
    constants = (
        _tensor_head(name, tensor) + _field(pb.Tensor.RAW_DATA, bytes(tensor.read()))
        for name, tensor in graph.constants.items()
        if name not in needed
    )
    nodes = _nodes(graph, lambda node: needed.isdisjoint(node.outputs))
    return _field(pb.Model.GRAPH, nodes + _fields(pb.Graph.INITIALIZERS, constants))


def _needed_values(graph: Graph) -> set[str]:
    """The outputs, and all that they are computed from."""
    needed = {port.name for port in graph.outputs}
    needed_nodes(graph.nodes, needed)
    return needed


def _nodes(graph: Graph, is_wanted: Callable[[Node], bool]) -> bytes:
    named = zip(graph.nodes, node_names(graph), strict=True)
    return _fields(pb.Graph.NODES, (_node(node, name) for node, name in named if is_wanted(node)))


def write_with_weights(path: Path, model: bytes, graph: bytes, weights: Mapping[str, Tensor], track: Track) -> None:
    """`model` is a serialised ModelProto without its graph, and `graph` a GraphProto without `weights`."""
    heads = {name: _tensor_head(name, tensor) for name, tensor in weights.items()}
    external = {}
    if len(model) + len(graph) + sum(len(heads[name]) + t.nbytes for name, t in weights.items()) >= INLINE_LIMIT:
        external = {name: tensor for name, tensor in weights.items() if tensor.nbytes >= _PAGE_BYTES}
        places = _write_data(data_path(path), external, track)
        graph += _fields(pb.Graph.INITIALIZERS, (heads[name] + place for name, place in places.items()))
    starts = {name: _initializer_start(heads[name], t.nbytes) for name, t in weights.items() if name not in external}
    graph_bytes = len(graph) + sum(len(start) + weights[name].nbytes for name, start in starts.items())
    with path.open("wb") as file:
        file.write(model + field_header(pb.Model.GRAPH, graph_bytes) + graph)
        for name, start in starts.items():
            file.write(start)
            write_tensors(file, {name: weights[name]}, track)


def expose(values: Iterable[str]) -> bytes:
    """Bytes that, appended to an ONNX file, make outputs of `values`: protobuf merges a message that occurs again."""
    return _field(pb.Model.GRAPH, _fields(pb.Graph.OUTPUTS, (_field(pb.ValueInfo.NAME, name) for name in values)))


def outline(path: Path) -> bytes:
    """The model that we wrote to `path`, for a file beside it: its large weights are mapped from there, not copied."""
    source = Source(path)
    cursor = Cursor(source)

    def copied(message: Span, way: tuple[int, ...]) -> Iterator[bytes]:
        """`way` is the numbers of the fields that lead from `message` to a weight's values."""
        for number, value in fields(cursor, message):
            if isinstance(value, int):
                yield _field(number, value)
            elif number != way[0] or value.length < _PAGE_BYTES:
                cursor.position = value.start
                yield _field(number, cursor.take(value.length))
            elif way[1:]:
                yield _field(number, b"".join(copied(value, way[1:])))
            else:
                yield _external(path, value)

    return b"".join(copied(Span(0, source.size), (pb.Model.GRAPH, pb.Graph.INITIALIZERS, pb.Tensor.RAW_DATA)))


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def ir_version(opset: int) -> int:
    if opset not in IR_VERSIONS:
        raise UnsupportedError(f"cannot write opset {opset!r}. Give --opset {min(IR_VERSIONS)} to {max(IR_VERSIONS)}.")
    return IR_VERSIONS[opset]


def node_names(graph: Graph) -> list[str]:
    """What each node is called in the file: its layer, its operator and its position."""
    return [f"{node.layer}/{node.op}_{position}" for position, node in enumerate(graph.nodes)]


def _write_data(path: Path, tensors: Mapping[str, Tensor], track: Track) -> dict[str, bytes]:
    """Returns for each tensor the fields that say where it is."""
    places = {}
    with path.open("wb") as file:
        for name, tensor in tensors.items():
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            places[name] = _external(path, Span(file.tell(), tensor.nbytes))
            write_tensors(file, {name: tensor}, track)
    return places


def _external(path: Path, values: Span) -> bytes:
    facts = {"location": path.name, "offset": str(values.start), "length": str(values.length)}
    entries = (_field(pb.Entry.KEY, key) + _field(pb.Entry.VALUE, value) for key, value in facts.items())
    return _fields(pb.Tensor.EXTERNAL_DATA, entries) + _field(pb.Tensor.IS_EXTERNAL, 1)


def _initializer_start(head: bytes, nbytes: int) -> bytes:
    """All of an initializer that comes before its values."""
    head += field_header(pb.Tensor.RAW_DATA, nbytes)
    return field_header(pb.Graph.INITIALIZERS, len(head) + nbytes) + head


def _tensor_head(name: str, tensor: Tensor) -> bytes:
    if tensor.dtype.onnx is None:
        raise UnsupportedError(
            f"{name} is {tensor.dtype}, which ONNX cannot hold. Export it as --safetensors or --pth."
        )
    layout = _fields(pb.Tensor.DIMS, tensor.shape) + _field(pb.Tensor.DATA_TYPE, tensor.dtype.onnx)
    return layout + _field(pb.Tensor.NAME, name)


def _node(node: Node, name: str) -> bytes:
    wiring = _fields(pb.Node.INPUTS, node.inputs) + _fields(pb.Node.OUTPUTS, node.outputs)
    attributes = _fields(pb.Node.ATTRIBUTES, starmap(_attribute, sorted(node.attributes.items())))
    return wiring + _field(pb.Node.NAME, name) + _field(pb.Node.OPERATOR, node.op) + attributes


def _attribute(name: str, value: Any) -> bytes:
    is_list = isinstance(value, list | tuple)
    items = list(value) if is_list else [value]
    kind: type = next((kind for kind in (Tensor, str, float) if any(isinstance(item, kind) for item in items)), int)
    if kind is Tensor:
        items = [_tensor_head(name, item) + _field(pb.Tensor.RAW_DATA, bytes(item.read())) for item in items]
    else:
        items = list(map(kind, items))
    number, code = _ATTRIBUTES[kind][is_list]
    return _field(pb.Attribute.NAME, name) + _fields(number, items) + _field(pb.Attribute.TYPE, code)


def _port(port: Port) -> bytes:
    shape = _fields(pb.Shape.AXES, map(_axis, port.axes))
    tensor_type = _field(pb.TensorType.ELEMENT_TYPE, port.dtype.onnx or 0) + _field(pb.TensorType.SHAPE, shape)
    return _field(pb.ValueInfo.NAME, port.name) + _field(pb.ValueInfo.TYPE, _field(pb.Type.TENSOR, tensor_type))


def _axis(axis: int | str | None) -> bytes:
    return b"" if axis is None else _field(pb.Axis.SYMBOL if isinstance(axis, str) else pb.Axis.SIZE, axis)


def _fields(number: int, values: Iterable[int | float | str | bytes]) -> bytes:
    return b"".join(_field(number, value) for value in values)


def _field(number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", c_float(value).value)  # too large becomes infinite
    data = value.encode("utf-8", "backslashreplace") if isinstance(value, str) else value
    return field_header(number, len(data)) + data
