"""Changes to what a model declares: its inputs, its outputs and its metadata."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from onnx import ValueInfoProto, helper

from nnconvert._errors import NnconvertError, UsageError
from nnconvert._formats.write.onnx import expose
from nnconvert._forward.onnx_model import OnnxModel, temporary_file
from nnconvert._forward.onnx_shapes import follow_shapes
from nnconvert._forward.passes.editor import Editor, reads, set_items
from nnconvert._model.dtype import BY_NAME, DType
from nnconvert._model.graph import Port
from nnconvert._model.random_inputs import random_inputs

Axes = Sequence[int | str | None]


def with_values_as_outputs(model: OnnxModel, values: Sequence[str]) -> OnnxModel:
    """Nothing is dropped. An output that was none before is declared as far as inference, or else a run, can tell."""
    if len(set(values)) < len(values):
        raise UsageError("--take-output names one value twice. Give it once.")
    editor = Editor(model)
    declared = {value.name: value for value in editor.graph.output}
    symbols = {axis for port in model.inputs for axis in port.axes}
    types = editor.types() if set(values) - declared.keys() else {}
    for name in set(values) - declared.keys():
        if name in types and types[name].HasField("shape"):
            sizes = types[name].shape.dim
            axes = [
                d.dim_value if d.HasField("dim_value") else d.dim_param if d.dim_param in symbols else None
                for d in sizes
            ]
            declared[name] = helper.make_tensor_value_info(name, types[name].elem_type, axes)
        else:
            declared[name] = _as_seen(model, name)
    set_items(editor.graph.output, [declared[name] for name in values])
    return editor.finish(prune=False)


def with_input_dtypes(model: OnnxModel, dtypes: Sequence[DType | None]) -> OnnxModel:
    """An input that is to have another dtype is cast first of all."""
    editor = Editor(model)
    for position, (port, dtype) in enumerate(zip(model.inputs, dtypes, strict=True)):
        if dtype and dtype != port.dtype:
            editor.rename({port.name: (inner := editor.new_name(f"{port.name}/cast"))})
            editor.graph.node.insert(0, helper.make_node("Cast", [port.name], [inner], to=port.dtype.onnx))
            editor.graph.input[position].name = port.name
            editor.graph.input[position].type.tensor_type.elem_type = dtype.onnx or 0
    return editor.finish()


def used_inputs(model: OnnxModel) -> list[int]:
    """The positions of the inputs that something reads."""
    graph = Editor(model).graph
    read = {name for node in graph.node for name in reads(node)} | {value.name for value in graph.output}
    return [position for position, port in enumerate(model.inputs) if port.name in read]


def with_inputs(model: OnnxModel, positions: Sequence[int]) -> OnnxModel:
    editor = Editor(replace(model, inputs=[model.inputs[position] for position in positions]))
    set_items(editor.graph.input, [editor.graph.input[position] for position in positions])
    return editor.finish()


def with_axes(model: OnnxModel, inputs: Sequence[Axes], outputs: Sequence[Axes | None]) -> OnnxModel:
    """What was recorded of inner shapes held for the old axes, and is dropped. None leaves an output's rank open."""
    editor = Editor(model)
    for value, axes in zip((*editor.graph.input, *editor.graph.output), (*inputs, *outputs), strict=True):
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, axes))
    for graph in editor.graphs():
        del graph.value_info[:]
    for graph in editor.graphs()[1:]:
        for value in (*graph.input, *graph.output):
            for size in value.type.tensor_type.shape.dim:
                size.Clear()
    return editor.finish()


def with_metadata(model: OnnxModel, metadata: Mapping[str, str]) -> OnnxModel:
    editor = Editor(model)
    helper.set_model_props(editor.proto, {**{e.key: e.value for e in editor.proto.metadata_props}, **metadata})
    return editor.finish()


def predicted_outputs(model: OnnxModel) -> dict[str, Port]:
    """Those whose shapes follow from the shapes of the example inputs alone."""
    with suppress(NnconvertError):
        return {p.name: p for p in follow_shapes(model, [port.shape for port in model.inputs]).graph.outputs}
    return {}


def _as_seen(model: OnnxModel, name: str) -> ValueInfoProto:
    from nnconvert._runtime.session import Session

    with temporary_file(model) as path:
        with path.open("ab") as file:
            file.write(expose([name]))
        (array,) = Session(path, optimise=False).run(random_inputs(model.inputs), [name])
    if not hasattr(array, "dtype") or array.dtype.name not in BY_NAME:
        raise UsageError(f"{name} is no tensor of numbers, so it cannot be an output. Take another value.")
    return helper.make_tensor_value_info(name, BY_NAME[array.dtype.name].onnx or 0, [None] * array.ndim)
