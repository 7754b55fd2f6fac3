"""The shapes of one ONNX node's results.

The onnx package infers them, with three additions. Windows follow our own rules, since it accepts a kernel that does
not fit and differs from the runtimes in ceil mode. Sizes that it leaves unchecked are checked. And small values are
computed, because exporters work out a Reshape's target with nodes.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from nnconvert._layers.errors import Wanted
from nnconvert._layers.onnx_window import WINDOW_OPERATORS, slide_of
from nnconvert._layers.window import WindowError, place
from nnconvert._model.arrays import Array
from nnconvert._model.graph import Node
from nnconvert._model.tensor import Shape

# Shapes, axes, pads and scales have no more elements than this.
LARGEST_VALUE = 64
_SIZE_OPERATORS = """Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape Div Equal Expand Flatten Floor
    Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Range
    Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round Shape Size Slice Split Sqrt Squeeze Sub
    Tile Transpose Unsqueeze Where"""
_SIZE_ARITHMETIC = frozenset(_SIZE_OPERATORS.split())
_CONSTANT_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}
_PER_CHANNEL = ("BatchNormalization", "InstanceNormalization")
_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


class Known(NamedTuple):
    element_type: int
    shape: Shape
    value: Array | None = None


class MisfitError(Exception):
    """`problem` goes on from the node's label."""

    def __init__(self, problem: str, wanted: Wanted | None = None) -> None:
        self.problem, self.wanted = problem, wanted or Wanted()


def known_tensor(tensor: TensorProto) -> Known:
    is_small = math.prod(tensor.dims) <= LARGEST_VALUE
    return Known(tensor.data_type, tuple(tensor.dims), numpy_helper.to_array(tensor) if is_small else None)


def known_constant(proto: NodeProto) -> Known:
    if tensor := constant_tensor(proto):
        return known_tensor(tensor)
    sparse = proto.attribute[0].sparse_tensor
    return Known(sparse.values.data_type, tuple(sparse.dims))


def constant_tensor(proto: NodeProto) -> TensorProto | None:
    """What a Constant node gives, in whichever way it says it; None if that is sparse."""
    attribute = proto.attribute[0]
    if attribute.name in ("value", "sparse_value"):
        return attribute.t if attribute.name == "value" else None
    value = helper.get_attribute_value(attribute)
    return numpy_helper.from_array(np.array(value, _CONSTANT_TYPES.get(attribute.name, object)))


def as_node(proto: NodeProto) -> Node:
    op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
    attributes = {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()}
    return Node(op, tuple(proto.input), tuple(proto.output), attributes, proto.name or max(proto.output, key=bool))


def signature(proto: NodeProto, inputs: Mapping[str, Known]) -> Hashable:
    """Equal for nodes whose results are equal but for their names."""
    given = [inputs.get(name) for name in proto.input]
    return (
        (proto.domain, proto.op_type, *map(bool, proto.output)),
        tuple(attribute.SerializeToString() for attribute in proto.attribute),
        tuple(known and (*known[:2], None if known.value is None else known.value.tobytes()) for known in given),
    )


def infer(proto: NodeProto, node: Node, inputs: Mapping[str, Known], opset: int) -> dict[str, Known]:
    """Leaves out the results whose shapes cannot be known before the model runs."""
    shapes = {name: known.shape for name, known in inputs.items()}
    if node.op in WINDOW_OPERATORS:
        shape = _window_output(node, shapes)
        types = _element_types(node, inputs)
        return {name: Known(kind, shape) for name, kind in zip(node.outputs, types, strict=False) if name}
    if node.op == "Dropout":  # before opset 10, nothing is inferred for its mask
        kinds = inputs[node.inputs[0]].element_type, TensorProto.BOOL
        return {name: Known(kind, shapes[node.inputs[0]]) for name, kind in zip(node.outputs, kinds, strict=False)}
    if node.op == "Range":  # runtimes take a vector of one number for that number
        inputs = {name: _as_scalar(known) for name, known in inputs.items()}
    _check_before(node, [shapes[name] for name in node.inputs if name])
    results = _inferred(proto, inputs, opset)
    if node.op == "Reshape" and results:
        _check_elements(shapes[node.inputs[0]], results[node.outputs[0]].shape)
    return _with_values(proto, inputs, results, opset)


def _as_scalar(known: Known) -> Known:
    if known.shape != (1,):
        return known
    return Known(known.element_type, (), None if known.value is None else known.value.reshape(()))


