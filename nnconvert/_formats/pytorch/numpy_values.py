"""Pickled numpy arrays as Tensors, and its scalars as plain numbers. Those of other types stay Records."""

import operator
import struct
from collections.abc import Callable
from typing import Any

from nnconvert._formats.parsing.numpy_types import array_dtype, array_tensor
from nnconvert._model.dtype import BY_NAME, STRUCT_CODES, DType
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.storage import FileStorage, MemoryStorage, Storage
from nnconvert._model.tensor import Tensor

_PACKAGES = ("numpy.core", "numpy._core")
RECONSTRUCT = {GlobalName(f"{package}.multiarray", "_reconstruct") for package in _PACKAGES}
FROM_BUFFER = {GlobalName(f"{package}.numeric", "_frombuffer") for package in _PACKAGES}


def element_type(description: object) -> DType | None:
    if not isinstance(description, Record) or description.maker != ("numpy", "dtype"):
        return None
    code = description.args[0]
    if isinstance(code, GlobalName) and code.module.startswith("ml_dtypes"):
        return BY_NAME.get(code.name)
    return array_dtype(code)


def as_storage(data: object) -> Storage:
    if isinstance(data, FileStorage):
        return data
    if not isinstance(data, bytes | bytearray):
        raise TypeError("an array's data is a byte string")
    return MemoryStorage(data)


def array(data: object, description: Record, shape: Any, is_fortran: bool) -> Tensor | None:
    dtype = element_type(description)
    if dtype is None:
        return None
    big_endian = description.state[1] == ">"
    return array_tensor(dtype, tuple(shape), as_storage(data), is_fortran=is_fortran, big_endian=big_endian)


def _from_buffer(data: object, description: Record, shape: Any, order: str, axes: Any = None) -> Tensor | None:
    tensor = array(data, description, shape, order == "F")
    if tensor is None or axes is None:
        return tensor
    if sorted(map(operator.index, axes)) != list(range(len(tensor.shape))):
        raise ValueError("each axis once")
    return tensor.permute(axes)


def _scalar(description: Record, data: Any = None) -> object:
    dtype = element_type(description)
    if dtype is None or dtype.name not in STRUCT_CODES:
        is_text = isinstance(code := description.args[0], str) and code.startswith("U")
        return data[:4096].decode("utf-32-le", "replace").rstrip("\0") if is_text and isinstance(data, bytes) else None
    raw = data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data
    parts = struct.unpack((">" if description.state[1] == ">" else "<") + STRUCT_CODES[dtype.name], raw)
    return complex(*parts) if dtype.kind == "complex" else parts[0]


CALLS: dict[GlobalName, Callable[..., Any]] = {
    GlobalName(f"{package}.multiarray", "scalar"): _scalar for package in _PACKAGES
}
CALLS |= dict.fromkeys(FROM_BUFFER, _from_buffer)
