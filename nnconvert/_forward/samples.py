"""A run's inputs: files and arrays, read as samples for the model's inputs."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.detect import read_contents
from nnconvert._formats.number_table import read_rows
from nnconvert._formats.open import PathLike
from nnconvert._forward.onnx_model import axes_text, fits
from nnconvert._model.arrays import Array, from_array
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH
from nnconvert._model.source import Source
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import listing, plural, shape_text

Input = PathLike | Array | Sequence[Array] | Mapping[str, Array]
_ARRAY_FILE_MARKS = (b"\x93NUMPY", b"PK\x03")
_POSITIONAL_NAME = re.compile(r"(input|arr_)\d+")
_Size = TypeVar("_Size")


@dataclass(frozen=True)
class Block:
    """One or more samples from one place: a tensor for each of the model's inputs, with its batch axis."""

    origin: str  # for messages
    stem: str  # for the names of output files
    tensors: list[Tensor]
    count: int
    given_shapes: list[Shape]


def batch_axis(port: Port) -> int:
    """The one that is named so, as 'batch_size' is, or else the first."""
    return next((axis for axis, size in enumerate(port.axes) if BATCH in str(size).lower()), 0)


def batch_size_of(port: Port) -> int | str | None:
    return port.axes[batch_axis(port)] if port.axes else None


def lead(ports: Sequence[Port]) -> Port:
    """The input that sets the number of samples."""
    return min(ports, key=lambda port: (not port.axes, isinstance(batch_size_of(port), int)))


def batch_axes(ports: Sequence[Port]) -> list[int | None]:
    """None for an input that the whole batch shares, such as a scale or a mask of a fixed size."""

    def is_shared(port: Port) -> bool:
        size = batch_size_of(port)
        return not port.axes or (isinstance(size, int) and size != batch_size_of(lead(ports)))

    return [None if is_shared(port) else batch_axis(port) for port in ports]


def without(sizes: Sequence[_Size], axis: int | None) -> tuple[_Size, ...]:
    return tuple(size for position, size in enumerate(sizes) if position != axis)


def takes(ports: Sequence[Port], shapes: Sequence[Shape]) -> bool:
    """Whether the shapes are those of a sample, or of any number of them."""
    return len(ports) == len(shapes) and all(
        fits(without(port.axes, axis), without(shape, axis) if len(shape) == len(port.axes) else shape)
        for port, shape, axis in zip(ports, shapes, batch_axes(ports), strict=True)
    )


def stored_tensors(given: Input) -> dict[str, Tensor] | None:
    """The arrays of one input, unread; None for a text table."""
    if isinstance(given, Mapping):
        return {name: _tensor(array) for name, array in given.items()}
    if not isinstance(given, str | os.PathLike):
        arrays = given if isinstance(given, Sequence) else [given]
        return {f"input{n}": _tensor(array) for n, array in enumerate(arrays)}
    path = Path(given)
    if not Source(path).head.startswith(_ARRAY_FILE_MARKS):
        return None
    root = read_contents(path).root
    found = root if isinstance(root, dict) else {"input0": root}
    tensors = {str(name): value for name, value in found.items() if isinstance(value, Tensor)}
    if "input0" not in tensors:
        return tensors
    return {name: tensors[name] for n in range(len(tensors)) if (name := f"input{n}") in tensors}


def blocks(inputs: Sequence[Input], ports: Sequence[Port], notes: list[str]) -> Iterator[Block]:
    for position, given in enumerate(inputs):
        path = Path(given) if isinstance(given, str | os.PathLike) else None
        origin = str(path or f"input {position}")
        tensors = stored_tensors(given)
        if tensors is not None:
            ordered = _in_order(origin, tensors, ports, notes)
            for tensor, port in zip(ordered, ports, strict=True):
                if tensor.dtype.name == "uint8" and port.dtype.kind == "float":
                    notes.append(f"took the uint8 values for {port.name} as they are, neither scaled nor normalised")
            yield _block(origin, path.stem if path else "sample", ordered, ports)
        elif path:
            with blaming(path):
                yield from _table_blocks(path, ports, notes)


