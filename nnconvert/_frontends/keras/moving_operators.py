"""Operators that only move elements."""

from typing import Any

from nnconvert._frontends.keras import norms, shaping
from nnconvert._frontends.keras.arguments import flattened
from nnconvert._frontends.keras.settings import CallRule, KerasSettings, Rule
from nnconvert._frontends.settings import LARGEST
from nnconvert._layers import channels_last, expect, indexing, layout, pad
from nnconvert._layers.size import Dim, known, product, sample
from nnconvert._layers.value import Data, Value

_PAD_MODES: dict[str, pad.Mode] = {"constant": "constant", "reflect": "reflect"}


def _of_one(rule: Rule) -> CallRule:
    return lambda op: rule(op, op.input("0", "x"))


def _parts(op: KerasSettings) -> list[Value]:
    return [op.as_value(item) for item in flattened(op.get(op.named("0", "xs", "x")))] or op.inputs()


def _stack(op: KerasSettings) -> Value:
    axis = op.integer("axis", 0)
    return layout.concat(op.b, [layout.unsqueeze(op.b, x, axis) for x in _parts(op)], axis)


def _split(op: KerasSettings) -> Data:
    b, x = op.b, op.input("0", "x")
    axis, name = expect.axis(b, x, op.integer("axis", 0)), op.named("indices_or_sections", "num_or_size_splits")
    if not isinstance(op.get(name), list):
        expect.multiple(b, x, axis, count := op.count(name))
        size = x.shape[axis] // count
        return tuple(layout.narrow(b, x, axis, size * index, size) for index in range(count))
    ends = op.integers(name)
    if name == "num_or_size_splits":
        expect.size(b, x, axis, sum(ends))
        ends = tuple(sum(ends[: index + 1]) for index in range(len(ends) - 1))
    return tuple(
        indexing.take_slice(b, x, axis, slice(*bounds)) for bounds in zip((0, *ends), (*ends, None), strict=True)
    )


def _unstack(op: KerasSettings) -> Data:
    op.ignore("num")
    return layout.unstack(op.b, op.input("0", "x"), op.integer("axis", 0))


def _reshape(op: KerasSettings, x: Value) -> Value:
    """A first size of -1 is the batch, if the others leave just that."""
    shape: list[Dim] = [*op.integers(op.named("newshape", "shape", "new_shape"), least=-1)]
    rest = [dim for dim in x.shape[1:] if known(dim)]
    if shape[:1] == [-1] and len(rest) == x.rank - 1 and _count(rest) == _count(shape[1:]):
        shape[0] = x.shape[0]
    return layout.reshape(op.b, x, shape)


def _count(dims: list[Dim]) -> int:
    return sample(product(dims))


def _transpose(op: KerasSettings, x: Value) -> Value:
    name = op.named("axes", "perm")
    order = op.integers(name, default=[*range(x.rank)][::-1], least=-x.rank)
    return shaping.permute(op, x, [expect.axis(op.b, x, axis) for axis in order], name)


def _squeeze(op: KerasSettings, x: Value) -> Value:
    for axis in reversed(norms.axes_of(op, x, default=[axis for axis, dim in enumerate(x.shape) if known(dim) == 1])):
        x = layout.squeeze(op.b, x, axis)
    return x


def _flip(op: KerasSettings, x: Value) -> Value:
    for axis in norms.axes_of(op, x, default=[*range(x.rank)]):
        x = indexing.flip(op.b, x, axis)
    return x


def _index(op: KerasSettings, x: Value) -> Value:
    name = op.named("1", "key", "slice_spec")
    key = op.get(name) if isinstance(op.get(name), list) else [op.get(name)]
    if not all(map(_is_basic, key)):
        raise op.b.unsupported("its index is computed as the model runs, or picks by a list")
    return indexing.index(op.b, x, key)


def _is_basic(item: Any) -> bool:
    numbers = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    return item is Ellipsis or all(n is None or (type(n) is int and abs(n) <= LARGEST) for n in numbers)


def _pad(op: KerasSettings, x: Value) -> Value:
    mode = _PAD_MODES.get(str(op.get("mode", "constant")).lower())
    if mode is None:
        raise op.bad_setting("mode")
    margins = shaping.margins(op, op.named("pad_width", "paddings"), x.rank)
    return pad.pad(op.b, op.floats(x), margins, mode, op.number(op.named("constant_values", "1"), 0))


def _tile(op: KerasSettings, x: Value) -> Value:
    counts = op.integers(op.named("repeats", "multiples"))
    expect.rank(op.b, x, len(counts))
    shape = [dim * count for dim, count in zip(x.shape, counts, strict=True)]
    return op.b.emit("Tile", op.floats(x), op.b.vector(counts), shape=shape)


def _broadcast(op: KerasSettings, x: Value) -> Value:
    """A size that is not stated stays as it is."""
    sizes = op.items("shape", x.rank)
    if not all(size is None or (type(size) is int and 0 < size <= LARGEST) for size in sizes):
        raise op.bad_setting("shape")
    shape = [size if size and known(dim) == 1 else dim for size, dim in zip(sizes, x.shape, strict=True)]
    return op.b.emit("Expand", x, op.b.sizes(shape), shape=shape)


def _resize(op: KerasSettings, x: Value) -> Value:
    op.ignore("fill_mode", "fill_value")
    sizes, method = op.integers("size", 2), op.named("interpolation", "method")
    return op.on_maps(op.floats(x), 2, lambda maps: shaping.resized(op, maps, sizes, method))


def _depth_to_space(op: KerasSettings, x: Value) -> Value:
    b, block = op.b, op.count("block_size")
    op.only("data_format", "NHWC" if op.is_before(3) else "channels_last")
    expect.rank(b, x, 4)
    expect.multiple(b, x, 3, block * block)
    batch, height, width, channels = x.shape
    shape = (batch, channels // (block * block), height * block, width * block)
    return channels_last.apply(b, op.floats(x), lambda maps: b.emit("DepthToSpace", maps, shape=shape, blocksize=block))


_ROWS: dict[str, CallRule] = {
    "concatenate concat": lambda op: channels_last.concat(op.b, _parts(op), op.integer("axis", 0)),
    "stack": _stack,
    "split": _split,
    "unstack": _unstack,
    "reshape": _of_one(_reshape),
    "transpose": _of_one(_transpose),
    "swapaxes": _of_one(lambda op, x: layout.swap_axes(op.b, x, op.integer("axis1"), op.integer("axis2"))),
    "moveaxis": _of_one(lambda op, x: layout.move_axis(op.b, x, op.integer("source"), op.integer("destination"))),
    "expand_dims": _of_one(lambda op, x: layout.unsqueeze(op.b, x, op.integer("axis"))),
    "squeeze": _of_one(_squeeze),
    "flip reverse": _of_one(_flip),
    "get_item": _of_one(_index),
    "pad": _of_one(_pad),
    "tile": _of_one(_tile),
    "broadcast_to": _of_one(_broadcast),
    "resize": _of_one(_resize),
    "depth_to_space": _of_one(_depth_to_space),
}
OPERATORS = {name: rule for names, rule in _ROWS.items() for name in names.split()}
