"""Overwrites tensors where they lie in a file, in that file's strides and byte order."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from threading import Event
from typing import BinaryIO, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from nnconvert._formats.parsing.deflate import DeflatedStorage
from nnconvert._formats.torch7.modules import DEFAULT_EPS
from nnconvert._formats.write.stream import Track, named_chunks, write_chunks
from nnconvert._model.arrays import Array, array_chunks, computed_tensor
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import Module, join
from nnconvert._model.source import CHUNK_BYTES, Source
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Tensor

_MOST_THREADS = 4  # beyond that, the file system is the limit


class Edit(NamedTuple):
    name: str
    stored: Tensor
    values: Tensor
    source: Source | None  # None where the file holds the values in some encoding
    start: int  # of the storage in that file

    @property
    def file(self) -> Path | None:
        return self.source.path if self.source else None

    @property
    def offset(self) -> int:
        """In bytes, from the start of the storage."""
        return self.stored.offset * self.stored.dtype.itemsize

    @property
    def is_large(self) -> bool:
        """True if it overwrites one range of bytes that is worth a thread."""
        return self.stored.strides is None and self.stored.nbytes >= CHUNK_BYTES

    @property
    def is_whole(self) -> bool:
        """True if it overwrites all of its storage, in order."""
        storage = self.stored.storage
        return storage is not None and self.stored.strides is None and self.stored.nbytes == storage.nbytes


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


def copy_around(source: Source, path: Path, edits: list[Edit]) -> None:
    """Copies the file, with holes where large edits will go."""
    holes = sorted((edit.start + edit.offset, edit.stored.nbytes) for edit in edits if edit.is_large)
    if not holes:
        source.copy_to(path)
        return
    with path.open("wb") as file:
        position = 0
        for start, length in [*holes, (source.size, 0)]:
            if position < start:
                file.seek(position)
                write_chunks(file, source.chunks(position, start - position))
            position = max(position, start + length)
        file.truncate(source.size)


def apply_edits(path: Path, edits: list[Edit], moved: Mapping[int, int], track: Track) -> dict[int, int]:
    """Writes the edits, the large ones side by side. `moved` gives where a zip's members start in `path`.

    Returns the CRC of each of those that was replaced whole, by its old start.
    """
    abandoned = Event()

    def apply(file: BinaryIO, edit: Edit) -> int:
        stored, values, checksum = edit.stored, edit.values, 0
        if stored.big_endian:  # reading little-endian values as big-endian swaps them
            values = replace(Tensor.computed(values.dtype, values.shape, values.chunks), big_endian=True)
        file.seek(moved.get(edit.start, edit.start) + edit.offset)
        chunks = track(named_chunks(edit.name, values))
        if stored.strides is not None:
            _scatter(file, stored, b"".join(chunks))
        for chunk in takewhile(lambda _: not abandoned.is_set(), chunks):
            checksum = crc32(chunk, checksum) if moved else 0
            file.write(chunk)
        return checksum

    def apply_apart(edit: Edit) -> int:
        with path.open("r+b") as file:
            return apply(file, edit)

    large, small = [edit for edit in edits if edit.is_large], [edit for edit in edits if not edit.is_large]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        checksums = list(pool.map(apply_apart, large))
    finally:
        abandoned.set()  # so that Ctrl-C or an error does not wait for a huge tensor
        pool.shutdown(cancel_futures=True)
    abandoned.clear()
    with path.open("r+b") as file:
        checksums += [apply(file, edit) for edit in small]
    return {edit.start: crc for edit, crc in zip(large + small, checksums, strict=True) if edit.is_whole}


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
