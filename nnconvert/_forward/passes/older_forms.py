"""How each operator was written before the opset that added or changed it.

The onnx package's converter lacks most steps downward. A rule gives True if its node stays, changed in place, and
False if the nodes that it added take the node's place.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from nnconvert._formats.onnx.proto import all_nodes
from nnconvert._forward.passes.editor import Editor, attribute, set_attributes
from nnconvert._frontends.onnx.inference import constant_tensor
from nnconvert._model.arrays import Array

_END = (1 << 63) - 1
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


class NoOlderFormError(Exception):
    """Its text goes on from the operator's name: ' with antialias'."""


class Downgrade:
    """What the rules may ask about the model."""

    def __init__(self, editor: Editor, opset: int) -> None:
        self.editor, self.opset, self.types = editor, opset, editor.types()
        self.add, self.constant = editor.add, editor.constant
        self._makers = {name: node for node in all_nodes(editor.proto) for name in node.output}
        self._in_branches = {tensor.name: tensor for graph in editor.graphs() for tensor in graph.initializer}

    def setting(self, node: NodeProto, position: int, what: str) -> Array | None:
        """An optional input that has to be a constant."""
        name = optional_input(node, position)
        value = self._value(name) if name else None
        if name and value is None:
            raise NoOlderFormError(f" with computed {what}")
        return value

    def rank(self, name: str) -> int:
        if name not in self.types or not self.types[name].HasField("shape"):
            raise NoOlderFormError(" of a value whose rank is unknown")
        return len(self.types[name].shape.dim)

    def element_type(self, name: str) -> int:
        if name not in self.types:
            raise NoOlderFormError(" of a value whose type is unknown")
        return self.types[name].elem_type

    def number(self, value: float, like: str) -> str:
        return self.constant(value, helper.tensor_dtype_to_np_dtype(self.element_type(like)))

    def _value(self, name: str) -> Array | None:
        """torch's exporter leaves a few steps between a constant and its use."""
        maker = self._makers.get(name)
        if maker is None:
            stored = self._in_branches.get(name)
            return numpy_helper.to_array(stored) if stored else self.editor.value(name)
        if maker.op_type == "Constant" and (tensor := constant_tensor(maker)):
            return numpy_helper.to_array(tensor)
        if maker.op_type in ("Identity", "Cast", "Reshape", "Unsqueeze", "Squeeze"):
            return self._value(maker.input[0])
        return None


