"""Layers that reshape, cut, pad or reduce a tensor. Those in VIEWS pass on the memory of their input."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nnconvert._frontends.torch7.call import Call, Rule, is_integer
from nnconvert._layers import arithmetic, expect, layout, pad
from nnconvert._layers.arithmetic import Reduction
from nnconvert._layers.errors import label
from nnconvert._layers.size import Dim, known, product, sample
from nnconvert._layers.value import Value


def _viewed(c: Call, x: Value, shape: Sequence[Dim]) -> Value:
    y = c.walk.memory.reshaped(x, layout.reshape(c.b, x, shape))
    if x in c.walk.strided:
        c.walk.strided.add(y)
    return y


def _contiguous(c: Call, x: Value) -> Value:
    return replace(x) if x in c.walk.strided else x


def _view(c: Call, x: Value) -> Value:
    """The elements left over become a first axis; one of size 1 only if `numInputDims` shows it to be a batch."""
    size, leading = c.sizes("size"), x.shape[: c.leading_axes(x)]
    if -1 in size:
        return _viewed(c, x, (product(leading), *size) if leading else size)
    elements, viewed = math.prod(size), sample(product(x.shape[len(leading) :]))
    if not leading and viewed == elements:
        _note_dropped_batch(c, x)
        return _viewed(c, x, size)
    batch = leading or (x.shape[:1] if x.rank > 1 else ())
    one_sample = product(x.shape[len(batch) :])
    if sample(one_sample) != elements and viewed % elements == 0:
        return _viewed(c, x, (-1, *size))
    if not leading:
        _note_kept_batch(c, x)
    expect.count(c.b, x, one_sample, elements)
    return _viewed(c, x, (product(batch), *size))


def _note_dropped_batch(c: Call, x: Value) -> None:
    if x.rank > 1 and known(x.shape[0]) is None and sample(x.shape[0]) == 1 and not c.has("numInputDims"):
        c.b.notes.append(f"{label(*c.b.place)} drops a batch of 1, as in Torch7. A batch of 2 or more stays dynamic.")


def _note_kept_batch(c: Call, x: Value) -> None:
    if known(x.shape[0]) is None:
        c.b.notes.append(f"{label(*c.b.place)} keeps the batch axis even for a batch of 1, where Torch7 drops it.")


def _reshape(c: Call, x: Value) -> Value:
    size = c.sizes("size")
    is_one_sample = sample(product(x.shape)) == math.prod(size) and sample(x.shape[0]) != 1
    is_batch = c.flag("batchMode", default=not is_one_sample)
    return _viewed(c, _contiguous(c, x), (x.shape[0], *size) if is_batch else size)


def _squeeze(c: Call, x: Value) -> Value:
    """An axis that is not 1 long stays. Whether one goes depends on its size, so that size gets fixed."""
    if c.has("dim"):
        axes = [c.axis(x, "dim", "numInputDims")]
    elif c.has("numInputDims") and x.rank == c.count("numInputDims") + 1:
        axes = list(range(1, x.rank))
    else:
        is_batch = sample(x.shape[0]) > 1
        (_note_kept_batch if is_batch else _note_dropped_batch)(c, x)
        axes = list(range(is_batch, x.rank))
    c.b.pin(*(x.shape[axis] for axis in axes))
    return _viewed(c, x, [dim for axis, dim in enumerate(x.shape) if axis not in axes or sample(dim) != 1] or [1])


def _unsqueeze(c: Call, x: Value) -> Value:
    axis = c.count("pos") - 1 + c.leading_axes(x)
    expect.rank_from(c.b, x, axis)
    return _viewed(c, x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _replicate(c: Call, x: Value) -> Value:
    axis = c.count("dim", 1) - 1 + (c.has("ndim") and x.rank > c.count("ndim"))
    y = c.walk.memory.view(x, lambda whole: layout.repeat(c.b, whole, axis, c.count("nfeatures")))
    c.walk.strided.add(y)
    return y


def _transpose(c: Call, x: Value) -> Value:
    """`permutations` are swaps, made one after another."""
    order, leading = list(range(x.rank)), c.leading_axes(x)
    for pair in c.items("permutations", "pair", _is_pair_of_axes):
        first, second = (expect.axis(c.b, x, leading + axis - 1) for axis in pair)
        order[first], order[second] = order[second], order[first]
    return layout.transpose(c.b, x, order)


def _is_pair_of_axes(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(is_integer(axis) and axis > 0 for axis in pair)


def _narrow(c: Call, x: Value) -> Value:
    """A length of -1 reaches the last cell."""
    axis, start, length = c.axis(x, "dimension"), c.count("index") - 1, c.integer("length")
    return layout.crop(c.b, x, axis, start, -length - 1) if length < 0 else layout.narrow(c.b, x, axis, start, length)


def _select(c: Call, x: Value) -> Value:
    expect.rank_from(c.b, x, 2)
    return layout.select(c.b, x, c.axis(x, "dimension"), c.index("index"))


def _reduction(op: Reduction, c: Call, x: Value) -> Value:
    """Torch7 has no tensor without axes."""
    keep = x.rank == 1 or not c.flag("squeeze", default=True)
    return arithmetic.reduce(c.b, "Mean" if c.flag("sizeAverage") else op, x, [c.axis(x, "dimension")], keep)


def _padding(c: Call, x: Value) -> Value:
    if c.count("index", 1) != 1:
        raise c.b.unsupported("it pads inside an axis (its index is not 1)")
    axis = c.count("dim") - 1 + (c.has("nInputDim") and x.rank != c.count("nInputDim"))
    return pad.at_one_end(c.b, x, axis, c.integer("pad"), c.number("value", 0))


def _spatial_padding(mode: pad.Mode, c: Call, x: Value) -> Value:
    expect.rank(c.b, x, 4, 3)
    margins = [(c.integer("pad_t"), c.integer("pad_b")), (c.integer("pad_l"), c.integer("pad_r"))]
    return pad.pad(c.b, x, margins, mode)


def _shave(c: Call, x: Value) -> Value:
    expect.rank(c.b, x, 4)
    return pad.pad(c.b, x, [(-c.integer("size"), -c.integer("size"))] * 2)


VIEWS: dict[str, Rule] = {
    "nn.View": _view,
    "nn.Reshape": _reshape,
    "nn.Squeeze": _squeeze,
    "nn.Unsqueeze": _unsqueeze,
    "nn.Replicate": _replicate,
    "nn.Contiguous": _contiguous,
    "nn.TotalVariation": lambda c, x: x,
}
LAYERS: dict[str, Rule] = {
    "nn.Transpose": _transpose,
    "nn.Narrow": _narrow,
    "nn.Select": _select,
    "nn.Sum": partial(_reduction, "Sum"),
    "nn.Mean": partial(_reduction, "Mean"),
    "nn.Max": partial(_reduction, "Max"),
    "nn.Min": partial(_reduction, "Min"),
    "nn.Padding": _padding,
    "nn.SpatialZeroPadding": partial(_spatial_padding, "constant"),
    "nn.SpatialReflectionPadding": partial(_spatial_padding, "reflect"),
    "nn.SpatialReplicationPadding": partial(_spatial_padding, "edge"),
    "nn.ShaveImage": _shave,
}
