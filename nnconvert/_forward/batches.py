"""Cuts and stacks a run's inputs into batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnconvert._errors import UsageError
from nnconvert._forward.onnx_model import fits
from nnconvert._forward.samples import Block, batch_axes, batch_size_of, lead, without, wrong_shape
from nnconvert._model.arrays import Array, numpy_dtype, to_array
from nnconvert._model.graph import Port
from nnconvert._model.rows import cut
from nnconvert._model.tensor import Tensor


class Batch(NamedTuple):
    arrays: list[Array]
    blocks: list[Block]  # where each sample came from


def batches(source: Iterable[Block], ports: Sequence[Port], size: int) -> Iterator[Batch]:
    """A batch ends when it is full, and before a sample that does not stack with it, such as a longer sequence."""
    axes = batch_axes(ports)
    parts: list[list[Array]] = []
    origins: list[Block] = []

    def take() -> Batch:
        by_input = zip(zip(*parts, strict=True), axes, strict=True)
        arrays = [pieces[0] if axis is None else np.concatenate(pieces, axis) for pieces, axis in by_input]
        batch = Batch(arrays, origins.copy())
        parts.clear()
        origins.clear()
        return batch

    for block in source:
        if origins and not _stacks_on(origins[-1], block, axes):
            yield take()
        start = 0
        while start < block.count:
            length = min(size - len(origins), block.count - start)
            slices = [
                tensor if axis is None else cut(tensor, axis, start, start + length)
                for tensor, axis in zip(block.tensors, axes, strict=True)
            ]
            parts.append([_values(block, tensor, port) for tensor, port in zip(slices, ports, strict=True)])
            origins += [block] * length
            start += length
            if len(origins) == size:
                yield take()
    if origins:
        yield take()


def whole_batches(source: Iterable[Block], ports: Sequence[Port]) -> Iterator[list[Array]]:
    """A user's samples one by one; or for a fixed batch in groups of that size, the last one filled up."""
    size = batch_size_of(lead(ports))
    size = size if isinstance(size, int) else 1
    batch = None
    for batch in batches(source, ports, size):
        block, arrays = batch.blocks[0], picked(batch.arrays, ports, [n % len(batch.blocks) for n in range(size)])
        if not all(fits(port.axes, array.shape) for port, array in zip(ports, arrays, strict=True)):
            raise UsageError(f"{wrong_shape(block.origin, block.given_shapes, ports)}\n--input-shape may change that.")
        yield arrays
    if batch is None:
        raise UsageError("the inputs hold no sample.")


def picked(arrays: Sequence[Array], ports: Sequence[Port], samples: Sequence[int]) -> list[Array]:
    pairs = zip(arrays, batch_axes(ports), strict=True)
    return [array if axis is None else array.take(samples, axis) for array, axis in pairs]


def _stacks_on(earlier: Block, block: Block, axes: Sequence[int | None]) -> bool:
    pairs = zip(earlier.tensors, block.tensors, axes, strict=True)
    return all(axis is not None and without(a.shape, axis) == without(b.shape, axis) for a, b, axis in pairs)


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
