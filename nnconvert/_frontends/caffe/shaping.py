"""Layers that move elements and compute nothing."""

from collections.abc import Sequence
from itertools import pairwise

from nnconvert import _limits
from nnconvert._frontends.caffe.settings import CaffeSettings, Rule
from nnconvert._layers import expect, layout
from nnconvert._layers.errors import label
from nnconvert._layers.size import Dim, samples
from nnconvert._layers.value import Data, Value


def concat(layer: CaffeSettings, bottoms: Sequence[Value]) -> Value:
    return layout.concat(layer.b, bottoms, layer.integer("concat_dim", layer.integer("axis", 1)))


def crop(layer: CaffeSettings, bottoms: Sequence[Value]) -> Value:
    b, (x, reference) = layer.b, bottoms
    expect.rank(b, reference, x.rank)
    first = expect.axis(b, x, layer.integer("axis", 2))
    if not layer.has("offset") and samples(x.shape[first:]) != samples(reference.shape[first:]):
        b.notes.append(
            f"{label(*b.place)} has no offset, so it cuts from the corner, as BVLC's Caffe does. "
            "HED's fork works the offset out: for such a net, write it into the prototxt."
        )
    for axis, offset in enumerate(layer.integers("offset", x.rank - first, 0, least=0), first):
        x = layout.narrow(b, x, axis, offset, reference.shape[axis])
    return x


def _slice(layer: CaffeSettings, x: Value) -> Data:
    b, count = layer.b, layer.count("tops")
    axis = expect.axis(b, x, layer.integer("slice_dim", layer.integer("axis", 1)))
    if count == 1:
        return x
    if not layer.has("slice_point"):
        expect.multiple(b, x, axis, count)
        length = x.shape[axis] // count
        return tuple(layout.narrow(b, x, axis, length * index if index else 0, length) for index in range(count))
    points = [0, *layer.get("slice_point")]
    if len(points) != count or any(start >= end for start, end in pairwise(points)):
        raise layer.bad_setting("slice_point")
    parts = [layout.narrow(b, x, axis, start, end - start) for start, end in pairwise(points)]
    return (*parts, layout.crop(b, x, axis, points[-1], 0))


def _reshape(layer: CaffeSettings, x: Value) -> Value:
    """A size of 0 copies the input's, and -1 takes the rest."""
    b, axis, count = layer.b, layer.integer("axis", 0), layer.integer("num_axes", -1, least=-1)
    start = axis if axis >= 0 else x.rank + 1 + axis
    expect.rank_from(b, x, start + max(count, 0) if start >= 0 else -axis - 1)
    sizes: list[Dim] = [
        size or x.shape[expect.axis(b, x, index)]
        for index, size in enumerate(layer.integers("dim", None, [], least=-1), start)
    ]
    if not start and -1 in sizes[1:] and sizes[0] is not x.shape[0] and samples(sizes[:1]) == samples(x.shape[:1]):
        b.pin(x.shape[0])  # a further sample would run into the rest
    shape = (*x.shape[:start], *sizes, *(x.shape[start + count :] if count >= 0 else ()))
    return layer.walk.memory.reshaped(x, layout.reshape(b, x, shape))


def _flatten(layer: CaffeSettings, x: Value) -> Value:
    flat = layout.flatten(layer.b, x, layer.integer("axis", 1), layer.integer("end_axis", -1))
    return layer.walk.memory.reshaped(x, flat)


def _permute(layer: CaffeSettings, x: Value) -> Value:
    """The axes that `order` leaves out follow in their own order."""
    order = layer.integers("order", None, [], least=0)
    _limits.RANK.check(max(order, default=0))
    expect.rank_from(layer.b, x, max(order, default=0) + 1)
    if len(set(order)) < len(order):
        raise layer.bad_setting("order")
    return layout.transpose(layer.b, x, [*order, *(axis for axis in range(x.rank) if axis not in order)])


def _tile(layer: CaffeSettings, x: Value) -> Value:
    axis = expect.axis(layer.b, x, layer.integer("axis", 1))
    return layout.flatten(layer.b, layout.repeat(layer.b, x, axis, layer.count("tiles")), axis, axis + 1)


RULES: dict[str, Rule] = {
    "Split": lambda layer, x: (x,) * layer.count("tops"),
    "Slice": _slice,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Permute": _permute,
    "Tile": _tile,
}