def wrong_shape(origin: str, shapes: Sequence[Shape], ports: Sequence[Port]) -> str:
    samples = [without(port.axes, axis) for port, axis in zip(ports, batch_axes(ports), strict=True)]
    return (
        f"{origin} has the shape {' and '.join(map(shape_text, shapes))}, but the model takes samples of "
        f"{' and '.join(map(axes_text, samples))}, or batches of {' and '.join(axes_text(p.axes) for p in ports)}."
    )


def _tensor(given: object) -> Tensor:
    array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    if array.dtype.name not in BY_NAME:
        raise UsageError("an input holds something other than numbers. Give each file or array as its own argument.")
    return from_array(array)


def _in_order(origin: str, tensors: dict[str, Tensor], ports: Sequence[Port], notes: list[str]) -> list[Tensor]:
    names = [port.name for port in ports]
    if all(name in tensors for name in names) and f"input{len(ports)}" not in tensors:
        return [tensors[name] for name in names]
    is_positional = all(map(_POSITIONAL_NAME.fullmatch, tensors))
    is_misplaced = any(given != name and given in names for given, name in zip(tensors, names, strict=False))
    if len(tensors) != len(ports) or (is_misplaced and not is_positional):
        held = plural(len(tensors), "array") if is_positional else listing(list(tensors)) or "no array"
        raise UsageError(
            f"{origin} holds {held}, and the model takes {plural(len(ports), 'input')}. "
            f"Give each sample or batch as one .npz of {listing(names, 12)}."
        )
    if len(ports) > 1 and not is_positional:
        notes.append(f"took {listing(list(tensors), 12)}, in that order, for {listing(names, 12)}")
    return list(tensors.values())


def _block(origin: str, stem: str, tensors: list[Tensor], ports: Sequence[Port]) -> Block:
    shapes, axes = [tensor.shape for tensor in tensors], batch_axes(ports)
    if all(len(shape) == len(without(port.axes, axis)) for shape, port, axis in zip(shapes, ports, axes, strict=True)):
        tensors = [
            tensor if axis is None else tensor.reshape((*tensor.shape[:axis], 1, *tensor.shape[axis:]))
            for tensor, axis in zip(tensors, axes, strict=True)
        ]
    elif any(len(shape) != len(port.axes) for shape, port in zip(shapes, ports, strict=True)):
        raise UsageError(wrong_shape(origin, shapes, ports))
    counts = {tensor.shape[axis] for tensor, axis in zip(tensors, axes, strict=True) if axis is not None}
    if len(counts) > 1:
        raise UsageError(f"the arrays in {origin} hold different numbers of samples: {listing(sorted(counts))}.")
    return Block(origin, stem, tensors, max(counts, default=1), shapes)


def _table_blocks(path: Path, ports: Sequence[Port], notes: list[str]) -> Iterator[Block]:
    if len(ports) != 1:
        raise UsageError(f"the model has {len(ports)} inputs, and a table holds one. Save each sample as an .npz.")
    axes = without(ports[0].axes, batch_axis(ports[0]))
    free = [size for size in axes if not isinstance(size, int)]
    fixed = math.prod(size for size in axes if isinstance(size, int))
    usual = without(ports[0].shape, batch_axis(ports[0]))
    for line, row in read_rows(path, notes):
        if len(row) == math.prod(usual):
            shape = usual
        elif len(free) == 1 and len(row) % fixed == 0:
            shape = tuple(size if isinstance(size, int) else len(row) // fixed for size in axes)
        else:
            raise UsageError(
                f"line {line} has {plural(len(row), 'number')}, and a sample of {shape_text(usual)} needs "
                f"{math.prod(usual):,}. Mend the row{', or give --input-shape' if free else ''}."
            )
        yield _block(f"{path}, line {line},", path.stem, [from_array(np.reshape(row, shape))], ports)