def optional_input(node: NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""


def _input_to_attribute(d: Downgrade, node: NodeProto, name: str) -> list[int]:
    value = d.setting(node, 1, name)
    numbers = [] if value is None else [int(number) for number in value.flat]
    del node.input[1:]
    set_attributes(node, **{name: numbers or None})
    return numbers


def _axes(d: Downgrade, node: NodeProto) -> bool:
    if not _input_to_attribute(d, node, "axes") and attribute(node, "noop_with_empty_axes"):
        if node.op_type not in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"):
            raise NoOlderFormError(" with noop_with_empty_axes")
        node.op_type = "Identity"
        del node.attribute[:]
    set_attributes(node, noop_with_empty_axes=None)
    return True


def _split_count(d: Downgrade, node: NodeProto) -> bool:
    if parts := attribute(node, "num_outputs"):
        set_attributes(node, num_outputs=None)
        sizes = d.types[node.input[0]].shape.dim if node.input[0] in d.types else ()
        size = sizes[attribute(node, "axis", 0)].dim_value if sizes else 0
        if size % parts:  # the last part is then the smaller one
            part = -(-size // parts)
            node.input[1:] = [d.constant([part] * (parts - 1) + [size - part * (parts - 1)])]
    return True


def _split_sizes(d: Downgrade, node: NodeProto) -> bool:
    _input_to_attribute(d, node, "split")
    return True


def _shape(d: Downgrade, node: NodeProto) -> bool:
    start, end = attribute(node, "start", 0), attribute(node, "end", _END)
    if (start, end) == (0, _END):
        return True
    d.add("Slice", d.add("Shape", node.input[0]), d.constant([start]), d.constant([end]), output=node.output[0])
    return False


def _reshape(d: Downgrade, node: NodeProto) -> bool:
    target = d.editor.value(node.input[1])
    if target is None or target.all():  # torch sets allowzero everywhere, and it matters only for empty tensors
        set_attributes(node, allowzero=None)
    return True


def _softmax(d: Downgrade, node: NodeProto) -> bool:
    """It used to run over all axes from `axis` on."""
    axis = attribute(node, "axis", -1)
    if axis == -1 or axis == d.rank(node.input[0]) - 1:
        set_attributes(node, axis=axis)
        return True
    order = list(range(d.rank(node.input[0])))
    order[axis], order[-1] = order[-1], order[axis]
    result = d.add(node.op_type, d.add("Transpose", node.input[0], perm=order), axis=len(order) - 1)
    d.add("Transpose", result, perm=order, output=node.output[0])
    return False


def _layer_norm(d: Downgrade, node: NodeProto) -> bool:
    """In the nodes that runtimes know as a layer norm, which the standard's definition is not."""
    if any(node.output[1:]):
        raise NoOlderFormError(" with its statistics as outputs")
    x, scale, bias, axis = node.input[0], node.input[1], optional_input(node, 2), attribute(node, "axis", -1)
    axes = list(range(axis if axis < 0 else axis - d.rank(x), 0))
    centred = d.add("Sub", x, d.add("ReduceMean", x, axes=axes))
    variance = d.add("ReduceMean", d.add("Pow", centred, d.number(2, scale)), axes=axes)
    spread = d.add("Sqrt", d.add("Add", variance, d.number(attribute(node, "epsilon", 1e-5), scale)))
    scaled = d.add("Mul", d.add("Div", centred, spread), scale, output=None if bias else node.output[0])
    if bias:
        d.add("Add", scaled, bias, output=node.output[0])
    return False


def _cast_like(d: Downgrade, node: NodeProto) -> bool:
    node.op_type = "Cast"
    set_attributes(node, to=d.element_type(node.input.pop()))
    return True


def _refusing(name: str, value: str) -> Callable[[Downgrade, NodeProto], bool]:
    def rule(d: Downgrade, node: NodeProto) -> bool:
        if attribute(node, name) == value:
            raise NoOlderFormError(f" with {value}")
        return True

    return rule


def _resize_axes(d: Downgrade, node: NodeProto) -> bool:
    if axes := attribute(node, "axes"):
        if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            raise NoOlderFormError(" with a region for some axes")
        if optional_input(node, 3):
            position, unchanged = 3, d.add("Shape", node.input[0])
        else:
            position, unchanged = 2, d.constant([1] * d.rank(node.input[0]), np.float32)
        node.input[position] = d.add("ScatterElements", unchanged, d.constant(axes), node.input[position])
        set_attributes(node, axes=None)
    return True


def _resize_inputs(d: Downgrade, node: NodeProto) -> bool:
    """The region and the scales could not be left out."""
    node.input[1:3] = [optional_input(node, position) or d.constant([], np.float32) for position in (1, 2)]
    return True


def _pad(d: Downgrade, node: NodeProto) -> bool:
    if (axes := d.setting(node, 3, "axes")) is not None:
        rank = d.rank(node.input[0])
        places = d.constant([*(axes % rank), *(axes % rank + rank)])
        node.input[1] = d.add("ScatterElements", d.constant([0] * 2 * rank), places, node.input[1])
        del node.input[3:]
    return True


def _triangle(d: Downgrade, node: NodeProto) -> bool:
    x, zero, one = node.input[0], d.constant(0), d.constant(1)
    sizes = d.add("Shape", x)
    rows, columns = (d.add("Range", zero, d.add("Gather", sizes, d.constant(axis)), one) for axis in (-2, -1))
    diagonals = d.add("Sub", columns, d.add("Reshape", rows, d.constant([-1, 1])))
    outside = d.add("Less" if attribute(node, "upper", 1) else "Greater", diagonals, optional_input(node, 1) or zero)
    if d.element_type(x) == TensorProto.BOOL:
        d.add("And", x, d.add("Not", outside), output=node.output[0])
    else:
        d.add("Where", outside, d.number(0, x), x, output=node.output[0])
    return False


def _extreme(d: Downgrade, node: NodeProto) -> bool:
    """Max, Min and Clip took only floats."""
    if node.input[0] not in d.types or d.element_type(node.input[0]) in _FLOATS:
        return True
    result, *others = node.input
    tests = {"Max": ["Less"] * len(others), "Min": ["Greater"] * len(others), "Clip": ["Less", "Greater"]}
    for other, test in zip(others, tests[node.op_type], strict=False):
        result = d.add("Where", d.add(test, result, other), other, result) if other else result
    d.add("Identity", result, output=node.output[0])
    return False


def _power(d: Downgrade, node: NodeProto) -> bool:
    base, exponent = node.input
    if {base, exponent} <= d.types.keys() and d.element_type(base) != d.element_type(exponent):
        node.input[1] = d.add("Cast", exponent, to=d.element_type(base))
    return True


def _dropout(d: Downgrade, node: NodeProto) -> bool:
    if d.setting(node, 2, "training_mode"):
        raise NoOlderFormError(" in training mode")
    del node.input[1:], node.attribute[:]
    return True


def _constant(d: Downgrade, node: NodeProto) -> bool:
    if tensor := constant_tensor(node):
        changes: dict[str, Any] = {node.attribute[0].name: None, "value": tensor}
        set_attributes(node, **changes)
    return True


def _quantize(d: Downgrade, node: NodeProto) -> bool:
    if d.rank(node.input[1]) and d.types[node.input[1]].shape.dim[0].dim_value != 1:
        raise NoOlderFormError(" with a scale for each channel")
    set_attributes(node, axis=None)
    return True


def _grid_sample(d: Downgrade, node: NodeProto) -> bool:
    mode = attribute(node, "mode", "linear")
    set_attributes(node, mode={"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode))
    return True


def _roi_align(d: Downgrade, node: NodeProto) -> bool:
    if attribute(node, "coordinate_transformation_mode") != "output_half_pixel":
        raise NoOlderFormError(" with half_pixel")
    set_attributes(node, coordinate_transformation_mode=None)
    return True


def _fourier(d: Downgrade, node: NodeProto) -> bool:
    axis = d.setting(node, 2, "axis")
    set_attributes(node, axis=(-2 if axis is None else axis.item()) % d.rank(node.input[0]))
    del node.input[2:]
    return True


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# For each operator, the opsets that changed it, newest first, and the rule that undoes each change.
RULES: dict[str, dict[int, Callable[[Downgrade, NodeProto], bool]]] = {
    **{f"Reduce{name}": {18: _axes} for name in _REDUCTIONS},
    **{op: {13: _axes} for op in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{op: {13: _softmax} for op in ("Softmax", "LogSoftmax", "Hardmax")},
    **{op: {13: _quantize} for op in ("QuantizeLinear", "DequantizeLinear")},
    **{op: {12: _extreme} for op in ("Max", "Min", "Clip")},
    "CastLike": {15: _cast_like},
    "Constant": {12: _constant},
    "DFT": {20: _fourier},
    "Dropout": {12: _dropout},
    "GridSample": {20: _grid_sample},
    "LayerNormalization": {17: _layer_norm},
    "Pad": {19: _refusing("mode", "wrap"), 18: _pad},
    "Pow": {12: _power},
    "Reshape": {14: _reshape},
    "Resize": {
        19: _refusing("coordinate_transformation_mode", "half_pixel_symmetric"),
        18: _resize_axes,
        13: _resize_inputs,
    },
    "RoiAlign": {16: _roi_align},
    "Shape": {15: _shape},
    "Split": {18: _split_count, 13: _split_sizes},
    "Trilu": {14: _triangle},
}
