"""Slices of tensors: how a map spells them, and how they are cut out and put together."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from nnconvert._errors import UsageError
from nnconvert._model.arrays import array_bytes
from nnconvert._model.layout import permuted
from nnconvert._model.rows import cut
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor
from nnconvert._weights.pairing.weights import Part, Weight, find_layouts
from nnconvert._wording import shape_text

SLICE = re.compile(r"\s*\[[-0-9:,.\s]*:[-0-9:,.\s]*\]$")
_ONE_RANGE = re.compile(r"\[((?::,)*)(-?[0-9]{1,18})?:(-?[0-9]{1,18})?(?:,:)*(?:,\.\.\.)?\]")


def slice_text(axis: int, start: int, stop: int) -> str:
    return f"[{':, ' * axis}{start}:{stop}]"


def parse_slice(text: str, weight: Weight, place: str) -> Part:
    """The part of `weight` that `text` names. Unlike Python, it refuses a range that is too long."""
    found, shape = _ONE_RANGE.fullmatch("".join(text.split())), weight.tensor.shape
    if not found:
        raise UsageError(f"{place}: {text.strip()} is not one range with no step, such as [0:768] or [:, 768:].")
    axis = len(found[1]) // len(":,")
    size = shape[axis] if axis < len(shape) else 0
    start, stop = (end + size if end < 0 else end for end in (int(found[2] or 0), int(found[3] or size)))
    if not 0 <= start < stop <= size:
        raise UsageError(f"{place}: {weight.name} is {shape_text(shape)}, which has no slice {text.strip()}.")
    return Part(weight, axis, start, stop)


def as_weight(part: Part, values: Tensor) -> Weight:
    """The part as a weight of its own, cut from `values`, which has the shape of the whole."""
    whole, axis, start, stop = part
    tensor = cut(values, axis, start, stop)
    if whole.layout.axes == (1, 0) and whole.layout.split == values.shape:
        layout = permuted(tensor.shape, (1, 0))
    else:
        doubt = "it is a slice of a tensor in another layout" if whole.layout.moves_values else whole.layout.doubt
        layout = find_layouts({whole.alias: tensor.shape}, None, {})[whole.alias]._replace(doubt=doubt)
    return replace(whole, name=whole.name + slice_text(axis, start, stop), tensor=tensor, layout=layout, part=part)


def gaps(parts: Sequence[Part]) -> list[Part]:
    """What `parts`, which are in order along one axis of one weight, leave of it."""
    whole, axis, _, _ = parts[0]
    starts, stops = [0, *(part.stop for part in parts)], [*(part.start for part in parts), whole.tensor.shape[axis]]
    return [Part(whole, axis, start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def concatenated(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Tensors of one dtype, joined when they are read. Along a later axis, that takes their size in memory."""
    first = pieces[0]
    shape = (*first.shape[:axis], sum(piece.shape[axis] for piece in pieces), *first.shape[axis + 1 :])
    rows = math.prod(shape[:axis])

    def produce() -> Iterator[Bytes]:
        if rows <= 1:
            yield from chain.from_iterable(piece.chunks() for piece in pieces)
        else:
            yield array_bytes(np.hstack([np.frombuffer(piece.read(), np.uint8).reshape(rows, -1) for piece in pieces]))

    return Tensor.computed(first.dtype, shape, produce)
