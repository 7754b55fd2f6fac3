"""Overwrites tensors where they lie in a file, in that file's strides and byte order."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nnconvert._formats.parsing.deflate import DeflatedStorage
from nnconvert._formats.torch7.modules import DEFAULT_EPS
from nnconvert._formats.write.stream import Track, named_chunks
from nnconvert._model.arrays import Array, array_chunks, computed_tensor
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import Module, join
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Tensor


class Edit(NamedTuple):
    name: str
    stored: Tensor
    values: Tensor
    source: Source | None  # None where the file holds the values in some encoding
    start: int  # of the storage in that file

    @property
    def file(self) -> Path | None:
        return self.source.path if self.source else None


def stored_edits(checkpoint: Checkpoint, values: Mapping[str, Tensor]) -> Iterator[Edit]:
    modules = checkpoint.named_modules() if checkpoint.format == "torch7" else []
    old_norms = {join(path, "running_var"): module for path, module in modules if "running_std" in module.attributes}
    for name, new in values.items():
        stored = checkpoint.tensors[name]
        if name in old_norms and not isinstance(stored.storage, FileStorage):
            stored, new = old_norms[name].attributes["running_std"], _inverse_deviation(new, old_norms[name])
        if isinstance(stored.storage, FileStorage | DeflatedStorage):
            yield Edit(name, stored, new, stored.storage.source, stored.storage.start)
        elif stored.numel:
            yield Edit(name, stored, new, None, 0)


def _inverse_deviation(variance: Tensor, norm: Module) -> Tensor:
    """What Torch7 stored as `running_std` before 2016."""

    def produce() -> Iterator[Array]:
        for values in array_chunks(variance):
            with np.errstate(all="ignore"):
                result = 1 / np.sqrt(values.astype(np.float64) + norm.attributes.get("eps", DEFAULT_EPS))
            yield result

    return computed_tensor(variance.dtype, variance.shape, produce)


def apply_edits(path: Path, edits: list[Edit], moved: Mapping[int, int], track: Track) -> None:
    """`moved` gives the storages that start elsewhere in `path` than in the original."""
    with path.open("r+b") as file:
        for edit in edits:
            stored, values = edit.stored, edit.values
            if stored.big_endian:  # reading little-endian values as big-endian swaps them
                values = replace(Tensor.computed(values.dtype, values.shape, values.chunks), big_endian=True)
            file.seek(moved.get(edit.start, edit.start) + stored.offset * stored.dtype.itemsize)
            chunks = track(named_chunks(edit.name, values))
            if stored.strides is None:
                file.writelines(chunks)
            else:
                _scatter(file, stored, b"".join(chunks))


def _scatter(file: BinaryIO, stored: Tensor, data: bytes) -> None:
    """The gaps of a strided view belong to other tensors, so they are read and written back."""
    position = file.tell()
    span = bytearray(file.read(stored.span * stored.dtype.itemsize))
    view = byte_view(span, 0, stored)
    view[...] = np.frombuffer(data, np.uint8).reshape(view.shape)
    file.seek(position)
    file.write(span)


def byte_view(buffer: bytearray, start: int, tensor: Tensor) -> Array:
    """The tensor as it lies in `buffer` from byte `start` on, with a last axis for the bytes of each element."""
    return np.ndarray((*tensor.shape, tensor.dtype.itemsize), np.uint8, buffer, start, (*tensor.byte_strides, 1))
