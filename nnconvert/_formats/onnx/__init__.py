"""ONNX models, read from the wire: the onnx package would load every weight to list them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnreadableError, truncated
from nnconvert._formats.onnx.tensors import DTYPES, NAME, TensorReader, key_values
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._formats.parsing.wire import Message, Span, Wire, fields
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing

# Field numbers from onnx.proto, a message to a line.
_IR_VERSION, _PRODUCER, _PRODUCER_VERSION, _MODEL_VERSION, _GRAPH, _OPSETS, _PROPERTIES = 1, 2, 3, 5, 7, 8, 14
_NODES, _INITIALIZERS, _INPUTS, _OUTPUTS, _SPARSE_INITIALIZERS = 1, 5, 11, 12, 15
_NODE_OUTPUTS, _OPERATOR, _ATTRIBUTES, _DOMAIN = 2, 4, 5, 7
_ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH, _ATTRIBUTE_GRAPHS = 5, 6, 11
_OPSET_DOMAIN, _OPSET_VERSION = 1, 2
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TENSOR_TYPE = 1
_ELEMENT_TYPE, _SHAPE = 1, 2
_AXES = 1
_AXIS_SIZE, _AXIS_SYMBOL = 1, 2

_STANDARD_DOMAINS = ("", "ai.onnx")
_OPERATORS_WITH_TENSORS = frozenset({"Constant", "If", "Loop", "Scan", "SequenceMap"})
_FIRST_IR_WITH_OPSETS = 3
_LARGE_CONSTANT = 1024


def read(source: Source) -> Contents | None:
    if not _is_onnx(source):
        return None
    model = Wire(source, "the ONNX model").root()
    if _GRAPH not in model or (_OPSETS not in model and model.integer(_IR_VERSION) >= _FIRST_IR_WITH_OPSETS):
        raise truncated("the ONNX model")
    graph, found = model.message(_GRAPH), _Findings(TensorReader(source))
    found.search(graph)
    notes = []
    if found.left_out:
        notes.append(f"Left out, as they hold strings or an unknown type: {listing(found.left_out)}.")
    return Contents(
        "onnx",
        found.weights(),
        [source.shown_as, *found.reader.side_files],
        writer=f"{model.text(_PRODUCER)} {model.text(_PRODUCER_VERSION)}".strip() or None,
        metadata=_metadata(model, graph, found),
        notes=notes,
    )


def _is_onnx(source: Source) -> bool:
    """There is no magic number: a model starts with its IR version, and only short texts precede its graph."""
    if source.head[:1] != b"\x08":
        return False
    last = 0
    try:
        for number, value in fields(Cursor(source), Span(0, source.size)):
            if not last < number <= _OPSETS or isinstance(value, int) != (number in (_IR_VERSION, _MODEL_VERSION)):
                return False
            if number in (_GRAPH, _OPSETS):  # a streaming writer puts the graph last
                return True
            if number == _PRODUCER and isinstance(value, Span):
                name = source.head[value.start : value.start + value.length]
                if not name.decode(errors="replace").isprintable():
                    return False
            last = number
    except UnreadableError:
        pass
    return last >= _PRODUCER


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
        for node in graph.messages(_NODES):
            operator, domain = node.text(_OPERATOR), node.text(_DOMAIN)
            self.operators[operator if domain in _STANDARD_DOMAINS else f"{domain}.{operator}"] += 1
            if operator in _OPERATORS_WITH_TENSORS or domain not in _STANDARD_DOMAINS:
                self._search_node(node, depth)

    def _initializers(self, graph: Message) -> Iterator[tuple[str, Tensor | None]]:
        yield from ((dense.text(NAME), self.reader.dense(dense)) for dense in graph.messages(_INITIALIZERS))
        yield from map(self.reader.sparse, graph.messages(_SPARSE_INITIALIZERS))

    def _search_node(self, node: Message, depth: int) -> None:
        for attribute in node.messages(_ATTRIBUTES):
            if _ATTRIBUTE_TENSOR in attribute and node.text(_OPERATOR) == "Constant":
                tensor = self.reader.dense(attribute.message(_ATTRIBUTE_TENSOR))
                if tensor and tensor.shape and (tensor.dtype.kind == "float" or tensor.numel >= _LARGE_CONSTANT):
                    self.constants.append((node.text(_NODE_OUTPUTS), tensor))
            for number in (_ATTRIBUTE_GRAPH, _ATTRIBUTE_GRAPHS):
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
        opset.text(_OPSET_DOMAIN) or "ai.onnx": opset.integer(_OPSET_VERSION) for opset in model.messages(_OPSETS)
    }
    initialized = {name for name, _ in found.initializers}  # old models list these as inputs too
    metadata = {
        "opset": opsets.pop("ai.onnx", None),
        "other_opsets": opsets,
        "ir_version": model.integer(_IR_VERSION),
        "inputs": [_port(value) for value in graph.messages(_INPUTS) if value.text(_VALUE_NAME) not in initialized],
        "outputs": [_port(value) for value in graph.messages(_OUTPUTS)],
        "operators": dict(found.operators.most_common()),
        "metadata_props": key_values(model, _PROPERTIES),
    }
    return {key: value for key, value in metadata.items() if value != {}}


def _port(value: Message) -> dict[str, Any]:
    """An axis is a size, a symbol or None. A sequence or a map has neither dtype nor shape."""
    tensor = value.message(_VALUE_TYPE).message(_TENSOR_TYPE)
    dtype = DTYPES.get(tensor.integer(_ELEMENT_TYPE))
    shape = [
        axis.integer(_AXIS_SIZE) if _AXIS_SIZE in axis else axis.text(_AXIS_SYMBOL) or None
        for axis in tensor.message(_SHAPE).messages(_AXES)
    ]
    return {
        "name": value.text(_VALUE_NAME),
        "dtype": dtype and dtype.name,
        "shape": shape if _SHAPE in tensor else None,
    }
