"""ONNX through torch's own exporters, for a forward pass that is code."""

import io
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

from nnconvert._errors import UnsupportedError
from nnconvert._runtime.examples import Examples, batched, with_larger_batch
from nnconvert._runtime.foreign_code import CodeError, guarded
from nnconvert._runtime.trace import flatten, watching

_ADVICE = "torch cannot express this forward pass in ONNX. Try another --opset, or a part with --module."


class Exported(NamedTuple):
    proto: onnx.ModelProto
    layers: dict[str, tuple[str, ...]]  # the values that each layer gives; empty where the code has no layers


def export_module(model: nn.Module, examples: Examples, opset: int, half: bool) -> Exported:
    """The batch is dynamic if the code allows it; all other sizes are fixed."""
    inputs = examples.tensors
    with _quiet():
        if examples.has_free_batch:
            with suppress(CodeError):  # the tracers would take a size of 1 for a constant
                built, counts = _traced(model, with_larger_batch(inputs), batched(inputs), opset)
                if not isinstance(_first_axis(built.graph), int):
                    _name_batch(built.graph, built.graph.inputs)
                    return _finish(built, counts, opset, half)
        return _finish(*_traced(model, inputs, [False] * len(inputs), opset), opset, half)


def export_program(program: torch.export.ExportedProgram, opset: int, half: bool) -> Exported:
    """Keeps the sizes fixed or dynamic, as they were saved."""
    with _quiet():
        built = _convert(program, (), opset)
        _name_batch(built.graph, built.graph.inputs[:1])
        return _finish(built, {}, opset, half)


class _Tapped(nn.Module):
    """Returns the model's outputs and then each layer's, which tells us the layers' values in the ONNX graph."""

    def __init__(self, model: nn.Module, report: Callable[[dict[str, int]], None]) -> None:
        """`report` is told how many tensors each layer gave. The tracer would undo a change of an attribute."""
        super().__init__()
        self.model, self.training = model, False
        self._report = report
        self._leaves = {name for name, module in model.named_modules() if _is_layer(name, module)}

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        taps: dict[str, list[torch.Tensor]] = {}

        def keep(name: str, output: Any) -> None:
            taps[name] = [tensor.clone() for tensor in flatten(output)]  # the next layer may work in place

        with watching(self.model, self._leaves, keep):
            outputs = flatten(self.model(*(tensor.clone() for tensor in inputs)))
        self._report({name: len(tensors) for name, tensors in taps.items()})
        return outputs + [tensor for tensors in taps.values() for tensor in tensors]


def _is_layer(name: str, module: nn.Module) -> bool:
    """Some children only hold or compute their parent's weights."""
    if isinstance(module, torch.jit.ScriptModule) or "parametrizations" in name.split("."):
        return False
    return isinstance(module, nn.MultiheadAttention) or dict(module.named_children()).keys() <= {"parametrizations"}


def _traced(
    model: nn.Module, inputs: Sequence[torch.Tensor], free: Sequence[bool], opset: int
) -> tuple[onnx_ir.Model, dict[str, int]]:
    """`free` says whose first axis may vary. Also returns how many of the last outputs belong to each layer."""
    counts: dict[str, int] = {}
    if isinstance(model, torch.jit.ScriptModule):
        built = _from_script(model, tuple(inputs), free, opset)
    else:
        axes = tuple({0: torch.export.Dim.AUTO} if is_free else None for is_free in free)
        built = _convert(_Tapped(model, counts.update), tuple(inputs), opset, dynamic_shapes=(axes,))
    for value, example, is_free in zip(built.graph.inputs, inputs, free, strict=True):
        batch = list(value.shape or ())[: int(is_free)]
        value.shape = onnx_ir.Shape([*batch, *example.shape[len(batch) :]])
    return built, counts


def _convert(model: Any, inputs: tuple[torch.Tensor, ...], opset: int, **options: Any) -> onnx_ir.Model:
    with guarded("exporting with torch", _ADVICE):
        program = torch.onnx.export(model, inputs, opset_version=opset, verbose=False, **options)
    assert program and program.exported_program  # only the older exporter returns nothing
    # Code such as `len(x)` bakes a size in, and torch still declares it dynamic.
    ranges = program.exported_program.range_constraints
    baked = {str(symbol): int(sizes.lower) for symbol, sizes in ranges.items() if sizes.lower == sizes.upper}
    for value in program.model.graph.inputs:
        value.shape = onnx_ir.Shape([baked.get(str(axis), axis) for axis in value.shape or ()])
    return program.model


