"""Sparse tensors, which are made dense when they are read."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from nnconvert._model.record import GlobalName
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Shape, Tensor

_PART_COUNTS = {"sparse_coo": 2, "sparse_csr": 3, "sparse_csc": 3, "sparse_bsr": 3, "sparse_bsc": 3}


def sparse_tensor(layout: GlobalName, data: tuple[Any, ...]) -> Tensor:
    count = _PART_COUNTS[layout.name]
    parts, shape = data[:count], tuple(data[count])
    *indices, values = parts
    if any(index.dtype.kind != "int" for index in indices) or any(part.layout != "strided" for part in parts):
        raise TypeError("the parts of a sparse tensor are plain, and its indices are integers")
    tensor = Tensor.computed(values.dtype, shape, partial(_densify, layout.name, parts, shape))
    return replace(tensor, device=values.device, layout=layout.name)


def _densify(layout: str, parts: tuple[Tensor, ...], shape: Shape) -> Iterator[Bytes]:
    from nnconvert._formats.pytorch.densify import dense_chunks

    return dense_chunks(layout, parts, shape)
