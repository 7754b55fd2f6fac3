"""Containers, and the layers that take or give tables."""

from collections.abc import Callable
from functools import partial

from nnconvert._frontends import tables
from nnconvert._frontends.bigdl.settings import BigDLSettings
from nnconvert._layers import arithmetic, expect, layout
from nnconvert._layers.value import Data, Value

GRAPHS = ("Graph", "StaticGraph")


def _concat(layer: BigDLSettings, data: Data) -> Value:
    if layer.integer("dimension") < 1:
        raise layer.bad_setting("dimension")
    return tables.concat(layer.walk, layer.module, data, layer.integer("dimension") - 1)


def _time_distributed(layer: BigDLSettings, data: Data) -> Value:
    layer.only("maskZero", False)
    b, x, memory = layer.b, expect.tensor(layer.b, data), layer.walk.memory
    expect.rank_from(b, x, 3)
    y = expect.tensor(b, _held_layers(layer, 1, memory.reshaped(x, layout.flatten(b, x, 0, 1))))
    expect.rank_from(b, y, 1)
    return memory.reshaped(y, layout.reshape(b, y, (*x.shape[:2], *y.shape[1:])))


def _held_layers(layer: BigDLSettings, count: int, data: Data) -> Data:
    if len(layer.module.children) != count:
        raise layer.b.unsupported("the layers that it wraps are missing, or serve another layer too")
    return layer.walk.run_children(layer.module, data)


def _combining(op: arithmetic.Binary) -> Callable[[BigDLSettings, Data], Value]:
    return lambda layer, data: arithmetic.combine(layer.b, op, expect.tensors(layer.b, data))


def _of_first_two(op: arithmetic.Binary) -> Callable[[BigDLSettings, Data], Value]:
    return lambda layer, data: arithmetic.combine(layer.b, op, expect.tensors(layer.b, data, 2)[:2])


def _average(layer: BigDLSettings, data: Data) -> Value:
    parts = expect.tensors(layer.b, data)
    return arithmetic.divide(layer.b, arithmetic.combine(layer.b, "Add", parts), len(parts))


def _join(layer: BigDLSettings, data: Data) -> Value:
    parts = expect.tensors(layer.b, data)
    return layout.concat(layer.b, parts, layer.axis("dimension", parts[0], "nInputDims"))


def _split(layer: BigDLSettings, data: Data) -> Data:
    """Writing to a part is refused: whether that reaches the whole depends on the strides."""
    layer.only("keepDim", False)
    x = expect.tensor(layer.b, data)
    axis = layer.axis("dimension", x, "nInputDims")
    expect.rank_from(layer.b, x, 2)
    (count,) = layer.b.pin(x.shape[axis])
    return tuple(layer.walk.memory.view(x, partial(layout.select, layer.b, axis=axis, index=i)) for i in range(count))


def _select(layer: BigDLSettings, data: Data) -> Data:
    index = layer.integer("index")
    if index < 1:  # for -1, BigDL gives the item before the last, which is not what it documents
        raise layer.bad_setting("index")
    return expect.table(layer.b, data, index)[index - 1]


def _narrow(layer: BigDLSettings, data: Data) -> Data:
    offset, length = layer.integer("offset"), layer.integer("length")
    if min(offset, length) < 1:
        raise layer.bad_setting("offset" if offset < 1 else "length")
    return expect.table(layer.b, data, offset - 1 + length)[offset - 1 :][:length]


CONTAINERS: dict[str, Callable[[BigDLSettings, Data], Data]] = {
    "Sequential": lambda layer, data: layer.walk.run_children(layer.module, data),
    **dict.fromkeys(GRAPHS, lambda layer, data: layer.walk.run_steps(layer.module, data)),
    "Concat": _concat,
    "ConcatTable": lambda layer, data: tables.concat_table(layer.walk, layer.module, data),
    "ParallelTable": lambda layer, data: tables.parallel_table(layer.walk, layer.module, data),
    "TimeDistributed": _time_distributed,
    "Scale": lambda layer, data: _held_layers(layer, 2, data),
    **dict.fromkeys(("Identity", "Input", "Contiguous"), lambda layer, data: data),
    "CAddTable": _combining("Add"),
    "CMulTable": _combining("Mul"),
    "CMaxTable": _combining("Max"),
    "CMinTable": _combining("Min"),
    "CSubTable": _of_first_two("Sub"),
    "CDivTable": _of_first_two("Div"),
    "CAveTable": _average,
    "JoinTable": _join,
    "SplitTable": _split,
    "SelectTable": _select,
    "NarrowTable": _narrow,
    "FlattenTable": lambda layer, data: layer.walk.values(expect.table(layer.b, data)),
}
