"""A run's inputs: files and arrays, cut and stacked into batches."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.detect import read_contents
from nnconvert._formats.number_table import read_rows
from nnconvert._model.arrays import Array, from_array, numpy_dtype, to_array
from nnconvert._model.graph import Port
from nnconvert._model.source import Source
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._ops.onnx.draft import BATCH, axes_text
from nnconvert._ops.open import PathLike
from nnconvert._wording import listing, plural, shape_text

Input = PathLike | Array | Sequence[Array]
_ARRAY_FILE_MARKS = (b"\x93NUMPY", b"PK")


@dataclass(frozen=True)
class Block:
    """One or more samples from one place: a tensor for each of the model's inputs, with its batch axis."""

    origin: str  # for messages
    stem: str  # for the names of output files
    tensors: list[Tensor]
    given_shapes: list[Shape]


class Batch(NamedTuple):
    arrays: list[Array]
    blocks: list[Block]  # where each sample came from


def batch_axis(port: Port) -> int:
    return port.axes.index(BATCH) if BATCH in port.axes else 0


def stored_tensors(given: Input) -> dict[str, Tensor] | None:
    """The arrays of one input, unread; None for a text table."""
    if not isinstance(given, str | os.PathLike):
        arrays = [given] if isinstance(given, np.ndarray) else given
        return {f"input{n}": from_array(np.asarray(array)) for n, array in enumerate(arrays)}
    path = Path(given)
    if not Source(path).head.startswith(_ARRAY_FILE_MARKS):
        return None
    root = read_contents(path).root
    found = root if isinstance(root, dict) else {"input0": root}
    tensors = {str(name): value for name, value in found.items() if isinstance(value, Tensor)}
    numbered = [f"input{n}" for n in range(len(tensors)) if f"input{n}" in tensors]
    return {name: tensors[name] for name in numbered} or tensors


def blocks(inputs: Sequence[Input], ports: Sequence[Port], notes: list[str]) -> Iterator[Block]:
    for position, given in enumerate(inputs):
        path = Path(given) if isinstance(given, str | os.PathLike) else None
        origin = str(path or f"input {position}")
        tensors = stored_tensors(given)
        if tensors is not None:
            yield _block(origin, path.stem if path else "sample", _in_order(origin, tensors, ports), ports)
        elif path:
            with blaming(path):
                yield from _table_blocks(path, ports, notes)


def count_samples(inputs: Sequence[Input], ports: Sequence[Port]) -> int:
    return sum(block.tensors[0].shape[batch_axis(ports[0])] for block in blocks(inputs, ports, []))


def batches(source: Iterable[Block], ports: Sequence[Port], size: int) -> Iterator[Batch]:
    """A batch ends when it is full, and before a sample of another shape, such as a longer sequence."""
    axes = [batch_axis(port) for port in ports]
    parts: list[list[Array]] = []
    origins: list[Block] = []

    def take() -> Batch:
        arrays = [np.concatenate(pieces, axis) for pieces, axis in zip(zip(*parts, strict=True), axes, strict=True)]
        batch = Batch(arrays, origins.copy())
        parts.clear()
        origins.clear()
        return batch

    for block in source:
        if origins and _sample_shapes(block, axes) != _sample_shapes(origins[-1], axes):
            yield take()
        start, count = 0, block.tensors[0].shape[axes[0]]
        while start < count:
            length = min(size - len(origins), count - start)
            slices = [_slice(tensor, axis, start, length) for tensor, axis in zip(block.tensors, axes, strict=True)]
            parts.append([_values(block, tensor, port) for tensor, port in zip(slices, ports, strict=True)])
            origins += [block] * length
            start += length
            if len(origins) == size:
                yield take()
    if origins:
        yield take()


def wrong_shape(origin: str, shapes: Sequence[Shape], ports: Sequence[Port]) -> str:
    samples = [[size for axis, size in enumerate(port.axes) if axis != batch_axis(port)] for port in ports]
    return (
        f"{origin} has the shape {' and '.join(map(shape_text, shapes))}, but the model takes samples of "
        f"{' and '.join(map(axes_text, samples))}, or batches of {' and '.join(axes_text(p.axes) for p in ports)}."
    )


