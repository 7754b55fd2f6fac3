"""Arrays as numpy describes them in .npy headers and in pickles, read without numpy."""

import math
import re

from nnconvert._model.dtype import BY_NAME, DType
from nnconvert._model.storage import Storage
from nnconvert._model.tensor import Shape, Tensor

_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


def array_dtype(code: object) -> DType | None:
    """The dtype of a code such as '<f4'; None for text, objects, dates and records."""
    found = re.fullmatch(r"[<>|=]?([bfiuc])(\d\d?)", code) if isinstance(code, str) else None
    if not found:
        return None
    return BY_NAME.get("bool" if found[1] == "b" else f"{_KINDS[found[1]]}{8 * int(found[2])}")


def array_tensor(
    dtype: DType, shape: Shape, storage: Storage, *, offset: int = 0, is_fortran: bool, big_endian: bool
) -> Tensor:
    tensor = Tensor(dtype, shape, storage, offset, big_endian=big_endian)  # checks the shape before it is multiplied
    if not is_fortran:
        return tensor
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape)))
    return Tensor(dtype, shape, storage, offset, strides, big_endian=big_endian)
