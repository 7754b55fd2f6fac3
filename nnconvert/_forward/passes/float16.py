"""`--dtype f16`: each node computes in float16, unless its values do not fit that. And `--dtype f32`, the way back."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from nnconvert._formats.onnx.proto import all_nodes, named_tensors
from nnconvert._formats.write.onnx import expose
from nnconvert._forward.onnx_model import OnnxModel, temporary_file
from nnconvert._forward.passes.editor import (
    STANDARD_DOMAINS,
    Editor,
    allowed_types,
    attribute,
    bodies,
    reads,
    set_attributes,
)
from nnconvert._model.arrays import Array, array_chunks
from nnconvert._model.cast import cast
from nnconvert._model.dtype import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from nnconvert._model.random_inputs import random_inputs
from nnconvert._runtime.session import Session
from nnconvert._wording import listing, plural

_LARGEST, _SMALLEST_NORMAL = 65504.0, 2.0**-14
_HEADROOM = 4  # other inputs may give larger values than those that were tried
_OTHER_FLOATS = {dtype.onnx: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT64)}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_WEIGHTED = ("Conv", "ConvTranspose", "Gather", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_MOVING_NAMES = "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
_MOVING = frozenset(_MOVING_NAMES.split())


def to_float16(model: OnnxModel, samples: Iterable[Sequence[Array]], keep_io_types: bool) -> OnnxModel:
    """The float32 model is run on random input and on `samples`, to see how large its values get."""
    model = Editor(model).finish()
    editor = Editor(model)
    peaks = _peaks(model, editor, chain([random_inputs(model.inputs)], samples))
    unfit = {name for name, peak in peaks.items() if not _fits(editor, name, peak)}
    halved = _nodes_to_halve(editor, peaks, unfit | _squares(editor))
    ports = [value for value in (*editor.graph.input, *editor.graph.output) if value.name in peaks]
    half_ports = set() if keep_io_types else {value.name for value in ports} - unfit
    kept = [n for n in editor.graph.node if not unfit.isdisjoint([*n.input, *n.output]) and n.output[0] in peaks]
    notes = []
    if kept:
        kinds = listing(list(dict.fromkeys(node.op_type for node in kept)), 4)
        notes.append(f"kept {plural(len(kept), 'node')} in float32 ({kinds}), whose values do not fit float16.")
    if not keep_io_types and (wide := [value.name for value in ports if value.name in unfit]):
        notes.append(f"kept {listing(wide)} in float32, whose values do not fit float16.")
    _Conversion(editor, set(peaks), half_ports).run(halved)
    return editor.finish(*notes)


def to_float32(model: OnnxModel) -> OnnxModel:
    """With float32 in place of every float16, bfloat16 and float64."""
    editor = Editor(model)
    editor.weights = {n: cast(t, FLOAT32) if t.dtype.onnx in _OTHER_FLOATS else t for n, t in editor.weights.items()}
    for _, tensor in named_tensors(editor.proto):
        if tensor.data_type in _OTHER_FLOATS:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for found in (found for node in all_nodes(editor.proto) for found in node.attribute):
        if found.name in _TYPE_ATTRIBUTES and found.i in _OTHER_FLOATS:
            found.i = TensorProto.FLOAT
    for value in (value for graph in editor.graphs() for value in (*graph.input, *graph.output, *graph.value_info)):
        if value.type.tensor_type.elem_type in _OTHER_FLOATS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return editor.finish()


def _peaks(model: OnnxModel, editor: Editor, samples: Iterable[Sequence[Array]]) -> dict[str, float]:
    """For each float32 value of the main graph, its largest finite magnitude."""
    peaks = {
        name: max(map(_peak, array_chunks(tensor)), default=0.0)
        for name, tensor in model.weights.items()
        if tensor.dtype == FLOAT32
    }
    outputs = {port.name for port in model.outputs}
    with temporary_file(model) as path:
        with path.open("ab") as file:
            file.write(
                expose(name for node in editor.graph.node for name in node.output if name and name not in outputs)
            )
        session = Session(path, optimise=False, for_few_runs=True)
        floats = [value.name for value in session.outputs if value.type == "tensor(float)"]
        for inputs in samples:
            given = zip((port.name for port in model.inputs), inputs, strict=True)
            for name, array in (*given, *zip(floats, session.run(inputs, floats), strict=False)):
                if array.dtype == np.float32:
                    peaks[name] = max(peaks.get(name, 0.0), _peak(array))
    return peaks


def _peak(array: Array) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _fits(editor: Editor, name: str, peak: float) -> bool:
    """A tiny bias may vanish without harm. A tiny number alone, such as an epsilon, may not."""
    if name not in editor.weights:
        return peak == 0 or _SMALLEST_NORMAL <= peak <= _LARGEST / _HEADROOM
    return peak <= _LARGEST and not (editor.weights[name].numel == 1 and 0 < peak < _SMALLEST_NORMAL)


def _squares(editor: Editor) -> set[str]:
    """The steps from a square to the root of its mean. They overflow from 256 on, which a sample may not show."""
    squares, sums = set(), set()
    for node in editor.graph.node:
        if node.op_type == "Pow" or (node.op_type == "Mul" and node.input[0] == node.input[1]):
            squares.add(node.output[0])
        elif node.op_type in ("ReduceMean", "ReduceSum") and node.input[0] in squares:
            sums |= {node.input[0], node.output[0]}
        elif node.op_type == "ReduceSumSquare" or (node.op_type == "Add" and not sums.isdisjoint(node.input)):
            sums.add(node.output[0])
    return sums


def _nodes_to_halve(editor: Editor, floats: Mapping[str, float], unfit: set[str]) -> list[bool]:
    """Arithmetic on sizes and positions stays in float32: float16 counts exactly only up to 2048."""
    nodes = list(editor.graph.node)
    data = {value.name for value in editor.graph.input if value.name in floats}
    tables = {name for name, tensor in editor.weights.items() if name in floats and len(tensor.shape) > 1}
    halved = []
    for node in nodes:
        is_data = not data.isdisjoint(reads(node)) or (node.op_type in _WEIGHTED and not tables.isdisjoint(node.input))
        data.update(name for name in node.output if is_data and name in floats)
        halved.append(is_data and _can_halve(node, editor.opset, floats, unfit))
    read_in_full: set[str] = set()
    for index, node in reversed(list(enumerate(nodes))):  # weights that are only moved about follow their readers
        if node.op_type in _MOVING and node.output[0] in floats and read_in_full.isdisjoint(node.output):
            halved[index] = _can_halve(node, editor.opset, floats, unfit)
        halves = _half_inputs(node, editor.opset) if halved[index] else ()
        read_in_full.update(name for name in reads(node) if name not in halves)
    return halved


def _can_halve(node: NodeProto, opset: int, floats: Mapping[str, float], unfit: set[str]) -> bool:
    if node.domain not in STANDARD_DOMAINS or bodies(node) or not unfit.isdisjoint([*node.input, *node.output]):
        return False
    if not onnx.defs.has(node.op_type, opset):  # onnxruntime puts a few of its own among the standard's
        return False
    if node.op_type != "Cast" and any(attribute(node, name) for name in _TYPE_ATTRIBUTES):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    results = [allowed_types(schema, schema.outputs, n) for n, name in enumerate(node.output) if name in floats]
    is_sequence = "Sequence" in node.op_type or "Optional" in node.op_type
    return not is_sequence and all("tensor(float16)" in types for types in results)


def _half_inputs(node: NodeProto, opset: int) -> list[str]:
    """Its inputs, with '' for those that cannot be float16, such as Resize's scales."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    allowed = ("tensor(float16)" in allowed_types(schema, schema.inputs, n) for n in range(len(node.input)))
    return [name if is_allowed else "" for name, is_allowed in zip(node.input, allowed, strict=True)]


