"""Chooses how a model becomes ONNX: repacked, built from its stored layers, or exported by torch."""

from collections.abc import Sequence

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._formats.write.onnx import ir_version
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.needs_code import signpost
from nnconvert._forward.onnx_model import Draft, from_layers, from_onnx
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import FLOAT32, DType
from nnconvert._model.tensor import Shape

_DEFAULT_OPSET = 20


def draft_for(
    checkpoint: Checkpoint,
    code: ModelCode,
    shapes: Sequence[Shape] | None,
    usage: str,
    opset: int | None = None,
    dtype: DType | None = None,
) -> Draft:
    """The stored layers come first: a file's code runs only where it is both trusted and needed.

    `usage` is the command that a refusal should suggest.
    """
    if any(size < 1 for shape in shapes or () for size in shape):
        raise UsageError(
            "--input-shape takes sizes from 1 up. Give a real batch size, such as 1: the batch stays dynamic."
        )
    if is_repacked(checkpoint, code):
        return _repacked(checkpoint, shapes, opset, dtype)
    opset, dtype = _DEFAULT_OPSET if opset is None else opset, dtype or FLOAT32
    ir_version(opset)  # refuses an unknown opset before any long work
    if code.model is None:
        try:
            return from_layers(checkpoint, shapes, opset, dtype)
        except UnsupportedError as error:
            if not code.trust_code or checkpoint.module.framework not in ("pytorch", "torchscript"):
                raise signpost(checkpoint, error, usage) if isinstance(error, NeedsCodeError) else error from None
    from nnconvert._forward.from_code import from_code

    return from_code(checkpoint, code, shapes, opset, dtype)


def is_repacked(checkpoint: Checkpoint, code: ModelCode) -> bool:
    return checkpoint.format == "onnx" and code.model is None


def _repacked(checkpoint: Checkpoint, shapes: Sequence[Shape] | None, opset: int | None, dtype: DType | None) -> Draft:
    draft = from_onnx(checkpoint, shapes)
    changes = {
        "--opset": opset not in (None, draft.opset),
        "--dtype": dtype and any(t.dtype.kind == "float" and t.dtype != dtype for t in checkpoint.tensors.values()),
        "--module": checkpoint.part,
    }
    for option, is_asked in changes.items():
        if is_asked:
            raise UnsupportedError(
                f"an ONNX model is repacked as it is, here in opset {draft.opset}. Leave out {option}."
            )
    return draft
