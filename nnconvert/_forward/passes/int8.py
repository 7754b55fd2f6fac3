"""`--dtype int8`: weights with a scale for each channel; and with samples, the activations too."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper

from nnconvert._errors import UnsupportedError
from nnconvert._formats.onnx.proto import all_nodes
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.passes.editor import STANDARD_DOMAINS, Editor, attribute, set_items
from nnconvert._forward.passes.opset import to_opset
from nnconvert._forward.passes.simplify import simplified
from nnconvert._model.arrays import Array, computed_tensor, from_array, to_array
from nnconvert._model.dtype import FLOAT32, INT8
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.optimizers import quantize_activations

_PER_CHANNEL_OPSET = 13
_LARGEST = 127
# For each operator, the inputs that may be weights, and the axis of each that runs over the output channels.
_CHANNEL_AXES = {
    "Conv": {1: 0},
    "ConvTranspose": {1: 1},
    "Gemm": {1: -1},
    "MatMul": {0: -2, 1: -1},
    "Gather": {0: 0},
    **{op: {1: 1, 2: 1} for op in ("GRU", "LSTM", "RNN")},
}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Between convolutions these stay in int8 too, or runtimes would convert back and forth at each.
_BETWEEN_CONVOLUTIONS = ("Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Relu")


def to_int8(model: OnnxModel, samples: Iterable[Sequence[Array]] | None, may_raise_opset: bool) -> OnnxModel:
    if samples is not None:
        if may_raise_opset and model.opset < _PER_CHANNEL_OPSET:
            note = f"raised the opset to {_PER_CHANNEL_OPSET}, the first with a scale for each channel."
            model = to_opset(replace(model, notes=[*model.notes, note]), _PER_CHANNEL_OPSET)
        model = _with_int8_activations(simplified(model, "--calibrate"), samples)  # a norm has to be in its weights
    return _with_int8_weights(model)


def _with_int8_weights(model: OnnxModel) -> OnnxModel:
    """They are stored as int8, and the model computes as before."""
    editor, nodes = Editor(model), []
    for name, axis in _channel_axes(editor).items():
        nodes += _stored_as_int8(editor, name, axis)
    if not any(
        tensor.dtype.kind in ("int", "uint") and tensor.dtype.itemsize == 1 for tensor in editor.weights.values()
    ):
        raise UnsupportedError("its main graph stores no kernel, matrix or embedding to quantize. Leave out --dtype.")
    set_items(editor.graph.node, [*nodes, *editor.graph.node])
    return editor.finish()


def _with_int8_activations(model: OnnxModel, samples: Iterable[Sequence[Array]]) -> OnnxModel:
    """Each product with weights computes in int8, in the range that its input took on `samples`."""
    editor = Editor(model)
    editor.name_nodes()  # the quantizer picks nodes by their names
    chosen = list(_nodes_to_quantize(editor))
    if not chosen:
        note = "the activations stay floats: --calibrate serves convolutions and matrix products with stored weights."
        return replace(model, notes=[*model.notes, note])
    feeds = (dict(zip((port.name for port in model.inputs), inputs, strict=True)) for inputs in samples)
    quantized = quantize_activations(editor.whole("--calibrate"), chosen, feeds, editor.opset >= _PER_CHANNEL_OPSET)
    set_items(quantized.opset_import, editor.proto.opset_import)
    set_items(quantized.metadata_props, editor.proto.metadata_props)
    editor.take_whole(quantized)
    return editor.finish()


def _standard(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Another domain's operator may have a standard one's name, and other inputs."""
    return (node for node in nodes if node.domain in STANDARD_DOMAINS)


def _nodes_to_quantize(editor: Editor) -> Iterator[NodeProto]:
    """A transformer's sums and attention scores hold outliers and masks that 8 bits cannot span."""
    in_int8: set[str] = set()
    for node in _standard(editor.graph.node):
        is_product = node.op_type in _PRODUCTS and node.input[1] in editor.weights
        is_between = node.op_type in _BETWEEN_CONVOLUTIONS and node.input[0] in in_int8
        if is_between and node.op_type in ("Add", "Concat"):
            is_between = in_int8.issuperset(node.input)
        if is_between or (is_product and node.op_type.startswith("Conv")):
            in_int8.update(node.output)
        if is_between or is_product:
            yield node


def _channel_axes(editor: Editor) -> dict[str, int]:
    """For each float weight of a product or an embedding, the axis that gets a scale for each index."""
    makers = {node.output[0]: node for node in _standard(all_nodes(editor.proto))}
    axes: dict[str, int] = {}
    for node in _standard(all_nodes(editor.proto)):
        for position, axis in _CHANNEL_AXES.get(node.op_type, {}).items():
            name, axis = node.input[position], 0 if attribute(node, "transB") else axis
            while name in makers and makers[name].op_type in ("Identity", "Transpose"):
                if makers[name].op_type == "Transpose":
                    order = attribute(makers[name], "perm")
                    axis = order[axis] if order else -1 - axis
                name = makers[name].input[0]
            tensor = editor.weights.get(name)
            if tensor and tensor.dtype == FLOAT32 and len(tensor.shape) > 1 and tensor.numel:
                axes.setdefault(name, axis % len(tensor.shape))
    return axes


def _stored_as_int8(editor: Editor, name: str, axis: int) -> list[NodeProto]:
    """The nodes that give the weight its values back."""
    tensor = editor.weights[name]
    others = tuple(n for n in range(len(tensor.shape)) if n != axis)
    peaks = np.abs(to_array(tensor)).max(others, keepdims=True)
    if not np.isfinite(peaks).all():
        return []
    scales = np.maximum(peaks / _LARGEST, np.finfo(np.float32).tiny)
    stored, scale, raw = (editor.new_name(f"{name}/{part}") for part in ("int8", "scale", "unscaled"))
    del editor.weights[name]
    editor.weights[stored], editor.weights[scale] = _rounded(tensor, scales), from_array(scales)
    return [
        helper.make_node("Cast", [stored], [raw], to=TensorProto.FLOAT),
        helper.make_node("Mul", [raw, scale], [name]),
    ]


def _rounded(tensor: Tensor, scales: Array) -> Tensor:
    return computed_tensor(INT8, tensor.shape, lambda: [np.rint(to_array(tensor) / scales)])
