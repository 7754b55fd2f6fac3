"""ONNX models, read from the wire: the onnx package would load every weight to list them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnreadableError, truncated
from nnconvert._formats.onnx.tensors import DTYPES, TensorReader, key_values
from nnconvert._formats.onnx.uses import find_uses
from nnconvert._formats.parsing import onnx_fields as pb
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._formats.parsing.wire import Message, Span, Wire, fields
from nnconvert._model.checkpoint import Contents
from nnconvert._model.risks import Risk
from nnconvert._model.source import Source
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing

_STANDARD_DOMAINS = ("", "ai.onnx")
_OPERATORS_WITH_TENSORS = frozenset({"Constant", "If", "Loop", "Scan", "SequenceMap"})
_OPERATORS_THAT_RUN_CODE = ("PyOp", "PythonOp", "EPContext", "ATen")
_FIRST_IR_WITH_OPSETS = 3
_LARGE_CONSTANT = 1024


def matches(source: Source) -> bool:
    """Whether it starts as a model does: with its IR version, and only short texts before its graph."""
    if source.head[:1] != b"\x08":
        return False
    last = 0
    try:
        for number, value in fields(Cursor(source), Span(0, source.size)):
            should_be_number = number in (pb.Model.IR_VERSION, pb.Model.MODEL_VERSION)
            if not last < number <= pb.Model.OPSETS or isinstance(value, int) != should_be_number:
                return False
            if number in (pb.Model.GRAPH, pb.Model.OPSETS):  # a streaming writer puts the graph last
                return True
            if number == pb.Model.PRODUCER and isinstance(value, Span):
                name = source.head[value.start : value.start + value.length]
                if not name.decode(errors="replace").isprintable():
                    return False
            last = number
    except UnreadableError:
        pass
    return last >= pb.Model.PRODUCER


def read(source: Source) -> Contents:
    model = Wire(source, "the ONNX model").root()
    needs_opsets = model.integer(pb.Model.IR_VERSION) >= _FIRST_IR_WITH_OPSETS
    if pb.Model.GRAPH not in model or (needs_opsets and pb.Model.OPSETS not in model):
        raise truncated("the ONNX model")
    graph, found = model.message(pb.Model.GRAPH), _Findings(TensorReader(source))
    found.search(graph)
    for function in model.messages(pb.Model.FUNCTIONS):
        for node in function.messages(pb.Function.NODES):
            found.search_node(node, 0)
    notes, risks = [], _risks(model, found)
    if found.left_out:
        notes.append(f"Left out, as they hold strings or an unknown type: {listing(found.left_out)}.")
    return Contents(
        "onnx",
        found.weights(),
        [source.shown_as, *found.reader.side_files],
        writer=f"{model.text(pb.Model.PRODUCER)} {model.text(pb.Model.PRODUCER_VERSION)}".strip() or None,
        metadata=_metadata(model, graph, found),
        notes=notes,
        is_exported_graph=True,
        read_uses=find_uses,
        read_risks=lambda: risks,
    )


def _risks(model: Message, found: "_Findings") -> list[Risk]:
    """A graph is data. But a custom operator is another library's code, and some run what the file holds."""
    own = {function.text(pb.Function.DOMAIN) for function in model.messages(pb.Model.FUNCTIONS)}
    harmless = {*_STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft", *own}
    return [
        Risk("unknown", f"uses the custom operator {name[:200]}, whose code is not onnxruntime's")
        for name in found.operators
        if name.rpartition(".")[0] not in harmless or name.endswith(_OPERATORS_THAT_RUN_CODE)
    ]


class _Findings:
    """The tensors and operators of a graph and of the graphs inside its nodes."""

    def __init__(self, reader: TensorReader) -> None:
        self.reader = reader
        self.initializers: list[tuple[str, Tensor]] = []
        self.constants: list[tuple[str, Tensor]] = []
        self.left_out: list[str] = []
        self.operators: Counter[str] = Counter()

    def search(self, graph: Message, depth: int = 0) -> None:
        _limits.TREE_DEPTH.check(depth)
        for name, tensor in self._initializers(graph):
            if tensor is None:
                self.left_out.append(name)
            else:
                self.initializers.append((name, tensor))
        for node in graph.messages(pb.Graph.NODES):
            operator, domain = node.text(pb.Node.OPERATOR), node.text(pb.Node.DOMAIN)
            self.operators[operator if domain in _STANDARD_DOMAINS else f"{domain}.{operator}"] += 1
            if operator in _OPERATORS_WITH_TENSORS or domain not in _STANDARD_DOMAINS:
                self.search_node(node, depth)

    def _initializers(self, graph: Message) -> Iterator[tuple[str, Tensor | None]]:
        for dense in graph.messages(pb.Graph.INITIALIZERS):
            yield dense.text(pb.Tensor.NAME), self.reader.dense(dense)
        yield from map(self.reader.sparse, graph.messages(pb.Graph.SPARSE_INITIALIZERS))

    def search_node(self, node: Message, depth: int) -> None:
        for attribute in node.messages(pb.Node.ATTRIBUTES):
            if pb.Attribute.TENSOR in attribute and node.text(pb.Node.OPERATOR) == "Constant":
                tensor = self.reader.dense(attribute.message(pb.Attribute.TENSOR))
                if tensor and tensor.shape and (tensor.dtype.kind == "float" or tensor.numel >= _LARGE_CONSTANT):
                    self.constants.append((node.text(pb.Node.OUTPUTS), tensor))
            for number in (pb.Attribute.GRAPH, pb.Attribute.GRAPHS):
                for graph in attribute.messages(number):
                    self.search(graph, depth + 1)

    def weights(self) -> dict[str, Tensor]:
        """Small Constant nodes are an operator's settings, except in a model that keeps most of its bytes in them."""
        in_constants, in_initializers = (sum(t.nbytes for _, t in part) for part in (self.constants, self.initializers))
        constants = [(n, t) for n, t in self.constants if in_constants > in_initializers or t.numel >= _LARGE_CONSTANT]
        weights: dict[str, Tensor] = {}
        uses: Counter[str] = Counter()
        for name, tensor in self.initializers + constants:
            while name in weights:  # two branches may use one name
                uses[name] += 1
                name = f"{name}#{uses[name] + 1}"
            weights[name] = tensor
        return weights


def _metadata(model: Message, graph: Message, found: _Findings) -> dict[str, Any]:
    opsets = {
        opset.text(pb.Opset.DOMAIN) or "ai.onnx": opset.integer(pb.Opset.VERSION)
        for opset in model.messages(pb.Model.OPSETS)
    }
    initialized = {name for name, _ in found.initializers}  # old models list these as inputs too
    inputs = [value for value in graph.messages(pb.Graph.INPUTS) if value.text(pb.ValueInfo.NAME) not in initialized]
    metadata = {
        "opset": opsets.pop("ai.onnx", None),
        "other_opsets": opsets,
        "ir_version": model.integer(pb.Model.IR_VERSION),
        "inputs": [_port(value) for value in inputs],
        "outputs": [_port(value) for value in graph.messages(pb.Graph.OUTPUTS)],
        "operators": dict(found.operators.most_common()),
        "metadata_props": key_values(model, pb.Model.PROPERTIES),
    }
    return {key: value for key, value in metadata.items() if value != {}}


def _port(value: Message) -> dict[str, Any]:
    """An axis is a size, a symbol or None. A sequence or a map has neither dtype nor shape."""
    tensor = value.message(pb.ValueInfo.TYPE).message(pb.Type.TENSOR)
    dtype = DTYPES.get(tensor.integer(pb.TensorType.ELEMENT_TYPE))
    shape = [
        axis.integer(pb.Axis.SIZE) if pb.Axis.SIZE in axis else axis.text(pb.Axis.SYMBOL) or None
        for axis in tensor.message(pb.TensorType.SHAPE).messages(pb.Shape.AXES)
    ]
    return {
        "name": value.text(pb.ValueInfo.NAME),
        "dtype": dtype and dtype.name,
        "shape": shape if pb.TensorType.SHAPE in tensor else None,
    }
