"""ONNX models that others made, torch's exporter among them: as a ModelProto, with the weights beside it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

from nnconvert._errors import UnsupportedError, not_understood
from nnconvert._formats.parsing import onnx_fields as pb
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._formats.parsing.wire import Message, Span, Wire, field_header, fields, varint
from nnconvert._formats.write.onnx import write_with_weights
from nnconvert._formats.write.stream import Track
from nnconvert._model.arrays import from_array, to_array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import BY_ONNX
from nnconvert._model.graph import Port
from nnconvert._model.source import Source
from nnconvert._model.tensor import Tensor

# Where torch's exporters record stack traces, which name the author's files.
_SOURCE_MARKS = ("pkg.torch.", "pkg.onnxscript.")
_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def read_model(checkpoint: Checkpoint) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """As `read_proto`, with the checkpoint's own values wherever `with_tensors` has changed them."""
    stored: dict[str, Tensor] = checkpoint.contents.root
    model, weights = read_proto(checkpoint.contents.main_file, stored)
    old, new = checkpoint.file_tensors or checkpoint.tensors, checkpoint.tensors
    if old.keys() != new.keys() or any((t.dtype, t.shape) != (new[n].dtype, new[n].shape) for n, t in old.items()):
        raise UnsupportedError("an ONNX graph takes new tensors only with the names, shapes and dtypes of its own.")
    successors = {tensor: new[name] for name, tensor in old.items() if new[name] is not tensor}
    pending = {name: successors[tensor] for name, tensor in stored.items() if tensor in successors}
    weights = {name: pending.pop(name, tensor) for name, tensor in weights.items()}
    for name, tensor in named_tensors(model):
        if name in pending and f"{name}#2" not in stored:
            set_values(tensor, pending.pop(name))
    if pending:
        raise UnsupportedError(f"{next(iter(pending))} is sparse, or two branches use its name. It cannot be changed.")
    return model, weights


def read_proto(path: Path, tensors: Mapping[str, Tensor]) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """The file without the initializers that are among `tensors`, which stay on disk; and those."""
    wire = Wire(Source(path), "the ONNX model")
    graph = wire.root().message(pb.Model.GRAPH)
    names = {span: Message(wire, [span]).text(pb.Tensor.NAME) for span in graph.spans(pb.Graph.INITIALIZERS)}
    lazy = {span: name for span, name in names.items() if name in tensors}
    parts = wire.root().spans(pb.Model.GRAPH)
    try:
        model = onnx.ModelProto.FromString(_without(wire.source, Span(0, wire.source.size), parts))
        for part in parts:
            model.graph.MergeFromString(_without(wire.source, part, lazy))
    except DecodeError as error:
        raise not_understood("its ONNX graph", error) from None
    _mend_names(model)
    for tensor in _stored_tensors(model):
        _bring_inline(tensor, path.parent)
    return model, {name: tensors[name] for name in lazy.values()}


def take_weights(model: onnx.ModelProto) -> dict[str, Tensor]:
    """Moves the initializers out of `model`, which protobuf could not serialise from 2 GiB on."""
    stored = model.graph.initializer
    weights = {t.name: from_array(numpy_helper.to_array(t)) for t in stored if t.data_type in BY_ONNX}
    for position in reversed(range(len(stored))):  # strings and 4-bit numbers stay
        if stored[position].name in weights:
            del stored[position]
    return weights


