"""What the passes share: a copy of a model's graph to change, with its weights left on disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper, inliner, numpy_helper

from nnconvert._errors import UnsupportedError
from nnconvert._formats.onnx.proto import all_nodes, declared_port, take_weights, with_small_weights
from nnconvert._formats.write.onnx import INLINE_LIMIT, without_weights
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._frontends.onnx.inference import LARGEST_VALUE, constant_tensor
from nnconvert._model.arrays import Array, from_array, to_array
from nnconvert._model.dtype import BY_ONNX
from nnconvert._model.graph import Graph
from nnconvert._wording import bytes_text

STANDARD_DOMAINS = ("", "ai.onnx")
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, each initializer had to be an input too


class Editor:
    """Local functions are inlined, and the main graph's constants are among `weights`."""

    def __init__(self, model: OnnxModel) -> None:
        self._model, self.weights, self.proto = model, dict(model.weights), ModelProto()
        if isinstance(model.structure, Graph):
            self.proto.ParseFromString(without_weights(model.structure))
        else:
            self.proto.CopyFrom(model.structure)
        if self.proto.functions:
            self.proto = inliner.inline_local_functions(self.proto)
        self.proto.ir_version = max(self.proto.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
        self._added: list[NodeProto] = []
        self.adopt(self.proto)

    @property
    def graph(self) -> GraphProto:
        return self.proto.graph

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.proto.opset_import if entry.domain in STANDARD_DOMAINS), 1)

    def finish(self, *notes: str, prune: bool = True) -> OnnxModel:
        """The changed model, without the nodes and weights that no output needs."""
        needed = {value.name for value in self.graph.output}
        nodes = []
        for node in reversed(self.graph.node):
            if not prune or not needed.isdisjoint(filter(None, node.output)):
                nodes.append(node)
                needed.update(reads(node), node.output)
        set_items(self.graph.node, nodes[::-1])
        set_items(self.graph.value_info, [value for value in self.graph.value_info if value.name in needed])
        before = self._model
        pairs = zip(map(declared_port, self.graph.input), before.inputs, strict=True)
        return replace(
            before,
            structure=self.proto,
            weights={name: tensor for name, tensor in self.weights.items() if name in needed},
            opset=self.opset,
            inputs=[old._replace(name=new.name, dtype=new.dtype, axes=new.axes or old.axes) for new, old in pairs],
            outputs=[declared_port(value) for value in self.graph.output],
            layers={name: values for name, values in before.layers.items() if needed.issuperset(values)},
            notes=[*before.notes, *notes],
        )

    def new_name(self, wanted: str) -> str:
        name, count = wanted, 0
        while name in self._names:
            count += 1
            name = f"{wanted}_{count}"
        self._names.add(name)
        return name

    def name_nodes(self) -> None:
        """Gives each node a name of its own, where it has none or shares one."""
        seen = {""}
        for node in all_nodes(self.proto):
            node.name = self.new_name(node.name or node.op_type) if node.name in seen else node.name
            seen.add(node.name)

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.new_name(f"constant_{len(self._constants)}")
            self.weights[self._constants[key]] = from_array(array)
        return self._constants[key]

    def value(self, name: str) -> Array | None:
        """That of a constant; None for one that is computed."""
        return to_array(self.weights[name]) if name in self.weights else None

    def add(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """For a rule of `rewrite`: puts a new node before the rule's own, and gives its result."""
        output = output or self.new_name(f"{inputs[0]}/{op}")
        self._added.append(helper.make_node(op, inputs, [output], self.new_name(f"{output}/node"), **attributes))
        return output

    def rewrite(self, rule: Callable[[NodeProto], Iterable[NodeProto]], *, branches: bool = False) -> None:
        """Replaces each node by what `rule` adds and then gives. With `branches`, also the nodes inside nodes."""

        def rewrite_graph(graph: GraphProto) -> None:
            nodes = []
            for node in graph.node:
                for body in bodies(node) if branches else ():
                    rewrite_graph(body)
                for given in rule(node):
                    nodes += [*self._take_added(), given]
                nodes += self._take_added()
            set_items(graph.node, nodes)

        rewrite_graph(self.graph)

    def rename(self, names: dict[str, str]) -> None:
        """Gives values new names, wherever they occur."""
        for node in all_nodes(self.proto):
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for graph in self.graphs():
            for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
                value.name = names.get(value.name, value.name)
        self.weights = {names.get(name, name): tensor for name, tensor in self.weights.items()}
        layers = {layer: tuple(names.get(v, v) for v in values) for layer, values in self._model.layers.items()}
        self._model = replace(self._model, layers=layers)
        self._names.update(names.values())

    def graphs(self) -> list[GraphProto]:
        return [self.graph, *(body for node in all_nodes(self.proto) for body in bodies(node))]

    def types(self) -> dict[str, TypeProto.Tensor]:
        """Of each value for which the onnx package can infer one."""
        inferred = onnx.shape_inference.infer_shapes(self.outline(), data_prop=True)
        graphs = [inferred.graph, *(body for node in all_nodes(inferred) for body in bodies(node))]
        values = [value for graph in graphs for value in (*graph.value_info, *graph.input, *graph.output)]
        types = {value.name: value.type for value in values}
        for tensor in (tensor for graph in graphs for tensor in graph.initializer):
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        return {name: kind.tensor_type for name, kind in types.items() if kind.tensor_type.elem_type}

    def outline(self) -> ModelProto:
        """A valid model for a library that needs only the structure. The large weights are inputs in it."""
        outline, large = with_small_weights(self.proto, self.weights, LARGEST_VALUE)
        for name, tensor in large.items():
            outline.graph.input.append(helper.make_tensor_value_info(name, tensor.dtype.onnx or 0, tensor.shape))
        return outline

    def whole(self, flag: str) -> ModelProto:
        """The model with all its weights in memory, for the library behind `flag`."""
        size = sum(tensor.nbytes for tensor in self.weights.values())
        if size + self.proto.ByteSize() >= INLINE_LIMIT:
            raise UnsupportedError(
                f"{flag} takes models below 2 GiB, and this one has {bytes_text(size)}. Leave it out."
            )
        whole = ModelProto()
        whole.CopyFrom(self.proto)
        for name, tensor in self.weights.items():
            whole.graph.initializer.add(
                name=name, data_type=tensor.dtype.onnx, dims=tensor.shape, raw_data=bytes(tensor.read())
            )
        return whole

    def take_whole(self, whole: ModelProto) -> None:
        """Goes on with what a library made of `whole()`, which keeps its inputs even if it needs them no more."""
        set_items(whole.graph.input, self.graph.input)
        self.weights = {}
        self.adopt(whole)

    def adopt(self, proto: ModelProto) -> None:
        """Goes on with `proto`, which a library made of `outline()`."""
        self.proto = proto
        nodes = []
        for node in proto.graph.node:
            tensor = constant_tensor(node) if node.op_type == "Constant" else None
            if tensor is not None and tensor.data_type in BY_ONNX:
                self.weights[node.output[0]] = from_array(numpy_helper.to_array(tensor))
            else:
                nodes.append(node)
        set_items(proto.graph.node, nodes)
        self.weights |= take_weights(proto)
        stored = {*self.weights, *(tensor.name for tensor in proto.graph.initializer)}
        set_items(proto.graph.input, [value for value in proto.graph.input if value.name not in stored])
        self._names = {name for node in all_nodes(proto) for name in (node.name, *node.input, *node.output)}
        self._names |= {*stored, *(value.name for value in proto.graph.input)}
        self._constants: dict[tuple[Any, ...], str] = {}

    def _take_added(self) -> list[NodeProto]:
        added, self._added = self._added, []
        return added


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and all that its bodies read."""
    yield from filter(None, node.input)
    for body in bodies(node):
        yield from (name for inner in body.node for name in reads(inner))
        yield from (value.name for value in body.output)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    value = next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)
    return value.decode() if isinstance(value, bytes) else value


def set_attributes(node: NodeProto, **values: Any) -> None:
    """None removes one."""
    kept = [found for found in node.attribute if found.name not in values]
    given = [helper.make_attribute(name, value) for name, value in values.items() if value is not None]
    set_items(node.attribute, kept + given)


def set_items(field: Any, items: Sequence[Any]) -> None:
    """Assigns to a repeated field of messages, which protobuf does not allow."""
    items = list(items)
    del field[:]
    field.extend(items)


def allowed_types(schema: onnx.defs.OpSchema, side: Sequence[Any], position: int) -> Sequence[str]:
    """Those of an operator's input or output, such as 'tensor(float)'. `side` is the schema's inputs or outputs."""
    symbol = side[min(position, len(side) - 1)].type_str
    return next((c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == symbol), [symbol])