def _window_output(node: Node, shapes: Mapping[str, Shape]) -> Shape:
    shape, slide = shapes[node.inputs[0]], slide_of(node, shapes)
    if len(shape) != len(slide.axes) + 2:
        raise MisfitError(f"needs {len(slide.axes) + 2} axes")
    channels, (_, weight_position) = shape[1], WINDOW_OPERATORS[node.op]
    if weight_position:
        first, second = shapes[node.inputs[weight_position]][:2]
        grouped = second * node.attributes.get("group", 1)
        wanted, channels = (first, grouped) if slide.op == "deconv" else (grouped, first)
        _require(shape, 1, wanted)
    try:
        return (shape[0], channels, *place(slide, shape[2:], "onnx").output)
    except WindowError as error:
        raise MisfitError(f"cannot run ({error})", Wanted(too_small=error.axis is not None)) from None


def _element_types(node: Node, inputs: Mapping[str, Known]) -> tuple[int, int]:
    """Of a window's result, and of max pooling's indices."""
    model = node.inputs[7 if node.op == "QLinearConv" else 0]
    return TensorProto.INT32 if node.op == "ConvInteger" else inputs[model].element_type, TensorProto.INT64


def _check_before(node: Node, shapes: Sequence[Shape]) -> None:
    if node.op == "Gemm" and len(shapes[0]) == len(shapes[1]) == 2:
        _require(shapes[0], 1 - node.attributes.get("transA", 0), shapes[1][node.attributes.get("transB", 0)])
    elif node.op == "MatMul" and shapes[0] and shapes[1]:
        _require(shapes[0], len(shapes[0]) - 1, shapes[1][-2:][0])
    elif node.op in _PER_CHANNEL and len(shapes[0]) > 1:
        _require(shapes[0], 1, shapes[1][0])


def _check_elements(before: Shape, after: Shape) -> None:
    found, size = math.prod(before), math.prod(after)
    if found != size:
        raise MisfitError(f"needs {size:,} elements in place of {found:,}", Wanted(size=size, found=found))


def _require(shape: Shape, axis: int, size: int) -> None:
    if shape[axis] != size:
        raise MisfitError(f"needs size {size} on axis {axis}", Wanted(axis=axis, size=size, found=shape[axis]))


def _inferred(proto: NodeProto, inputs: Mapping[str, Known], opset: int) -> dict[str, Known]:
    if proto.domain not in ("", "ai.onnx") or not onnx.defs.has(proto.op_type, opset):
        return {}
    types = {name: helper.make_tensor_type_proto(known.element_type, known.shape) for name, known in inputs.items()}
    data = {name: numpy_helper.from_array(known.value) for name, known in inputs.items() if known.value is not None}
    schema, opsets = onnx.defs.get_schema(proto.op_type, opset), [helper.make_opsetid("", opset)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    except _REFUSALS as error:
        if any(attribute.HasField("g") for attribute in proto.attribute):  # its body may read values from around it
            return {}
        raise MisfitError(f"cannot run ({str(error).rpartition('] ')[2].strip()})") from None
    tensors = {name: kind.tensor_type for name, kind in inferred.items()}
    return {
        name: Known(tensor.elem_type, tuple(dim.dim_value for dim in tensor.shape.dim))
        for name, tensor in tensors.items()
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }


def _with_values(
    proto: NodeProto, inputs: Mapping[str, Known], results: dict[str, Known], opset: int
) -> dict[str, Known]:
    if proto.op_type in ("Shape", "Size"):
        values = {name: np.broadcast_to(False, known.shape) for name, known in inputs.items()}
    else:
        values = {name: known.value for name, known in inputs.items() if known.value is not None}
    are_small = all(name in results and math.prod(results[name].shape) <= LARGEST_VALUE for name in proto.output)
    if proto.op_type not in _SIZE_ARITHMETIC or len(values) < len(inputs) or not are_small:
        return results
    # Given a bare node, the evaluator takes it for one of the newest opset.
    given, wanted = (list(map(helper.make_empty_tensor_value_info, names)) for names in (values, proto.output))
    graph = helper.make_graph([proto], "node", given, wanted)
    try:
        with np.errstate(all="ignore"):
            computed = ReferenceEvaluator(graph, opsets={proto.domain: opset}).run(None, values)
    except Exception:  # it lacks some old forms, and fails in many ways; the shapes hold without the values
        return results
    return {
        name: results[name]._replace(value=np.asarray(value))
        for name, value in zip(proto.output, computed, strict=True)
    }