def with_small_weights(
    model: onnx.ModelProto, weights: Mapping[str, Tensor], most: int
) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """A copy of `model` that holds the weights of up to `most` elements, such as shapes and axes; and the others."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    small = {name: tensor for name, tensor in weights.items() if tensor.numel <= most and tensor.dtype.kind != "packed"}
    copy.graph.initializer.extend(numpy_helper.from_array(to_array(tensor), name) for name, tensor in small.items())
    return copy, {name: tensor for name, tensor in weights.items() if name not in small}


def write_proto(path: Path, model: onnx.ModelProto, weights: Mapping[str, Tensor], track: Track) -> None:
    """Leaves out stack traces, and with them local paths."""
    top = onnx.ModelProto()
    top.CopyFrom(model)
    for node in all_nodes(top):
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    for part in (top.graph, *top.graph.input, *top.graph.output, *top.graph.value_info):
        kept = [entry for entry in part.metadata_props if not entry.key.startswith(_SOURCE_MARKS)]
        part.ClearField("metadata_props")
        part.metadata_props.extend(kept)
    graph = top.graph.SerializeToString(deterministic=True)
    top.ClearField("graph")
    write_with_weights(path, top.SerializeToString(deterministic=True), graph, weights, track)


def declared_port(value: onnx.ValueInfoProto) -> Port:
    """Its `shape` has 1 for each size that is not fixed."""
    tensor = value.type.tensor_type
    if tensor.elem_type not in BY_ONNX:
        raise UnsupportedError(
            f"{value.name} is no tensor of numbers, and nnconvert handles only such inputs and outputs."
        )
    axes = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    )
    return Port(value.name, BY_ONNX[tensor.elem_type], tuple(a if isinstance(a, int) else 1 for a in axes), axes)


def node_outputs(model: onnx.ModelProto) -> dict[str, tuple[str, ...]]:
    """For a model that has no layers, its nodes stand in."""
    found: dict[str, tuple[str, ...]] = {}
    for node in model.graph.node:
        if node.op_type != "Constant" and (outputs := tuple(filter(None, node.output))):
            found[node.name if node.name and node.name not in found else outputs[0]] = outputs
    return found


def set_values(stored: onnx.TensorProto, values: Tensor) -> None:
    for field in _TYPED_FIELDS:
        stored.ClearField(field)
    stored.raw_data = bytes(values.read())


def named_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The initializers and the constants, those in branches and functions too."""
    yield from _graph_tensors(model.graph)
    yield from (found for function in model.functions for node in function.node for found in _node_tensors(node))


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        yield from _node_tensors(node)


def _node_tensors(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for attribute in node.attribute:
        if attribute.HasField("t"):
            yield node.output[0] if node.output else "", attribute.t
        for graph in (attribute.g, *attribute.graphs):
            yield from _graph_tensors(graph)


def _without(source: Source, message: Span, left_out: Iterable[Span]) -> bytes:
    """ONNX's models and graphs hold only varints and delimited fields."""
    cursor, skipped, data = Cursor(source), set(left_out), bytearray()
    for number, value in fields(Cursor(source), message):
        if isinstance(value, int):
            data += varint(number << 3) + varint(value)
        elif value not in skipped:
            cursor.position = value.start
            data += field_header(number, value.length) + cursor.take(value.length)
    return bytes(data)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those in branches and functions too, in no set order."""
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        yield (node := pending.pop())
        pending += (inner for a in node.attribute for graph in (a.g, *a.graphs) for inner in graph.node)


def _mend_names(model: onnx.ModelProto) -> None:
    """Protobuf gives bytes for a name that is not UTF-8. It becomes the text that `inspect` shows."""

    def text(name: str | bytes) -> str:
        return name.decode(errors="replace") if isinstance(name, bytes) else name

    nodes = list(all_nodes(model))
    graphs = [model.graph, *(attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g"))]
    values = [value for graph in graphs for value in (*graph.input, *graph.output, *graph.initializer)]
    for named in (*nodes, *values):
        if isinstance(named.name, bytes):
            named.name = text(named.name)
    for node in nodes:
        for names in (node.input, node.output):
            if any(isinstance(name, bytes) for name in names):
                names[:] = list(map(text, names))


def _stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    yield from (tensor for a in attributes for tensor in (a.t, *a.tensors))
    for graph in (model.graph, *(graph for a in attributes for graph in (a.g, *a.graphs))):
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))


def _bring_inline(tensor: onnx.TensorProto, folder: Path) -> None:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        place = {entry.key: entry.value for entry in tensor.external_data}
        source = Source(folder).child(place.get("location", ""))
        offset = int(place.get("offset", 0))
        tensor.raw_data = source.read(offset, int(place.get("length", source.size - offset)))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
