"""Containers, and the layers that take or give tables."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce

from nnconvert import _limits
from nnconvert._frontends import tables
from nnconvert._frontends.torch7.settings import Torch7Settings
from nnconvert._frontends.walk import Outputs
from nnconvert._layers import arithmetic, expect, layout, pad
from nnconvert._layers.arithmetic import Binary
from nnconvert._layers.size import Dim, larger, sample
from nnconvert._layers.value import Data, Value
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.module import Module
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor

_WEIGHT_NORM_EPS = 1e-4  # under the root


def _children(layer: Torch7Settings) -> list[tuple[str, Module]]:
    if not layer.module.children:
        raise layer.b.unsupported("it holds no module")
    return list(layer.module.children.items())


def _first_child(layer: Torch7Settings, data: Data) -> Data:
    """An old DataParallelTable holds one more copy for each further GPU."""
    return layer.walk.run(*_children(layer)[0], data)


def _inception(layer: Torch7Settings, data: Data) -> Data:
    b = layer.b
    return layout.batched(b, expect.tensor(b, data), 4, lambda x: expect.tensor(b, _first_child(layer, x)))


def _weight_norm(layer: Torch7Settings, data: Data) -> Data:
    step, child = _children(layer)[0]
    parameters = child.parameters | {"weight": _normalized_weight(layer)}
    return layer.walk.run(step, replace(child, parameters=parameters), data)


def _normalized_weight(layer: Torch7Settings) -> Tensor:
    """The child's weight, which nn.WeightNorm saves as a direction `v` and a length `g` for each output."""
    directions, lengths = layer.tensor("v"), layer.tensor("g")
    shape, output_axis = layer.sizes("viewOut"), layer.count("outputDim") - 1  # viewOut has the outputs first
    if math.prod(shape) != directions.numel or shape[:1] != (lengths.numel,) or output_axis >= len(shape):
        raise layer.b.unsupported("its v, g and viewOut do not fit together")

    def produce() -> Iterator[Bytes]:
        from nnconvert._model.arrays import array_bytes, to_array

        rows = to_array(directions).astype("float32", copy=False).reshape(lengths.numel, -1)
        norms = ((rows * rows).sum(axis=1) + _WEIGHT_NORM_EPS) ** 0.5
        rows *= (to_array(lengths).reshape(-1) / norms)[:, None]
        yield array_bytes(rows)

    order = list(range(1, len(shape)))
    order.insert(output_axis, 0)
    return Tensor.computed(FLOAT32, shape, produce).permute(order)


def _graph(layer: Torch7Settings, data: Data) -> Data:
    if (count := layer.count("nInputs", 1)) > 1:
        expect.table(layer.b, data, count)
    return layer.walk.run_steps(layer.module, data)


def _map_table(layer: Torch7Settings, data: Data) -> Data:
    """Items past the stored children get clones of the first, which have buffers of their own."""
    children, outputs, results = _children(layer), layer.walk.outputs, []
    for position, item in enumerate(expect.table(layer.b, data)):
        is_stored = position < len(children)
        layer.walk.outputs = outputs if is_stored else Outputs(layer.b, layer.walk.memory)
        results.append(layer.walk.run(*children[position if is_stored else 0], item))
    layer.walk.outputs = outputs
    return tuple(results)


def _bottle(layer: Torch7Settings, data: Data) -> Data:
    """Merges leading axes until the child has as many as it takes, and parts them again."""
    b, memory, x = layer.b, layer.walk.memory, expect.tensor(layer.b, data)
    last = x.rank - layer.count("nInputDim")
    if last < 1:
        return _first_child(layer, x)
    merged = memory.reshaped(x, layout.flatten(b, x, 0, last))
    y = expect.tensor(b, _first_child(layer, merged))
    rows = x.shape[last] if y.shape[0] is merged.shape[0] else -1
    return memory.reshaped(y, layout.reshape(b, y, (*x.shape[:last], rows, *y.shape[1:])))


def _concat(layer: Torch7Settings, data: Data) -> Data:
    return layer.walk.outputs.in_own_buffer(tables.concat(layer.walk, layer.module, data, layer.index("dimension")))


