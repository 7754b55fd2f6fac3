"""An ONNX model as a Graph for `shapes`, with a Layer for each node that the input's values pass through."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, inliner
from onnx.checker import ValidationError

from nnconvert import _limits
from nnconvert._errors import UsageError, not_understood
from nnconvert._frontends.onnx.inference import (
    Known,
    MisfitError,
    as_node,
    infer,
    known_constant,
    known_tensor,
    signature,
)
from nnconvert._layers.errors import ShapeError, label
from nnconvert._layers.onnx_window import WINDOW_OPERATORS, slide_of
from nnconvert._layers.sliding import window_of
from nnconvert._layers.window import place
from nnconvert._model.dtype import BOOL, BY_ONNX, FLOAT32, INT64
from nnconvert._model.graph import Graph, Layer, Node, Port, Window
from nnconvert._model.module import Module
from nnconvert._model.storage import MemoryStorage
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import listing, plural, shape_text

_Results = dict[Hashable, list[Known | None]]

# What the onnx package, or our own reading of a node, raises for a graph that it does not expect.
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RuntimeError, ValidationError)
# How many of its inputs may be parameters. The rest are settings, or running statistics.
_PARAMETER_INPUTS = {"BatchNormalization": 3, "DequantizeLinear": 1, "QuantizeLinear": 1, "Resize": 1, "Upsample": 1}


class OnnxLowering:
    """`weights` are the initializers that were taken out of `model`, and `declared` is what it says of its inputs."""

    def __init__(self, model: onnx.ModelProto, weights: Mapping[str, Tensor], declared: Sequence[Port]) -> None:
        self.model, self.weights, self.declared = model, weights, declared
        # Blocks repeat, and a search for the sizes that fit comes by many times.
        self._results: _Results = {}

    def __call__(self, input_shapes: Sequence[Shape]) -> Graph:
        if len(input_shapes) != len(self.declared):
            names = ", ".join(f"{port.name} {shape_text(axis or '?' for axis in port.axes)}" for port in self.declared)
            count = plural(len(self.declared), "input")
            raise UsageError(f"the model has {count}: {names}. Give --input-shape once for each.")
        inputs = [port._replace(shape=tuple(shape)) for port, shape in zip(self.declared, input_shapes, strict=True)]
        try:
            model = inliner.inline_local_functions(self.model) if self.model.functions else self.model
            opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)
            walk = _Walk(Graph(opset, inputs, [], [], {}, []), self.weights, self._results)
            walk.run(model.graph, 0)
        except _MALFORMED as error:
            raise not_understood("its graph", error) from None
        return walk.finish([output.name for output in model.graph.output])


class _Walk:
    def __init__(self, graph: Graph, weights: Mapping[str, Tensor], results: _Results) -> None:
        self.graph, self.results = graph, results
        self.known: dict[str, Known] = {}
        self.live = {port.name for port in graph.inputs}  # the values that follow from the input's values
        # Those that each constant is made of. Indices and masks are none.
        self.parameters = {name: {name: t} for name, t in weights.items() if t.dtype not in (INT64, BOOL)}
        self.stuck_at: list[str] = []
        self._learn({port.name: Known(port.dtype.onnx or 0, port.shape) for port in graph.inputs})
        self._learn({name: Known(tensor.dtype.onnx or 0, tensor.shape) for name, tensor in weights.items()})

    def run(self, graph: GraphProto, depth: int) -> None:
        _limits.TREE_DEPTH.check(depth)
        for tensor in graph.initializer:
            self._add_constant(tensor.name, known_tensor(tensor))
        for proto in graph.node:
            inputs = {name: self.known[name] for name in proto.input if name in self.known}
            if proto.op_type == "Constant":
                self._add_constant(proto.output[0], known_constant(proto))
            elif any(name and name not in inputs for name in proto.input):
                self.stuck_at.append(proto.name or proto.output[0])
            elif proto.op_type == "If" and (condition := inputs[proto.input[0]].value) is not None:
                branch = helper.get_node_attr_value(proto, "then_branch" if condition.all() else "else_branch")
                self.run(branch, depth + 1)
                for inner, outer in zip(branch.output, proto.output, strict=True):
                    if inner.name in self.known:
                        self._add_node(helper.make_node("Identity", [inner.name], [outer], proto.name))
            else:
                self._add_node(proto)

    def finish(self, outputs: Sequence[str]) -> Graph:
        self.graph.outputs = [self._port(name) for name in outputs if name in self.known]
        if self.stuck_at:
            self.graph.notes.append(
                f"The shape after {self.stuck_at[0]} is known only when the model runs, so the table and the totals "
                f"leave out {plural(len(self.stuck_at), 'node')}."
            )
        elif unknown := [name for name in outputs if name not in self.known]:
            self.graph.notes.append(f"The outputs leave out {listing(unknown)}, whose shape is not known beforehand.")
        return self.graph

    def _add_node(self, proto: NodeProto) -> None:
        node = as_node(proto)
        name, op = node.layer, node.op
        inputs = {value: self.known[value] for value in node.inputs if value}
        sources = [self.parameters.get(value, {}) for value in node.inputs[: _PARAMETER_INPUTS.get(op)]]
        module = Module(op, "onnx", {key: tensor for source in sources for key, tensor in source.items()})
        if (key := signature(proto, inputs)) not in self.results:
            try:
                self.results[key] = list(map(infer(proto, node, inputs, self.graph.opset).get, node.outputs))
            except MisfitError as error:
                raise self._misfit(node, module, error) from None
        results = {value: known for value, known in zip(node.outputs, self.results[key], strict=True) if known}
        outputs = list(results)
        if next(filter(None, node.outputs), "") not in results:
            self.stuck_at.append(f"{name} ({op})")
            return
        self._learn(results)
        self.graph.nodes.append(node)
        if op in ("Shape", "Size"):
            return
        if self.live.isdisjoint(node.inputs):
            self.parameters |= dict.fromkeys(outputs, module.parameters)
            return
        self.live.update(outputs)
        taken = tuple(self._port(value) for value in node.inputs if value in self.live)
        given, shapes = tuple(map(self._port, outputs)), self.graph.shapes
        self.graph.layers.append(Layer(name, module, taken, given, _multiply_adds(node, shapes), _window(node, shapes)))

    def _add_constant(self, name: str, known: Known) -> None:
        self._learn({name: known})
        dtype = BY_ONNX.get(known.element_type)
        if dtype and known.shape and (dtype.kind == "float" or dtype.name in ("int8", "uint8")):
            self.parameters[name] = {name: Tensor(dtype, known.shape, None)}

    def _learn(self, results: Mapping[str, Known]) -> None:
        for name, known in results.items():
            self.known[name], self.graph.shapes[name] = known, known.shape
            if known.value is not None and known.element_type == TensorProto.INT64:
                self.graph.constants[name] = Tensor(INT64, known.shape, MemoryStorage(known.value.tobytes()))

    def _port(self, name: str) -> Port:
        element_type, shape, _ = self.known[name]
        return Port(name, BY_ONNX.get(element_type, FLOAT32), shape, (None,) * len(shape))

    def _misfit(self, node: Node, module: Module, error: MisfitError) -> ShapeError:
        shapes = [self.known[name].shape for name in node.inputs if name in self.live]
        received = f", but gets {' and '.join(map(shape_text, shapes))}" if shapes else ""
        free = tuple(
            (index, axis)
            for index, port in enumerate(self.graph.inputs)
            for axis, declared in enumerate(port.axes)
            if axis and not isinstance(declared, int)
        )
        message = f"{label(node.layer, module)} {error.problem}{received}."
        wanted = replace(error.wanted, input_axes=free)
        return ShapeError(message, node.layer, shapes[0] if shapes else (), wanted, len(self.graph.layers))


def _window(node: Node, shapes: Mapping[str, Shape]) -> Window | None:
    if node.op not in WINDOW_OPERATORS:
        return None
    slide = slide_of(node, shapes)
    return window_of(slide, place(slide, shapes[node.inputs[0]][2:], "onnx"))


def _multiply_adds(node: Node, shapes: Mapping[str, Shape]) -> int:
    inputs = [shapes.get(name, ()) for name in node.inputs]
    outputs = math.prod(shapes.get(node.outputs[0], ()))
    if node.op == "ConvTranspose":
        return math.prod(inputs[0]) * math.prod(inputs[1][1:])
    if node.op in WINDOW_OPERATORS and (weight := WINDOW_OPERATORS[node.op][1]):
        return outputs * math.prod(inputs[weight][1:])
    if node.op in ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"):
        return outputs * inputs[0][0 if node.attributes.get("transA") else -1]
    if node.op in ("RNN", "GRU", "LSTM"):
        return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    return 0
