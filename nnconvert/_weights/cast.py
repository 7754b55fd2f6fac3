"""`--dtype`, as a transform."""

from collections.abc import Hashable
from functools import partial

from nnconvert._model.cast import cast
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import DType
from nnconvert._model.tensor import Tensor
from nnconvert._weights.overflows import Overflows


def cast_weights(checkpoint: Checkpoint, dtype: DType, overflows: Overflows) -> Checkpoint:
    """The checkpoint with its real numbers in `dtype`. `overflows` fills as the values are read."""
    results: dict[Hashable, Tensor] = {}  # by place, so that ties survive
    for name, tensor in checkpoint.tensors.items():
        is_real = tensor.storage is not None and (tensor.dtype.kind == "float" or tensor.is_quantized)
        results.setdefault(tensor.place, cast(tensor, dtype, partial(overflows.add, name)) if is_real else tensor)
    return checkpoint.with_tensors({name: results[tensor.place] for name, tensor in checkpoint.tensors.items()})
