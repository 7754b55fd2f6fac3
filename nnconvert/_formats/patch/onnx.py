"""The changes to an ONNX model that alter lengths, and so need the whole message in memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx

from nnconvert._errors import UnsupportedError
from nnconvert._formats.parsing.neighbours import neighbour
from nnconvert._formats.patch.edits import Edit

_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def rewrite_model(path: Path, edits: list[Edit], old_folder: Path, new_names: Mapping[Path, str]) -> None:
    """Stores `edits`, which were lists of numbers, as raw bytes, and points to the data files' new names."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    pending = {edit.name: edit.values for edit in edits}
    nodes = [node for function in model.functions for node in function.node]
    for name, tensor in [*_graph_tensors(model.graph), *(found for node in nodes for found in _node_tensors(node))]:
        if name in pending and tensor.data_location != onnx.TensorProto.EXTERNAL:
            for field in _TYPED_FIELDS:
                tensor.ClearField(field)
            tensor.raw_data = bytes(pending.pop(name).read())
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = _new_location(entry.value, old_folder, new_names)
    if pending:
        raise UnsupportedError(
            f"{next(iter(pending))} is sparse, or lies in a branch, and cannot be replaced. "
            "Add --safetensors or --pth to write just the weights."
        )
    path.write_bytes(model.SerializeToString())


def _new_location(location: str, old_folder: Path, new_names: Mapping[Path, str]) -> str:
    name = new_names.get(neighbour(old_folder, location))
    if name is None:
        raise UnsupportedError(f"its data file {location!r} is missing. Put that file beside it, under that name.")
    return name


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
