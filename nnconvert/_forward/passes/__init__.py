"""Changes to an ONNX model, each from `OnnxModel` to `OnnxModel`. Importing this loads no onnx package."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from nnconvert._formats.write.onnx import IR_VERSIONS
from nnconvert._forward.forward import Forward, OnnxRequest
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.passes.names import with_names
from nnconvert._forward.passes.outputs import pruned, with_outputs
from nnconvert._model.dtype import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8
from nnconvert._model.graph import Graph
from nnconvert._model.inputs import InputSpec, in_order_of, shapes_in

if TYPE_CHECKING:
    from nnconvert._model.arrays import Array

_SMALL_MODEL_BYTES, _LEAST_SHRINKING = 100_000, 0.9
# Gives the user's samples for a model's inputs, batch by batch, as often as it is called.
Samples = Callable[[OnnxModel], Iterable[Sequence["Array"]]]


class Changed(NamedTuple):
    model: OnnxModel
    original: OnnxModel  # to compare it with: it has the same outputs, and all the inputs that there were
    inputs: list[int]  # the positions among those of the inputs that remain
    passes: list[str]  # by their flags; empty if nothing was to be done


def apply_passes(model: OnnxModel, forward: Forward, request: OnnxRequest, samples: Samples | None = None) -> Changed:
    """Does all that `request` asks and `forward` has left undone."""
    passes: list[str] = []
    original = model
    takes_outputs = forward.leaves_ports_to_passes and request.take_outputs
    if takes_outputs:
        original = with_outputs(model, request.take_outputs)
        model = pruned(original)
        passes.append("take-output")
    if forward.is_onnx and request.dynamic is not None:
        from nnconvert._forward.passes.dynamic import with_dynamic

        freed = with_dynamic(model, request.dynamic, shapes_in(_typed(model, request)))
        # It has compared what it freed, and the original does not take those sizes.
        original = freed if _is_freed(model, freed) else replace(original, inputs=freed.inputs)
        model = freed
        passes.append("dynamic")
    model = _in_opset(model, forward, request, passes)
    model = _noting_waste(model, _in_dtype(model, forward.is_onnx, request, samples, passes), request)
    model = _with_ports(model, forward, request, passes)
    if request.metadata:
        from nnconvert._forward.passes.ports import with_metadata

        model = with_metadata(model, request.metadata)
        passes.append("metadata")
    inputs = list(range(len(model.inputs)))
    if takes_outputs and len(inputs) > 1 and not request.keeps_inputs:
        from nnconvert._forward.passes.ports import used_inputs, with_inputs

        inputs = used_inputs(model)
        model = with_inputs(model, inputs)
    return Changed(model, original, inputs, passes)


def _typed(model: OnnxModel, request: OnnxRequest) -> list[InputSpec]:
    return in_order_of([port.name for port in model.inputs], request.inputs or ())


def _is_freed(before: OnnxModel, after: OnnxModel) -> bool:
    pairs = zip(before.inputs, after.inputs, strict=True)
    return any(isinstance(a, int) and a != b for old, new in pairs for a, b in zip(old.axes, new.axes, strict=True))


def _in_opset(model: OnnxModel, forward: Forward, request: OnnxRequest, passes: list[str]) -> OnnxModel:
    """Simplifying comes first, since an old opset needs constants where a new one takes computed values."""
    if request.simplify:
        from nnconvert._forward.passes.simplify import simplified

        model = simplified(model)
        passes.append("simplify")
    if request.opset not in (None, model.opset) or (forward.is_onnx and request.opset in IR_VERSIONS):
        from nnconvert._forward.passes.opset import to_opset

        is_other = request.opset != model.opset
        model = to_opset(model, request.opset or model.opset)
        model = simplified(model) if request.simplify and is_other else model
        passes.append("opset")
    return model


def _in_dtype(
    model: OnnxModel, is_onnx: bool, request: OnnxRequest, samples: Samples | None, passes: list[str]
) -> OnnxModel:
    if request.dtype is None:
        return model
    dtypes = {tensor.dtype for tensor in model.weights.values()} | {port.dtype for port in model.inputs}
    floats = dtypes & {FLOAT16, BFLOAT16, FLOAT32, FLOAT64}
    if is_onnx and floats - {FLOAT32} and (floats != {request.dtype} or request.keep_io_types):
        from nnconvert._forward.passes.float16 import to_float32

        model = to_float32(model)
        passes += ["f32"] if request.dtype == FLOAT32 else []
    if request.dtype == FLOAT16 and (floats != {FLOAT16} or request.keep_io_types):
        from nnconvert._forward.passes.float16 import to_float16

        model = to_float16(model, samples(model) if samples else (), request.keep_io_types)
        passes.append("f16")
    if request.dtype == INT8:
        from nnconvert._forward.passes.int8 import to_int8

        model = to_int8(model, samples(model) if samples and request.calibrate else None, request.opset is None)
        passes.append("int8")
    return model


def _noting_waste(before: OnnxModel, after: OnnxModel, request: OnnxRequest) -> OnnxModel:
    if request.dtype not in (FLOAT16, INT8):
        return after
    size, new_size = _stored_bytes(before), _stored_bytes(after)
    if size < _SMALL_MODEL_BYTES or new_size < _LEAST_SHRINKING * size:
        return after
    note = f"{request.dtype} saves next to nothing: the weights are narrow already, do not fit it, or lie in branches."
    return replace(after, notes=[*after.notes, note])


def _stored_bytes(model: OnnxModel) -> int:
    structure = 0 if isinstance(model.structure, Graph) else model.structure.ByteSize()
    return structure + sum(tensor.nbytes for tensor in model.weights.values())


def _with_ports(model: OnnxModel, forward: Forward, request: OnnxRequest, passes: list[str]) -> OnnxModel:
    """With the names and dtypes that were typed."""
    typed = _typed(model, request)
    are_all = len(typed) == len(model.inputs)  # a route that takes fewer has given them their dtypes itself
    if are_all and any(spec.dtype not in (None, port.dtype) for spec, port in zip(typed, model.inputs, strict=True)):
        from nnconvert._forward.passes.ports import with_input_dtypes

        model = with_input_dtypes(model, [spec.dtype for spec in typed])
        passes.append("input-shape")
    if not forward.leaves_ports_to_passes:
        return model
    named = with_names(model, [spec.name for spec in typed], request.output_names)
    passes += [] if named is model else ["names"]
    return named
