"""Containers, and the layers that take or give tables."""

from collections.abc import Callable
from functools import partial

from nnconvert._frontends import tables
from nnconvert._frontends.bigdl.call import Call, Classes
from nnconvert._layers import arithmetic, expect, layout
from nnconvert._layers.value import Data, Value

GRAPHS = ("Graph", "StaticGraph")


def _concat(c: Call) -> Value:
    if c.integer("dimension") < 1:
        raise c.refusal("dimension")
    return tables.concat(c.walk, c.module, c.data, c.integer("dimension") - 1)


def _time_distributed(c: Call) -> Value:
    c.only("maskZero", False)
    b, x, memory = c.b, c.x, c.walk.memory
    expect.rank_from(b, x, 3)
    y = expect.tensor(b, _held_layers(c, 1, memory.reshaped(x, layout.flatten(b, x, 0, 1))))
    expect.rank_from(b, y, 1)
    return memory.reshaped(y, layout.reshape(b, y, (*x.shape[:2], *y.shape[1:])))


def _held_layers(c: Call, count: int, data: Data) -> Data:
    if len(c.module.children) != count:
        raise c.b.unsupported("the layers that it wraps are missing, or serve another layer too")
    return c.walk.run_children(c.module, data)


def _combining(op: arithmetic.Binary) -> Callable[[Call], Value]:
    return lambda c: arithmetic.combine(c.b, op, expect.tensors(c.b, c.data))


def _of_first_two(op: arithmetic.Binary) -> Callable[[Call], Value]:
    return lambda c: arithmetic.combine(c.b, op, expect.tensors(c.b, c.data, 2)[:2])


def _average(c: Call) -> Value:
    parts = expect.tensors(c.b, c.data)
    return arithmetic.divide(c.b, arithmetic.combine(c.b, "Add", parts), len(parts))


def _join(c: Call) -> Value:
    parts = expect.tensors(c.b, c.data)
    return layout.concat(c.b, parts, c.axis("dimension", parts[0], "nInputDims"))


def _split(c: Call) -> Data:
    """Writing to a part is refused: whether that reaches the whole depends on the strides."""
    c.only("keepDim", False)
    axis = c.axis("dimension", c.x, "nInputDims")
    expect.rank_from(c.b, c.x, 2)
    (count,) = c.b.pin(c.x.shape[axis])
    return tuple(c.walk.memory.view(c.x, partial(layout.select, c.b, axis=axis, index=i)) for i in range(count))


def _select(c: Call) -> Data:
    index = c.integer("index")
    if index < 1:  # for -1, BigDL gives the item before the last, which is not what it documents
        raise c.refusal("index")
    return expect.table(c.b, c.data, index)[index - 1]


def _narrow(c: Call) -> Data:
    offset, length = c.integer("offset"), c.integer("length")
    if min(offset, length) < 1:
        raise c.refusal("offset" if offset < 1 else "length")
    return expect.table(c.b, c.data, offset - 1 + length)[offset - 1 :][:length]


CLASSES: Classes = {
    "Sequential": lambda c: c.walk.run_children(c.module, c.data),
    **dict.fromkeys(GRAPHS, lambda c: c.walk.run_steps(c.module, c.data)),
    "Concat": _concat,
    "ConcatTable": lambda c: tables.concat_table(c.walk, c.module, c.data),
    "ParallelTable": lambda c: tables.parallel_table(c.walk, c.module, c.data),
    "TimeDistributed": _time_distributed,
    "Scale": lambda c: _held_layers(c, 2, c.data),
    **dict.fromkeys(("Identity", "Input", "Contiguous"), lambda c: c.data),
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
    "FlattenTable": lambda c: c.walk.values(expect.table(c.b, c.data)),
}