def _depth_concat(layer: Torch7Settings, data: Data) -> Data:
    """Centres smaller outputs in zeros. An odd element goes after."""
    parts = expect.tensors(layer.b, layer.walk.memory.current(tables.concat_table(layer.walk, layer.module, data)))
    axis = layer.axis("dimension", parts[0])
    for part in parts:
        expect.rank(layer.b, part, parts[0].rank)
    largest = [reduce(larger, dict.fromkeys(dims)) for dims in zip(*(part.shape for part in parts), strict=True)]
    grown = []
    for part in parts:
        room: list[Dim] = [0 if most is dim else most - dim for most, dim in zip(largest, part.shape, strict=True)]
        room[axis] = 0
        grown.append(pad.grow(layer.b, part, [(gap // 2, gap - gap // 2) for gap in room]))
    return _joined(layer, parts, layout.concat(layer.b, grown, axis))


def _parallel(layer: Torch7Settings, data: Data) -> Data:
    """Each child gets one slice of the input."""
    x, children = expect.tensor(layer.b, data), _children(layer)
    axis = layer.axis("inputDimension", x)
    expect.size(layer.b, x, axis, len(children))
    results = tuple(layer.walk.run(*child, item) for child, item in zip(children, _slices(layer, x, axis), strict=True))
    parts = expect.tensors(layer.b, layer.walk.memory.current(results))
    return _joined(layer, parts, layout.concat(layer.b, parts, layer.index("outputDimension")))


def _joined(layer: Torch7Settings, parts: list[Value], result: Value) -> Value:
    layer.walk.record(tuple(parts), result)
    return layer.walk.outputs.in_own_buffer(result)


def _slices(layer: Torch7Settings, x: Value, axis: int) -> tuple[Value, ...]:
    expect.rank_from(layer.b, x, 2)
    (count,) = layer.b.pin(x.shape[axis])
    _limits.GRAPH_NODES.check(count)
    slices = tuple(layer.walk.memory.selected(x, axis, index) for index in range(count))
    if count > 1 and any(sample(dim) > 1 for dim in x.shape[:axis]):
        layer.walk.strided.update(slices)
    return slices


def _split_table(layer: Torch7Settings, data: Data) -> Data:
    x = expect.tensor(layer.b, data)
    return _slices(layer, x, layer.axis("dimension", x))


def _join_table(layer: Torch7Settings, data: Data) -> Data:
    parts = expect.tensors(layer.b, data)
    return layer.walk.outputs.in_own_buffer(layout.concat(layer.b, parts, layer.axis("dimension", parts[0])), parts)


def _select_table(field: str, layer: Torch7Settings, data: Data) -> Data:
    index = layer.index(field)
    return expect.table(layer.b, data, index + 1 if index >= 0 else -index)[index]


def _narrow_table(layer: Torch7Settings, data: Data) -> Data:
    start = layer.count("offset") - 1
    end = start + layer.count("length")
    return expect.table(layer.b, data, end)[start:end]


def _combination(op: Binary, layer: Torch7Settings, data: Data) -> Data:
    """Subtraction and division read two items, whatever else the table holds."""
    parts = expect.tensors(layer.b, data, 2)[:2] if op in ("Sub", "Div") else expect.tensors(layer.b, data)
    result = arithmetic.combine(layer.b, op, parts)
    if op == "Add" and layer.flag("inplace"):
        return layer.in_place(parts[0], result)
    return layer.walk.outputs.in_own_buffer(result, parts[1:])


def _scale_table(layer: Torch7Settings, data: Data) -> Data:
    x, scales, *_ = expect.tensors(layer.b, data, 2)
    expect.rank(layer.b, scales, x.rank)
    layer.b.pin(*(dim for dim, full in zip(scales.shape, x.shape, strict=True) if sample(dim) == 1 < sample(full)))
    return layer.walk.outputs.in_own_buffer(arithmetic.multiply(layer.b, x, scales))


CONTAINERS: dict[str, Callable[[Torch7Settings, Data], Data]] = {
    "nn.Sequential": lambda layer, data: layer.walk.run_children(layer.module, data),
    "nn.SpatialLPPooling": lambda layer, data: layer.walk.run_children(layer.module, data),
    "nn.gModule": _graph,
    "nn.DataParallelTable": _first_child,
    "nn.GPU": _first_child,
    "nn.Inception": _inception,
    "nn.WeightNorm": _weight_norm,
    "nn.Bottle": _bottle,
    "nn.Concat": _concat,
    "nn.DepthConcat": _depth_concat,
    "nn.Parallel": _parallel,
    "nn.ConcatTable": lambda layer, data: tables.concat_table(layer.walk, layer.module, data),
    "nn.ParallelTable": lambda layer, data: tables.parallel_table(layer.walk, layer.module, data),
    "nn.MapTable": _map_table,
    "nn.Identity": lambda layer, data: data,
    "nn.SplitTable": _split_table,
    "nn.JoinTable": _join_table,
    "nn.SelectTable": partial(_select_table, "index"),
    "nn.NarrowTable": _narrow_table,
    "nn.FlattenTable": lambda layer, data: layer.walk.values(expect.table(layer.b, data)),
    "nn.CAddTable": partial(_combination, "Add"),
    "nn.CSubTable": partial(_combination, "Sub"),
    "nn.CMulTable": partial(_combination, "Mul"),
    "nn.CDivTable": partial(_combination, "Div"),
    "nn.CMaxTable": partial(_combination, "Max"),
    "nn.CMinTable": partial(_combination, "Min"),
    "w2nn.ScaleTable": _scale_table,
    "w2nn.AuxiliaryLossTable": lambda layer, data: layer.walk.outputs.in_own_buffer(
        expect.tensor(layer.b, _select_table("i", layer, data))
    ),
}
