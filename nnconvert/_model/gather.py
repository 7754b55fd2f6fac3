"""Turns strided and big-endian views into plain bytes. Memory is bounded by the span of one view."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnconvert._model.source import CHUNK_BYTES
from nnconvert._model.storage import Bytes, FileStorage

if TYPE_CHECKING:
    from nnconvert._model.tensor import Tensor

# Values are only moved, so any type of the right width will do.
_CARRIERS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}


def gather(tensor: "Tensor") -> Iterator[Bytes]:
    if tensor.big_endian:
        is_pair = tensor.dtype.name.startswith("complex")
        width = tensor.dtype.itemsize // 2 if is_pair else tensor.dtype.itemsize
        for chunk in replace(tensor, big_endian=False).chunks():
            yield np.frombuffer(chunk, _CARRIERS[width]).byteswap().tobytes()
    elif _has_separate_rows(tensor):
        yield from _by_rows(tensor)
    else:
        stored = replace(tensor, shape=(tensor.span,), strides=None).read()
        carrier = _CARRIERS[tensor.dtype.itemsize]
        yield from _in_c_order(np.ndarray(tensor.shape, carrier, stored, strides=tensor.byte_strides))


def _has_separate_rows(tensor: "Tensor") -> bool:
    """True for a slice of a large stored tensor, which can be read a few rows at a time."""
    rows, stride = tensor.shape[0], tensor.element_strides[0]
    is_large = tensor.span * tensor.dtype.itemsize > 8 * CHUNK_BYTES
    return is_large and isinstance(tensor.storage, FileStorage) and (rows == 1 or tensor.span <= rows * stride)


def _by_rows(tensor: "Tensor") -> Iterator[Bytes]:
    (rows, *rest), strides = tensor.shape, tensor.element_strides
    step = CHUNK_BYTES // (strides[0] * tensor.dtype.itemsize) if rows > 1 else 0
    for row in range(0, rows, step or 1):
        offset = tensor.offset + row * strides[0]
        if step:
            yield from replace(tensor, shape=(min(step, rows - row), *rest), offset=offset).chunks()
        else:
            yield from replace(tensor, shape=tuple(rest), strides=strides[1:], offset=offset).chunks()


def _in_c_order(view: NDArray[Any]) -> Iterator[Bytes]:
    if view.nbytes <= CHUNK_BYTES:
        yield view.tobytes()
    elif step := CHUNK_BYTES // (view.nbytes // len(view)):
        yield from (view[row : row + step].tobytes() for row in range(0, len(view), step))
    else:
        for part in view:
            yield from _in_c_order(part)
