"""Containers, and the layers that take or give tables."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from nnconvert import _limits
from nnconvert._frontends import tables
from nnconvert._frontends.outputs import Outputs
from nnconvert._frontends.torch7.call import Call
from nnconvert._frontends.torch7.weight_norm import normalized_weight
from nnconvert._layers import arithmetic, expect, layout, pad
from nnconvert._layers.arithmetic import Binary
from nnconvert._layers.size import Dim, larger, sample
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module


def _children(c: Call) -> list[tuple[str, Module]]:
    if not c.module.children:
        raise c.b.unsupported("it holds no module")
    return list(c.module.children.items())


def _first_child(c: Call, data: Data) -> Data:
    """An old DataParallelTable holds one more copy for each further GPU."""
    return c.walk.run(*_children(c)[0], data)


def _inception(c: Call, data: Data) -> Data:
    return layout.batched(c.b, expect.tensor(c.b, data), 4, lambda x: expect.tensor(c.b, _first_child(c, x)))


def _weight_norm(c: Call, data: Data) -> Data:
    step, child = _children(c)[0]
    return c.walk.run(step, replace(child, parameters=child.parameters | {"weight": normalized_weight(c)}), data)


def _graph(c: Call, data: Data) -> Data:
    if (count := c.count("nInputs", 1)) > 1:
        expect.table(c.b, data, count)
    return c.walk.run_steps(c.module, data)


def _map_table(c: Call, data: Data) -> Data:
    """Items past the stored children get clones of the first, which have buffers of their own."""
    children, results = _children(c), []
    for position, item in enumerate(expect.table(c.b, data)):
        is_stored = position < len(children)
        c.walk.outputs = c.outputs if is_stored else Outputs(c.b, c.walk.memory)
        results.append(c.walk.run(*children[position if is_stored else 0], item))
    c.walk.outputs = c.outputs
    return tuple(results)


def _bottle(c: Call, data: Data) -> Data:
    """Merges leading axes until the child has as many as it takes, and parts them again."""
    b, memory, x = c.b, c.walk.memory, expect.tensor(c.b, data)
    last = x.rank - c.count("nInputDim")
    if last < 1:
        return _first_child(c, x)
    merged = memory.reshaped(x, layout.flatten(b, x, 0, last))
    y = expect.tensor(b, _first_child(c, merged))
    rows = x.shape[last] if y.shape[0] is merged.shape[0] else -1
    return memory.reshaped(y, layout.reshape(b, y, (*x.shape[:last], rows, *y.shape[1:])))


def _concat(c: Call, data: Data) -> Data:
    return c.outputs.in_own_buffer(tables.concat(c.walk, c.module, data, c.index("dimension")))


def _depth_concat(c: Call, data: Data) -> Data:
    """Centres smaller outputs in zeros. An odd cell goes after."""
    parts = expect.tensors(c.b, c.walk.memory.current(tables.concat_table(c.walk, c.module, data)))
    axis = c.axis(parts[0], "dimension")
    for part in parts:
        expect.rank(c.b, part, parts[0].rank)
    largest = [reduce(larger, dict.fromkeys(dims)) for dims in zip(*(part.shape for part in parts), strict=True)]
    grown = []
    for part in parts:
        room: list[Dim] = [0 if most is dim else most - dim for most, dim in zip(largest, part.shape, strict=True)]
        room[axis] = 0
        grown.append(pad.grow(c.b, part, [(cells // 2, cells - cells // 2) for cells in room]))
    return _joined(c, parts, layout.concat(c.b, grown, axis))


def _parallel(c: Call, data: Data) -> Data:
    """Each child gets one slice of the input."""
    x, children = expect.tensor(c.b, data), _children(c)
    axis = c.axis(x, "inputDimension")
    expect.size(c.b, x, axis, len(children))
    results = tuple(c.walk.run(*child, item) for child, item in zip(children, _slices(c, x, axis), strict=True))
    parts = expect.tensors(c.b, c.walk.memory.current(results))
    return _joined(c, parts, layout.concat(c.b, parts, c.index("outputDimension")))


def _joined(c: Call, parts: list[Value], result: Value) -> Value:
    c.walk.record(tuple(parts), result)
    return c.outputs.in_own_buffer(result)


def _slices(c: Call, x: Value, axis: int) -> tuple[Value, ...]:
    expect.rank_from(c.b, x, 2)
    (count,) = c.b.pin(x.shape[axis])
    _limits.GRAPH_NODES.check(count)
    slices = tuple(c.walk.memory.selected(x, axis, index) for index in range(count))
    if count > 1 and any(sample(dim) > 1 for dim in x.shape[:axis]):
        c.walk.strided.update(slices)
    return slices


def _split_table(c: Call, data: Data) -> Data:
    x = expect.tensor(c.b, data)
    return _slices(c, x, c.axis(x, "dimension"))


def _join_table(c: Call, data: Data) -> Data:
    parts = expect.tensors(c.b, data)
    return c.outputs.in_own_buffer(layout.concat(c.b, parts, c.axis(parts[0], "dimension")), parts)


def _select_table(field: str, c: Call, data: Data) -> Data:
    index = c.index(field)
    return expect.table(c.b, data, index + 1 if index >= 0 else -index)[index]


def _narrow_table(c: Call, data: Data) -> Data:
    start = c.count("offset") - 1
    end = start + c.count("length")
    return expect.table(c.b, data, end)[start:end]


def _combination(op: Binary, c: Call, data: Data) -> Data:
    """Subtraction and division read two items, whatever else the table holds."""
    parts = expect.tensors(c.b, data, 2)[:2] if op in ("Sub", "Div") else expect.tensors(c.b, data)
    result = arithmetic.combine(c.b, op, parts)
    if op == "Add" and c.flag("inplace"):
        return c.in_place(parts[0], result)
    return c.outputs.in_own_buffer(result, parts[1:])


def _scale_table(c: Call, data: Data) -> Data:
    x, scales, *_ = expect.tensors(c.b, data, 2)
    expect.rank(c.b, scales, x.rank)
    c.b.pin(*(dim for dim, full in zip(scales.shape, x.shape, strict=True) if sample(dim) == 1 < sample(full)))
    return c.outputs.in_own_buffer(arithmetic.multiply(c.b, x, scales))


CONTAINERS: dict[str, Callable[[Call, Data], Data]] = {
    "nn.Sequential": lambda c, data: c.walk.run_children(c.module, data),
    "nn.SpatialLPPooling": lambda c, data: c.walk.run_children(c.module, data),
    "nn.gModule": _graph,
    "nn.DataParallelTable": _first_child,
    "nn.GPU": _first_child,
    "nn.Inception": _inception,
    "nn.WeightNorm": _weight_norm,
    "nn.Bottle": _bottle,
    "nn.Concat": _concat,
    "nn.DepthConcat": _depth_concat,
    "nn.Parallel": _parallel,
    "nn.ConcatTable": lambda c, data: tables.concat_table(c.walk, c.module, data),
    "nn.ParallelTable": lambda c, data: tables.parallel_table(c.walk, c.module, data),
    "nn.MapTable": _map_table,
    "nn.Identity": lambda c, data: data,
    "nn.SplitTable": _split_table,
    "nn.JoinTable": _join_table,
    "nn.SelectTable": partial(_select_table, "index"),
    "nn.NarrowTable": _narrow_table,
    "nn.FlattenTable": lambda c, data: c.walk.values(expect.table(c.b, data)),
    "nn.CAddTable": partial(_combination, "Add"),
    "nn.CSubTable": partial(_combination, "Sub"),
    "nn.CMulTable": partial(_combination, "Mul"),
    "nn.CDivTable": partial(_combination, "Div"),
    "nn.CMaxTable": partial(_combination, "Max"),
    "nn.CMinTable": partial(_combination, "Min"),
    "w2nn.ScaleTable": _scale_table,
    "w2nn.AuxiliaryLossTable": lambda c, data: c.outputs.in_own_buffer(expect.tensor(c.b, _select_table("i", c, data))),
}
