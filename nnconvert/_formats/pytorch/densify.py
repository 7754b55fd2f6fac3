"""The dense values of a sparse tensor, a chunk at a time. Memory follows the stored values."""

import math
from collections.abc import Iterator

import numpy as np

from nnconvert import _limits
from nnconvert._errors import damaged
from nnconvert._model.arrays import Array, array_bytes, numpy_dtype, to_array
from nnconvert._model.source import CHUNK_BYTES
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Shape, Tensor


def dense_chunks(layout: str, parts: tuple[Tensor, ...], shape: Shape) -> Iterator[Bytes]:
    if not parts[-1].numel:
        return _scatter(np.zeros(0, np.int64), np.zeros(0, numpy_dtype(parts[-1].dtype)), math.prod(shape))
    for part in parts:  # they are read whole, and zero strides can inflate them
        _limits.INFLATED_BYTES.check(part.nbytes - (part.storage.nbytes if part.storage else 0))
    try:
        arrays = [to_array(part) for part in parts]
        coordinates, values = arrays if layout == "sparse_coo" else _as_coordinates(layout, *arrays)
        if values.shape != (coordinates.shape[1], *shape[len(coordinates) :]):
            raise ValueError("one value for each index")
        rows = _flat_indices(coordinates, shape[: len(coordinates)])
    except (ValueError, IndexError, TypeError):
        raise damaged("a sparse tensor's indices do not fit its values or its shape") from None
    order = np.argsort(rows, kind="stable")
    return _scatter(rows[order], values[order], math.prod(shape[: len(coordinates)]))


def _flat_indices(coordinates: Array, shape: Shape) -> Array:
    if not shape:
        return np.zeros(coordinates.shape[1], np.int64)
    return np.asarray(np.ravel_multi_index(tuple(coordinates), shape))


def _scatter(rows: Array, values: Array, row_count: int) -> Iterator[Bytes]:
    step = max(CHUNK_BYTES // (values.itemsize * math.prod(values.shape[1:])), 1)
    for start in range(0, row_count, step):
        dense = np.zeros((min(step, row_count - start), *values.shape[1:]), values.dtype)
        first, last = np.searchsorted(rows, (start, start + step))
        with np.errstate(all="ignore"):
            np.add.at(dense, rows[first:last] - start, values[first:last])  # an index may repeat
        yield array_bytes(dense)


def _as_coordinates(layout: str, compressed: Array, plain: Array, values: Array) -> tuple[Array, Array]:
    """Any axes before the last of the indices are batch axes."""
    counts: Array = np.diff(compressed.astype(np.int64))
    if (counts < 0).any() or (counts > plain.shape[-1]).any() or (counts.sum(-1) != plain.shape[-1]).any():
        raise ValueError("the counts add up to the number of values")
    *batch, major = (np.repeat(axis.ravel(), counts.ravel()) for axis in np.indices(counts.shape))
    row, column = (major, plain.ravel()) if layout.endswith("r") else (plain.ravel(), major)
    coordinates = np.stack([*batch, row, column])
    values = values.reshape(plain.size, *values.shape[plain.ndim :])
    return _unblocked(coordinates, values) if layout.startswith("sparse_b") else (coordinates, values)


def _unblocked(coordinates: Array, blocks: Array) -> tuple[Array, Array]:
    count, height, width, *dense = blocks.shape
    which, row, column = np.indices((count, height, width)).reshape(3, count * height * width)
    elements = coordinates[:, which]
    elements[-2], elements[-1] = elements[-2] * height + row, elements[-1] * width + column
    return elements, blocks.reshape(len(which), *dense)