def _in_order(origin: str, tensors: dict[str, Tensor], ports: Sequence[Port]) -> list[Tensor]:
    if all(port.name in tensors for port in ports) and f"input{len(ports)}" not in tensors:
        return [tensors[port.name] for port in ports]
    if len(tensors) != len(ports):
        raise UsageError(
            f"{origin} holds {plural(len(tensors), 'array')} ({listing(list(tensors))}), and the model takes "
            f"{len(ports)}. Save them in one .npz as {listing([port.name for port in ports])}."
        )
    return list(tensors.values())


def _block(origin: str, stem: str, tensors: list[Tensor], ports: Sequence[Port]) -> Block:
    shapes = [tensor.shape for tensor in tensors]
    pairs = list(zip(tensors, ports, strict=True))
    if all(len(tensor.shape) == len(port.axes) - 1 for tensor, port in pairs):
        tensors = [t.reshape((*t.shape[: batch_axis(port)], 1, *t.shape[batch_axis(port) :])) for t, port in pairs]
    elif any(len(tensor.shape) < max(len(port.axes), 1) for tensor, port in pairs):
        raise UsageError(wrong_shape(origin, shapes, ports))
    counts = {tensor.shape[batch_axis(port)] for tensor, port in zip(tensors, ports, strict=True)}
    if len(counts) > 1:
        raise UsageError(f"the arrays in {origin} hold different numbers of samples: {listing(sorted(counts))}.")
    return Block(origin, stem, tensors, shapes)


def _table_blocks(path: Path, ports: Sequence[Port], notes: list[str]) -> Iterator[Block]:
    if len(ports) != 1:
        raise UsageError(f"the model has {len(ports)} inputs, and a table holds one. Save each sample as an .npz.")
    axes = [size for axis, size in enumerate(ports[0].axes) if axis != batch_axis(ports[0])]
    free = [size for size in axes if not isinstance(size, int)]
    fixed = math.prod(size for size in axes if isinstance(size, int))
    usual = [size for axis, size in enumerate(ports[0].shape) if axis != batch_axis(ports[0])]
    for line, row in read_rows(path, notes):
        if len(row) == math.prod(usual):
            shape = usual
        elif len(free) == 1 and len(row) % fixed == 0:
            shape = [size if isinstance(size, int) else len(row) // fixed for size in axes]
        else:
            raise UsageError(
                f"line {line} has {plural(len(row), 'number')}, and a sample of {shape_text(usual)} needs "
                f"{math.prod(usual):,}. Mend the row{', or give --input-shape' if free else ''}."
            )
        yield _block(f"{path}, line {line},", path.stem, [from_array(np.reshape(row, shape))], ports)


def _sample_shapes(block: Block, axes: Sequence[int]) -> list[Shape]:
    return [t.shape[:axis] + t.shape[axis + 1 :] for t, axis in zip(block.tensors, axes, strict=True)]


def _slice(tensor: Tensor, axis: int, start: int, length: int) -> Tensor:
    strides = tensor.element_strides
    shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
    return replace(tensor, shape=shape, strides=strides, offset=tensor.offset + start * strides[axis])


def _values(block: Block, tensor: Tensor, port: Port) -> Array:
    values = to_array(tensor)
    if values.dtype.kind == "c" and port.dtype.kind != "complex":
        raise UsageError(f"{block.origin} holds complex numbers, and {port.name} takes {port.dtype}.")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = values.astype(numpy_dtype(port.dtype), copy=False)
    if port.dtype.kind in ("int", "uint", "bool") and (changed := values[converted != values]).size:
        raise UsageError(f"{block.origin} holds {changed[0]}, and {port.name} takes whole numbers ({port.dtype}).")
    if port.index_range:  # onnxruntime would take a negative index from the end
        low, high = port.index_range
        if (outside := converted[(converted < low) | (converted > high)]).size:
            raise UsageError(f"{block.origin} holds the index {outside[0]}, and {port.name} takes {low} to {high}.")
    return converted
