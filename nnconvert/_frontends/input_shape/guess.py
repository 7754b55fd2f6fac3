"""Chooses, among the input shapes that fit, the one that the model was most likely made for."""

import math
from collections.abc import Sequence
from itertools import chain

from nnconvert._frontends.input_shape.probing import Lowering, Shapes, resized, shapes_of
from nnconvert._frontends.input_shape.search import TRIAL_BATCH, USUAL_SIZES, find_shapes, usual_shape
from nnconvert._layers.errors import ShapeError, Wanted
from nnconvert._layers.receptive_field import trace
from nnconvert._model.graph import Graph, Port
from nnconvert._model.module import DeclaredInput
from nnconvert._model.tensor import Shape

_USUAL_CHANNELS = 3
_AN_IMAGE = (None, _USUAL_CHANNELS, None, None)
_SMALLEST_IMAGE = 8
# VGG-16's largest layer has 3 million values. A model that enlarges its input gets a smaller one.
_MOST_VALUES_IN_A_LAYER = 1 << 23


def guess(lowering: Lowering, hints: Sequence[Shapes] = ()) -> Graph | None:
    """The graph at the likeliest shapes; None if none fit. `hints` are shapes to start from."""
    for wanted in (_keeping_the_batch(lowering), lowering):
        for start in (*hints, (usual_shape(2),)):
            if shapes := find_shapes(wanted, start):
                return _with_one_sample(lowering, _with_usual_sizes(wanted, _as_image(wanted, lowering(shapes))))
    return None


def guess_free_axes(lowering: Lowering, declared: Sequence[Port]) -> Graph | None:
    """The graph at shapes that fit, for a model that states its inputs' ranks and some of their sizes."""
    start = usual_shapes(declared)
    # Some writers give one name to axes that differ, so the names may have to be left aside.
    for wanted in (lambda shapes: lowering(_as_declared(declared, shapes)), lowering):
        if shapes := find_shapes(wanted, start):
            return wanted(shapes)
    return None


def usual_shapes(declared: Sequence[Port]) -> Shapes:
    """A guess that asks nothing of the layers: one sample, and the usual size on the other free axes."""
    return _as_declared(declared, [_filled(port.axes) for port in declared])


def _as_declared(declared: Sequence[Port], shapes: Sequence[Shape]) -> Shapes:
    """The shapes with their stated sizes, and with one size for each name: that of a leading axis, or its first."""
    axes = [list(zip(port.axes, shape, strict=False)) for port, shape in zip(declared, shapes, strict=False)]
    # As in ["?", 3, "?", "?"], where the name only says that an axis is free.
    placeholders = {port.axes[0] for port in declared if len(port.axes) > 2 and port.axes[0] in port.axes[1:]}
    sizes: dict[int | str | None, int] = {}
    for axis, size in chain(*(each[:1] for each in axes), *axes):
        if axis is not None and axis not in placeholders:
            sizes.setdefault(axis, size)
    return tuple(
        tuple(axis if isinstance(axis, int) else sizes.get(axis, size) for axis, size in each) for each in axes
    )


def declared_shapes(declared: Sequence[DeclaredInput]) -> Shapes | None:
    """The shapes that a file states in full, but for the batch, which is then 1."""
    if any(each.shape is None or None in each.shape[1:] for each in declared):
        return None
    return tuple(_filled(each.shape or ()) for each in declared)


def guess_declared(lowering: Lowering, declared: Sequence[DeclaredInput]) -> Graph | None:
    """The graph at shapes that fit, for stored layers whose file states no more than a part of them."""
    start = tuple(_filled(_AN_IMAGE if each.shape is None else each.shape) for each in declared)
    shapes = find_shapes(lowering, start)
    return lowering(shapes) if shapes else None


def _filled(axes: Sequence[int | str | None]) -> Shape:
    usual = (1, *[USUAL_SIZES.get(len(axes), 1)] * len(axes))
    return tuple(axis if isinstance(axis, int) else size for axis, size in zip(axes, usual, strict=False))


def attempt(lowering: Lowering, shapes: Shapes) -> Graph | None:
    try:
        return lowering(shapes)
    except ShapeError:
        return None


def _keeping_the_batch(lowering: Lowering) -> Lowering:
    """A lowering that also refuses shapes for which a layer mistakes the batch axis, or spills others into it."""

    def lower(shapes: Sequence[Shape]) -> Graph:
        graph = lowering(shapes)
        first, output = graph.inputs[0], graph.outputs[0].shape
        if "batch" not in first.axes:
            wanted = Wanted(input_axes=((0, 0),))
        elif first.axes[0] == "batch" and output[:1] != first.shape[:1]:
            wanted = Wanted(axis=0, size=first.shape[0], found=output[0] if output else 1)
        else:
            return graph
        raise ShapeError(f"{shapes} loses its batch axis", "", output, wanted, len(graph.layers))

    return lower


def _as_image(lowering: Lowering, graph: Graph) -> Graph:
    """A model that starts by flattening 784 values was made for [1, 28, 28]."""
    (batch, *sizes), *others = shapes_of(graph)
    if len(sizes) == 1 and graph.layers and graph.layers[0].module.type == "Flatten":
        for channels in (1, _USUAL_CHANNELS):
            side = math.isqrt(sizes[0] // channels)
            if side >= _SMALLEST_IMAGE and channels * side * side == sizes[0]:
                return attempt(lowering, ((batch, channels, side, side), *others)) or graph
    return graph


def _with_usual_sizes(lowering: Lowering, graph: Graph) -> Graph:
    """The graph with usual sizes on the axes that no layer has asked anything of."""
    spatial, _ = trace(graph)
    for index, port in enumerate(graph.inputs):
        others = [axis for axis in range(1, len(port.shape)) if axis not in spatial]
        if spatial and len(others) == 1 and isinstance(port.axes[others[0]], str):
            graph = attempt(lowering, resized(shapes_of(graph), [(index, others[0])], _USUAL_CHANNELS)) or graph
    free = [
        (index, axis)
        for index, port in enumerate(graph.inputs)
        for axis in range(1, len(port.shape))
        if port.shape[axis] == USUAL_SIZES.get(len(port.shape)) and (axis in spatial or not spatial)
    ]
    if _starts_from_a_code(graph):
        return attempt(lowering, resized(shapes_of(graph), free, 1)) or graph
    for size in (64, 32, 16, 8, 4):
        largest = max(math.prod(port.shape) for layer in graph.layers for port in layer.outputs) if graph.layers else 0
        if free and largest > _MOST_VALUES_IN_A_LAYER * TRIAL_BATCH:
            graph = attempt(lowering, resized(shapes_of(graph), free, size)) or graph
    return graph


def _starts_from_a_code(graph: Graph) -> bool:
    """A generator's first layer spreads a single element over its kernel."""
    window = graph.layers[0].window if graph.layers else None
    return bool(window and window.transposed and max(window.stride) == 1 and not any(map(any, window.pads)))


def _with_one_sample(lowering: Lowering, graph: Graph) -> Graph:
    """The graph for a batch of one, unless that would change what the model does."""
    batch = [(index, port.axes.index("batch")) for index, port in enumerate(graph.inputs) if "batch" in port.axes]
    sequence = [(index, 0) for index, axis in batch if axis]  # where that comes first
    single = attempt(lowering, resized(resized(shapes_of(graph), batch, 1), sequence, USUAL_SIZES[2]))
    return single if single and _declared(single) == _declared(graph) else graph


def _declared(graph: Graph) -> list[object]:
    return [port.axes for port in (*graph.inputs, *graph.outputs)]
