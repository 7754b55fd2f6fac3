"""Decodes long runs of protobuf varints with numpy, a piece at a time."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from nnconvert._errors import blaming, damaged
from nnconvert._model.source import Source

_LONGEST = 10


def decode(source: Source, values: Sequence[int | tuple[int, int]], count: int, itemsize: int) -> Iterator[bytes]:
    """`values` holds numbers that were stored singly, and the (start, length) of packed runs."""
    with blaming(source.shown_as):
        for numbers in _pieces(source, values):
            count -= len(numbers)
            if count < 0:
                break
            yield numbers.astype(f"<u{itemsize}").tobytes()
        if count:
            raise damaged("a tensor holds another number of values than its shape needs")


def _pieces(source: Source, values: Sequence[int | tuple[int, int]]) -> Iterator[NDArray[np.uint64]]:
    for is_single, group in groupby(values, lambda value: isinstance(value, int)):
        if is_single:
            yield np.array(list(group), np.int64).view(np.uint64)
            continue
        rest = b""
        for chunk in (chunk for run in group if isinstance(run, tuple) for chunk in source.chunks(*run)):
            numbers, rest = _whole_numbers(rest + chunk)
            yield numbers


def _whole_numbers(data: bytes) -> tuple[NDArray[np.uint64], bytes]:
    """The numbers that end within `data`, and the bytes after them."""
    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < 0x80) + 1
    lengths = np.diff(ends, prepend=0)
    rest = data[lengths.sum() :]
    longest = int(lengths.max(initial=len(rest)))
    if longest > _LONGEST:
        raise damaged("a number is longer than protobuf allows")
    numbers = np.zeros(len(ends), np.uint64)
    for index in range(longest):
        reaching = np.flatnonzero(lengths > index)
        digits = octets[ends[reaching] - lengths[reaching] + index] & 0x7F
        numbers[reaching] |= digits.astype(np.uint64) << np.uint64(7 * index)
    return numbers, rest
