"""Tensors as numpy arrays and back. Importing this costs numpy, so light commands must not."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnconvert._errors import UnsupportedError
from nnconvert._model.dtype import BY_NAME, DType
from nnconvert._model.storage import MemoryStorage
from nnconvert._model.tensor import Shape, Tensor

Array = NDArray[Any]


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """For a quantized type, that of the stored integers."""
    if dtype.kind == "packed":
        raise UnsupportedError(f"{dtype} is a packed (quantized) type that nnconvert lists but cannot decode")
    if dtype.name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, dtype.name)
        return np.dtype(scalar)
    return np.dtype(dtype.name.removeprefix("q"))


def to_array(tensor: Tensor) -> Array:
    """Reads the whole tensor into a writable array."""
    return np.frombuffer(tensor.read(), numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def array_chunks(tensor: Tensor) -> Iterator[Array]:
    """The values in C order, as flat read-only pieces of no fixed length."""
    dtype = numpy_dtype(tensor.dtype)
    return (np.frombuffer(chunk, dtype) for chunk in tensor.chunks())


def byte_blocks(tensor: Tensor, length: int) -> Iterator[Array]:
    """The stored bytes in pieces of `length`; only the last may be shorter."""
    waiting: list[Array] = []
    missing = length
    for chunk in tensor.chunks():
        data = np.frombuffer(chunk, np.uint8)
        while len(data) >= missing:
            yield np.concatenate([*waiting, data[:missing]]) if waiting else data[:missing]
            data, waiting, missing = data[missing:], [], length
        if len(data):
            waiting.append(data)
            missing -= len(data)
    if waiting:
        yield np.concatenate(waiting)


def array_blocks(tensor: Tensor, length: int) -> Iterator[Array]:
    """The values in C order, as flat read-only pieces of `length`; only the last may be shorter."""
    dtype = numpy_dtype(tensor.dtype)
    return (block.view(dtype) for block in byte_blocks(tensor, length * dtype.itemsize))


def from_array(array: Array) -> Tensor:
    return Tensor(BY_NAME[array.dtype.name], array.shape, MemoryStorage(array_bytes(array)))


def computed_tensor(dtype: DType, shape: Shape, produce: Callable[[], Iterable[Array]]) -> Tensor:
    """A tensor made, when it is read, of the arrays that `produce` yields, one after another."""
    return Tensor.computed(
        dtype, shape, lambda: (array_bytes(array.astype(numpy_dtype(dtype), copy=False)) for array in produce())
    )


def array_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
