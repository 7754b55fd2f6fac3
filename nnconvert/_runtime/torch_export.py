"""ONNX through torch's own exporters, for a forward pass that is code."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from nnconvert._errors import UnsupportedError
from nnconvert._runtime.call import Call, flatten, watching
from nnconvert._runtime.detector_resize import exact_resizing
from nnconvert._runtime.dynamic_axes import Place
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.quiet import quiet
from nnconvert._runtime.trusted import FlatProgram


class Capture(NamedTuple):
    """A graph as an exporter left it."""

    model: onnx_ir.Model
    taps: dict[str, int]  # how many of the last outputs belong to each layer
    bounds: dict[Place, tuple[int, int | None]]  # the sizes for which it vouches, where it says
    has_no_counts: bool = False  # it is known that no size follows from values, as the number of boxes does


Exporter = Callable[[Call, Sequence[torch.Tensor], Sequence[Place], int], Capture]


def exporters_for(module: nn.Module, *, keeps_saved_axes: bool, may_trace: bool) -> list[Exporter]:
    """The most reliable first. Tracing freezes what Python does with a tensor's values, so it is not always allowed."""
    if isinstance(module, torch.jit.ScriptModule):
        return [_by_tracing, _from_script]
    if isinstance(module, FlatProgram):
        return [_from_program] if module.was_float32 and keeps_saved_axes else [by_torch_export]
    return [by_torch_export, _by_tracing] if may_trace else [by_torch_export]


def capture(
    exporter: Exporter, call: Call, inputs: Sequence[torch.Tensor], free: Sequence[Place], opset: int
) -> Capture:
    """The graph of a copy of the model that has never run. `free` are the axes that should vary."""
    call = call.fresh()
    with quiet(), guarded("exporting with torch"), torch.no_grad():
        found = exporter(call, inputs, free, opset)
    if found.model.opset_imports[""] != opset:  # torch only logs this
        raise UnsupportedError(
            f"torch cannot write this model in opset {opset}. Try --opset {found.model.opset_imports['']}."
        )
    return found


class _Flat(nn.Module):
    """Returns the outputs and then those of `layers`, which tells us the layers' values in the ONNX graph."""

    def __init__(self, call: Call, layers: set[str], report: Callable[[dict[str, int]], None]) -> None:
        """`report` is told how many tensors each layer gave. The tracer would undo a change of an attribute."""
        super().__init__()
        self.model, self.training = call.module, False
        self._call, self._layers, self._report = call, layers, report

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        taps: dict[str, list[torch.Tensor]] = {}

        def keep(name: str, output: Any) -> None:
            if isinstance(output, tuple) and output and isinstance(output[0], PackedSequence):
                output = pad_packed_sequence(output[0])[0]
            taps[name] = [tensor.clone() for tensor in flatten(output)]  # the next layer may work in place

        with watching(self.model, self._layers, keep):
            outputs = replace(self._call, module=self.model)(*(tensor.clone() for tensor in inputs))
        self._report({name: len(tensors) for name, tensors in taps.items()})
        return (*outputs.values(), *(tensor for tensors in taps.values() for tensor in tensors))


def _is_layer(name: str, module: nn.Module) -> bool:
    """Some children only hold or compute their parent's weights."""
    if isinstance(module, torch.jit.ScriptModule) or "parametrizations" in name.split("."):
        return False
    if "experts" in name.split(".")[:-1]:  # they get their tokens sorted, and equal keys come in any order
        return False
    return isinstance(module, nn.MultiheadAttention) or dict(module.named_children()).keys() <= {"parametrizations"}


def with_taps(call: Call) -> tuple[nn.Module, dict[str, int]]:
    """A module that also returns what each layer gives, and the `taps` of a Capture, which its run fills."""
    taps: dict[str, int] = {}
    modules = [] if isinstance(call.module, FlatProgram) else call.module.named_modules()
    return _Flat(call, {name for name, module in modules if _is_layer(name, module)}, taps.update), taps


def dynamic_shapes(inputs: Sequence[torch.Tensor], free: Sequence[Place]) -> tuple[dict[int, Any] | None, ...]:
    return tuple({axis: torch.export.Dim.AUTO for n, axis in free if n == at} or None for at in range(len(inputs)))