def _from_script(model: nn.Module, inputs: tuple[torch.Tensor, ...], free: Sequence[bool], opset: int) -> onnx_ir.Model:
    """The older exporter takes TorchScript as it is. The newer one has more, such as uneven adaptive pools."""
    from torch._export.converter import TS2EPConverter

    names = [f"input{i}" for i in range(len(inputs))]
    axes = {name: {0: "batch"} for name, is_free in zip(names, free, strict=True) if is_free}
    try:
        with guarded("exporting with torch"), tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model.onnx"))
            torch.onnx.export(
                model, inputs, path, input_names=names, dynamic_axes=axes, opset_version=opset, dynamo=False
            )
            onnx.checker.check_model(path, full_check=True)
            return onnx_ir.from_proto(onnx.load(path))
    except CodeError:
        with guarded("exporting with torch", _ADVICE):
            program = TS2EPConverter(model, inputs).convert()  # type: ignore[arg-type]
        return _convert(program, (), opset)


def _finish(model: onnx_ir.Model, counts: dict[str, int], opset: int, half: bool) -> Exported:
    graph = model.graph
    if model.opset_imports[""] != opset:  # torch only logs this
        raise UnsupportedError(
            f"torch cannot write this model in opset {opset}. Try --opset {model.opset_imports['']}."
        )
    taps = {
        name: [_original(graph.outputs.pop()) for _ in range(count)][::-1] for name, count in reversed(counts.items())
    }
    RemoveUnusedNodesPass()(model)
    _name_ports(graph)
    for node in graph:
        if node.attributes.get_int("ceil_mode"):
            _drop_outside_windows(node)
    computed = {value for node in graph for value in node.outputs}
    layers = {name: tuple(str(v.name) for v in taps[name]) for name in counts if computed.issuperset(taps[name])}
    proto = onnx_ir.serde.serialize_model(model)
    return Exported(_in_float16(proto) if half else proto, layers)


def _original(value: onnx_ir.Value) -> onnx_ir.Value:
    """A value that is returned twice is copied for its second place."""
    node = value.producer()
    return _original(node.inputs[0]) if node and node.op_type == "Identity" and node.inputs[0] else value


def _drop_outside_windows(pool: onnx_ir.Node) -> None:
    """Before opset 22, ONNX's ceil_mode counts a last window that torch drops, so its checker rejects the shapes."""
    sizes, counts = (value.shape[2:] if value and value.shape else () for value in (pool.inputs[0], pool.outputs[0]))
    kernel, strides, pads = (pool.attributes.get_ints(name, ()) for name in ("kernel_shape", "strides", "pads"))
    dilations = pool.attributes.get_ints("dilations", [1] * len(kernel))
    overhangs = [
        (count - 1) * stride + (cells - 1) * dilation + 1 - size - before
        for size, count, cells, stride, dilation, before in zip(
            sizes, counts, kernel, strides, dilations, pads, strict=False
        )
        if isinstance(size, int) and isinstance(count, int)
    ]
    if len(overhangs) == len(kernel):
        ends = list(zip(pads[len(kernel) :], overhangs, strict=True))
        pool.attributes.add(onnx_ir.AttrInt64s("pads", [*pads[: len(kernel)], *(max(min(end), 0) for end in ends)]))
        pool.attributes.add(onnx_ir.AttrInt64("ceil_mode", int(any(needed > stated for stated, needed in ends))))


def _name_ports(graph: onnx_ir.Graph) -> None:
    """Names them as in a direct export: input0.. and output0.."""
    for position, value in enumerate(graph.inputs):
        value.name = f"input{position}"
    for position, value in enumerate(graph.outputs):
        value.name = f"output{position}"


def _name_batch(graph: onnx_ir.Graph, inputs: Sequence[onnx_ir.Value]) -> None:
    """Each first axis of `inputs` that varies. torch gives a mask's another name than that of its tokens."""
    names = {str(value.shape[0]) for value in inputs if value.shape and not isinstance(value.shape[0], int)}
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = onnx_ir.Shape(["batch" if str(axis) in names else axis for axis in value.shape])


def _first_axis(graph: onnx_ir.Graph) -> int | onnx_ir.SymbolicDim:
    return next((value.shape[0] for value in graph.inputs[:1] if value.shape), 1)


def _in_float16(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Converting the graph, not the module, leaves the float32 model to compare with."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with guarded("converting to float16", "Leave out --dtype."):
        model = onnx_ir.from_proto(convert_float_to_float16(proto))
        model.graph.sort()  # it appends its casts at the end
    return onnx_ir.serde.serialize_model(model)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters talk through logging, through print, and from C++ straight to the descriptors."""
    sys.stdout.flush()
    sys.stderr.flush()
    level, saved = logging.root.manager.disable, {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    logging.disable()
    try:
        with Path(os.devnull).open("wb") as nowhere, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            for descriptor in saved:
                os.dup2(nowhere.fileno(), descriptor)
            yield
    finally:
        logging.disable(level)
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
