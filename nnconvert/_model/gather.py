"""Turns strided and big-endian views into plain bytes. Memory is bounded by the size of one storage."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from nnconvert._model.source import CHUNK_BYTES
from nnconvert._model.storage import Bytes, FileStorage, MemoryStorage, Storage

if TYPE_CHECKING:
    from nnconvert._model.tensor import Tensor

# Values are only moved, so any type of the right width will do.
_CARRIERS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}
_SCATTERED = 3  # a view whose span has so many more elements than itself, as a few columns have
_GAP_BYTES = 1 << 14  # skipping less than this saves less than one more read costs
_LARGEST_KEPT_BYTES = 32 << 20
# The storage of the latest scattered view, and from its second such view on, its bytes.
_latest: WeakKeyDictionary[Storage, bytearray | None] = WeakKeyDictionary()


def gather(tensor: "Tensor") -> Iterator[Bytes]:
    if tensor.big_endian:
        is_pair = tensor.dtype.name.startswith("complex")
        width = tensor.dtype.itemsize // 2 if is_pair else tensor.dtype.itemsize
        for chunk in replace(tensor, big_endian=False).chunks():
            yield np.frombuffer(chunk, _CARRIERS[width]).byteswap().tobytes()
    elif tensor.span > _SCATTERED * tensor.numel and (view := _scattered_view(tensor)) is not None:
        yield from _in_c_order(view)
    elif _has_separate_rows(tensor):
        yield from _by_rows(tensor)
    else:
        stored = replace(tensor, shape=(tensor.span,), strides=None).read()
        carrier = _CARRIERS[tensor.dtype.itemsize]
        yield from _in_c_order(np.ndarray(tensor.shape, carrier, stored, strides=tensor.byte_strides))


def _scattered_view(tensor: "Tensor") -> NDArray[Any] | None:
    """Its values, if they can be had without its whole span, which many such views would read again and again."""
    storage = tensor.storage
    assert storage is not None
    is_seekable = isinstance(storage, FileStorage) and not storage.source.is_remote
    if is_seekable and storage.nbytes > _LARGEST_KEPT_BYTES:
        return _by_runs(tensor)
    data = storage.data if isinstance(storage, MemoryStorage) else _kept_bytes(storage)
    if data is None:
        return None
    size = tensor.dtype.itemsize
    return np.ndarray(tensor.shape, _CARRIERS[size], data, tensor.offset * size, tensor.byte_strides)


def _kept_bytes(storage: Storage) -> bytearray | None:
    if storage not in _latest:
        _latest.clear()
        _latest[storage] = None
        return None
    data = _latest.get(storage)
    if data is None:
        data = bytearray()
        for chunk in storage.chunks(0, storage.nbytes):
            data += chunk
        _latest[storage] = data
    return data


def _by_runs(tensor: "Tensor") -> NDArray[Any] | None:
    """Reads each run of nearby elements by itself. None if they all lie near each other."""
    storage, size, strides = tensor.storage, tensor.dtype.itemsize, tensor.byte_strides
    assert isinstance(storage, FileStorage)
    outer, run = sorted(range(len(strides)), key=strides.__getitem__, reverse=True), size
    while outer and strides[outer[-1]] < run + _GAP_BYTES:
        axis = outer.pop()
        run += (tensor.shape[axis] - 1) * strides[axis]
    if not outer or run * math.prod(tensor.shape[axis] for axis in outer) > tensor.span * size:  # or they overlap
        return None
    data, first = bytearray(), storage.start + tensor.offset * size
    list(storage.chunks(0, 0))  # for its checksum
    with storage.source.open() as file:
        for steps in product(*(range(0, tensor.shape[axis] * strides[axis], strides[axis]) for axis in outer)):
            file.seek(first + sum(steps))
            data += file.read(run)
    for axis in reversed(outer):  # the runs now lie side by side
        strides[axis], run = run, run * tensor.shape[axis]
    return np.ndarray(tensor.shape, _CARRIERS[size], data, strides=strides)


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
