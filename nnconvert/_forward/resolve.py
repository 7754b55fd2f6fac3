"""The one place that chooses how a model computes: by its stored layers, as an ONNX graph, by config or by code."""

from collections.abc import Sequence

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._forward.forward import Forward
from nnconvert._forward.from_layers import StoredLayers
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.named import architecture_to_build, kv_cache_error
from nnconvert._forward.needs_code import command_for, is_loadable_by_torch, needs_code_error
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._frontends.lower import check_supported
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.inputs import InputSpec, shapes_in
from nnconvert._progress import Progress


def resolve(
    checkpoint: Checkpoint,
    code: ModelCode,
    usage: str,
    inputs: Sequence[InputSpec] | None = None,
    progress: Progress | None = None,
) -> Forward:
    """The stored layers come first: a file's code runs only where it is both trusted and needed.

    `usage` is the command that a refusal should suggest, with {} for the file.
    """
    if any(size < 1 for spec in inputs or () for size in spec.shape):
        raise UsageError(
            "--input-shape takes sizes from 1 up. Give a real batch size, such as 1: the batch stays dynamic."
        )
    if not code.names_code and (named := architecture_to_build(checkpoint)):
        from nnconvert._forward.library_forward import library_forward

        return library_forward(checkpoint, named, code, inputs)
    if code.kv_cache:
        raise kv_cache_error()
    if not code.names_code and (stored := _stored_forward(checkpoint, code, usage, inputs)):
        if code.method not in (None, "forward"):
            raise UsageError("--method names a method of the model's class. Give that with --code or --model.")
        return stored
    from nnconvert._forward.from_code import CodeForward
    from nnconvert._forward.user_model import user_model

    given = user_model(checkpoint, code, inputs, command_for(checkpoint, usage), progress)
    return CodeForward(checkpoint, given, code)


def _stored_forward(
    checkpoint: Checkpoint, code: ModelCode, usage: str, inputs: Sequence[InputSpec] | None
) -> Forward | None:
    """None where torch is to load the file."""
    if checkpoint.format == "onnx":
        from nnconvert._forward.from_onnx import OnnxFile

        return OnnxFile(checkpoint)
    may_load = code.trust_code and is_loadable_by_torch(checkpoint)
    try:
        check_supported(checkpoint.module)
        if may_load:  # a layer's settings may be refused too
            lower_with_guess(checkpoint, shapes_in(inputs))
    except UnsupportedError as error:
        if may_load:
            return None
        raise needs_code_error(checkpoint, error, usage) if isinstance(error, NeedsCodeError) else error from None
    return StoredLayers(checkpoint)
