"""Parts of a tensor, as tensors that read only those."""

import operator
from dataclasses import replace
from typing import SupportsIndex

from nnconvert._errors import UnsupportedError
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Quantization, Tensor


def cut(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """A range of one axis, for a tensor that is neither packed nor quantized."""
    strides = tensor.element_strides
    shape = (*tensor.shape[:axis], stop - start, *tensor.shape[axis + 1 :])
    return replace(tensor, shape=shape, offset=tensor.offset + start * strides[axis], strides=strides)


def take_rows(tensor: Tensor, index: SupportsIndex | slice) -> Tensor:
    """As numpy indexes the first axis: a number drops that axis, and a slice keeps it."""
    if not tensor.shape:
        raise IndexError("a scalar has no rows")
    if not isinstance(index, slice | SupportsIndex):
        raise TypeError("a Tensor takes one number or slice, for its first axis. For more, index its numpy().")
    (count, *shape), (stride, *strides) = tensor.shape, tensor.element_strides
    if isinstance(index, slice):
        rows = range(count)[index]
        if rows.step < 0:
            raise ValueError("a Tensor's rows are read forwards. Reverse its numpy() instead.")
        first, shape, strides = rows.start if rows else 0, [len(rows), *shape], [stride * rows.step, *strides]
    elif -count <= operator.index(index) < count:
        first = operator.index(index) % count
    else:
        raise IndexError(f"row {index} is out of range: the tensor has {count:,}")
    storage = tensor.storage
    if isinstance(storage, FileStorage) and storage.crc is not None:  # the checksum would take a pass over all rows
        storage = FileStorage(storage.source, storage.start, storage.nbytes)
    part = replace(tensor, shape=tuple(shape), strides=tuple(strides), offset=tensor.offset + first * stride)
    if tensor.dtype.block > 1 and (part.strides or stride % tensor.dtype.block):
        raise UnsupportedError(f"{tensor.dtype} is stored in blocks, which this would cut. Index its numpy() instead.")
    return replace(part, storage=storage, quantization=_quantization(tensor.quantization, index))


def _quantization(whole: Quantization | None, index: SupportsIndex | slice) -> Quantization | None:
    if whole is None or whole.axis is None:
        return whole
    if whole.axis > 0:
        return whole if isinstance(index, slice) else whole._replace(axis=whole.axis - 1)
    scale, zero_point = (take_rows(x, index) if isinstance(x, Tensor) else x for x in whole[:2])
    return Quantization(scale, zero_point, 0 if isinstance(index, slice) else None)