def size_bounds(model: onnx_ir.Model, program: torch.export.ExportedProgram) -> dict[Place, tuple[int, int | None]]:
    ranges = {str(symbol): sizes for symbol, sizes in program.range_constraints.items()}
    return {
        (position, axis): (int(sizes.lower), int(sizes.upper) if sizes.upper.is_Integer else None)
        for position, value in enumerate(model.graph.inputs)
        for axis, symbol in enumerate(value.shape or ())
        if (sizes := ranges.get(str(symbol)))
    }


def by_torch_export(call: Call, inputs: Sequence[torch.Tensor], free: Sequence[Place], opset: int) -> Capture:
    module, taps = with_taps(call)
    return _convert(module, tuple(inputs), opset, dynamic_shapes=(dynamic_shapes(inputs, free),))._replace(taps=taps)


def _from_program(call: Call, inputs: Sequence[torch.Tensor], free: Sequence[Place], opset: int) -> Capture:
    return _convert(call.module.program, (), opset)


def _from_script(call: Call, inputs: Sequence[torch.Tensor], free: Sequence[Place], opset: int) -> Capture:
    """The newer exporter has more operators, such as uneven adaptive pools."""
    from torch._export.converter import TS2EPConverter

    return _convert(TS2EPConverter(_as_script(call, inputs), tuple(inputs)).convert(), (), opset)


def _by_tracing(call: Call, inputs: Sequence[torch.Tensor], free: Sequence[Place], opset: int) -> Capture:
    is_script = isinstance(call.module, torch.jit.ScriptModule)
    # The tracer crashes on a packed sequence that is not padded again, as when only the last state is used.
    recurrent = {name for name, part in call.module.named_modules() if isinstance(part, nn.RNNBase)}
    taps: dict[str, int] = {}
    module = _as_script(call, inputs) if is_script else _Flat(call, recurrent, taps.update)
    # A script may lack an input because it took that as a number.
    model = traced(module, inputs, free, opset, keeps_unused=not is_script)
    for _ in range(sum(taps.values())):
        model.graph.outputs.pop()
    return Capture(model, {}, {})


def traced(
    module: Any, inputs: Sequence[torch.Tensor], free: Sequence[Place], opset: int, *, keeps_unused: bool = False
) -> onnx_ir.Model:
    names = [f"input{position}" for position in range(len(inputs))]
    axes = {name: {axis: f"{name}_{axis}" for n, axis in free if n == at} for at, name in enumerate(names)}
    with tempfile.TemporaryDirectory() as folder, exact_resizing():
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(
            module, tuple(inputs), path, input_names=names, dynamic_axes=axes, opset_version=opset, dynamo=False
        )
        onnx.checker.check_model(path, full_check=True)
        model = onnx_ir.from_proto(onnx.load(path))
    if keeps_unused:
        _restore_unused(model.graph, names, inputs, axes)
    if len(model.graph.inputs) != len(inputs):
        raise UnsupportedError("the model does not use one of its inputs as a tensor. Leave out that --input-shape.")
    return model


def _restore_unused(
    graph: onnx_ir.Graph, names: Sequence[str], inputs: Sequence[torch.Tensor], axes: Mapping[str, Mapping[int, str]]
) -> None:
    """The tracer drops an input that no output needs, although `forward` may require it."""
    kept = {value.name for value in graph.inputs}
    for position, (name, tensor) in enumerate(zip(names, inputs, strict=True)):
        if name not in kept:
            shape = onnx_ir.Shape([axes[name].get(axis, size) for axis, size in enumerate(tensor.shape)])
            dtype = onnx_ir.DataType.from_numpy(tensor.numpy().dtype)
            graph.inputs.insert(position, onnx_ir.Value(name=name, shape=shape, type=onnx_ir.TensorType(dtype)))


def _as_script(call: Call, inputs: Sequence[torch.Tensor]) -> Any:
    """A trace around a script keeps its branches and loops."""
    if call == Call(call.module):
        return call.module
    return torch.jit.trace(_Flat(call, set(), lambda _: None), tuple(inputs), check_trace=False)  # type: ignore[no-untyped-call]


def _convert(model: Any, inputs: tuple[torch.Tensor, ...], opset: int, **options: Any) -> Capture:
    program = torch.onnx.export(model, inputs, opset_version=opset, verbose=False, **options)
    assert program and program.exported_program  # only the older exporter returns nothing
    return Capture(program.model, {}, size_bounds(program.model, program.exported_program))