class _Conversion:
    """A float value may exist in both types. Each form is made when it is first read."""

    def __init__(self, editor: Editor, floats: set[str], half_ports: set[str]) -> None:
        self.editor, self.floats, self.half_ports = editor, floats, half_ports
        self.outputs = {value.name for value in editor.graph.output}
        self.forms: dict[tuple[str, bool], str] = {
            (v.name, v.name in half_ports): v.name for v in editor.graph.input if v.name in floats
        }
        self.weights = {name: editor.weights.pop(name) for name in floats & editor.weights.keys()}

    def run(self, halved: Sequence[bool]) -> None:
        graph, choices = self.editor.graph, iter(halved)
        for name in self.outputs & self.weights.keys():
            self._form(name, name in self.half_ports)
        self.editor.rewrite(lambda node: self._convert(node, next(choices)))
        for value in (*graph.input, *graph.output):
            if value.name in self.half_ports:
                value.type.tensor_type.elem_type = TensorProto.FLOAT16
        del graph.value_info[:]

    def _convert(self, node: NodeProto, is_half: bool) -> list[NodeProto]:
        halves = _half_inputs(node, self.editor.opset) if is_half else [""] * len(node.input)
        node.input[:] = [self._form(name, bool(half)) for name, half in zip(node.input, halves, strict=True)]
        for body in bodies(node):
            self._read_in_full(body)
        if is_half and node.op_type == "Cast" and node.output[0] in self.floats:
            set_attributes(node, to=TensorProto.FLOAT16)
        nodes = [node]
        for position, name in enumerate(node.output):
            if name in self.outputs & self.floats and is_half != (name in self.half_ports):
                node.output[position] = self.editor.new_name(f"{name}/uncast")
                nodes.append(onnx.helper.make_node("Cast", [node.output[position]], [name], to=_type(not is_half)))
                self.forms[name, not is_half] = name
            self.forms[name, is_half] = node.output[position]
        return nodes

    def _read_in_full(self, body: onnx.GraphProto) -> None:
        for node in body.node:
            node.input[:] = [self._form(name, False) for name in node.input]
            for inner in bodies(node):
                self._read_in_full(inner)

    def _form(self, name: str, is_half: bool) -> str:
        other = self.forms.get((name, not is_half))
        if name not in self.floats or (name, is_half) in self.forms:
            return self.forms.get((name, is_half), name)
        if name in self.weights:
            form = self.editor.new_name(name) if other else name
            self.editor.weights[form] = cast(self.weights[name], FLOAT16 if is_half else FLOAT32)
        else:
            form = self.editor.add("Cast", other, to=_type(is_half)) if other else name
        self.forms[name, is_half] = form
        return form


def _type(is_half: bool) -> int:
    return TensorProto.FLOAT16 if is_half else TensorProto.FLOAT
