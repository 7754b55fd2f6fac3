"""YOLO's heads. Each gives [batch, rows * columns * anchors, 5 + classes], with no threshold and no NMS.

A row is a box's centre and size as fractions of the input, its objectness, and each class's probability times that.
"""

from collections.abc import Callable, Sequence

from nnconvert._frontends.settings import Settings
from nnconvert._layers import activation, expect, grid, layout, sliding
from nnconvert._layers.arithmetic import add, divide, multiply, power
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32


def _yolo(layer: Settings, sources: Sequence[Value]) -> Value:
    """From v3 on: anchors count pixels, and classes are logistic. With `new_coords` the layer before was logistic."""
    b, (x, image) = layer.b, expect.tensors(layer.b, tuple(sources), 2)
    anchors = _anchors(layer)
    mask = layer.integers("mask", None, list(range(len(anchors))), least=0)
    if max(mask) >= len(anchors):
        raise layer.bad_setting("mask")
    centre, size, objectness, classes = _parts(layer, x, len(mask))
    if layer.flag("new_coords"):
        size = power(b, multiply(b, size, 2), 2)
    else:
        centre, objectness, classes = (b.emit("Sigmoid", part) for part in (centre, objectness, classes))
        size = b.emit("Exp", size)
    if (stretch := layer.number("scale_x_y", 1)) != 1:
        centre = add(b, multiply(b, centre, stretch), (1 - stretch) / 2)
    return _rows(b, centre, _sized(b, size, [anchors[index] for index in mask], image), objectness, classes)


def _region(layer: Settings, sources: Sequence[Value]) -> Value:
    """v2: anchors count cells, and classes share one softmax."""
    b, x, anchors = layer.b, sources[0], _anchors(layer)
    layer.only("coords", 4)
    if not layer.flag("softmax"):
        raise b.unsupported("it has no softmax=1, and Darknet's forks then give different class scores")
    centre, size, objectness, classes = _parts(layer, x, len(anchors))
    size = _sized(b, b.emit("Exp", size), anchors, x)
    return _rows(b, b.emit("Sigmoid", centre), size, b.emit("Sigmoid", objectness), activation.softmax(b, classes, -1))


def _anchors(layer: Settings) -> list[list[float]]:
    """The first `num` widths and heights."""
    count, numbers = layer.count("num", 1), layer.get("anchors")
    if not isinstance(numbers, list) or len(numbers) < 2 * count:
        raise layer.b.unsupported(f"its anchors are not {count:,} pairs of numbers, as its num calls for")
    return [numbers[2 * index : 2 * index + 2] for index in range(count)]


def _parts(layer: Settings, x: Value, anchors: int) -> list[Value]:
    """Centres, sizes, objectness and classes, each [batch, rows, columns, anchors, its own width]."""
    b, classes = layer.b, layer.count("classes", 20)
    sliding.spatial_sizes(b, x, 2)
    if x.shape[1] != anchors * (5 + classes):
        raise b.unsupported(f"its anchors and classes call for filters={anchors * (5 + classes)} in the layer before")
    boxes = layout.unflatten(b, layout.move_axis(b, x, 1, -1), -1, (anchors, 5 + classes))
    return [layout.narrow(b, boxes, -1, start, width) for start, width in ((0, 2), (2, 2), (4, 1), (5, classes))]


def _sized(b: Builder, growth: Value, anchors: list[list[float]], measure: Value) -> Value:
    """`anchors` count cells of `measure`, of which the result is a fraction."""
    sizes = layout.unflatten(b, b.vector([side for anchor in anchors for side in anchor], FLOAT32), 0, (-1, 2))
    return multiply(b, growth, divide(b, sizes, grid.extent(b, *sliding.spatial_sizes(b, measure, 2))))


def _rows(b: Builder, centre: Value, size: Value, objectness: Value, classes: Value) -> Value:
    height, width = centre.shape[1:3]
    centre = divide(b, add(b, centre, grid.cell_positions(b, height, width)), grid.extent(b, height, width))
    return layout.flatten(b, layout.concat(b, [centre, size, objectness, multiply(b, classes, objectness)], -1), 1, 3)


RULES: dict[str, Callable[[Settings, Sequence[Value]], Value]] = {"yolo": _yolo, "region": _region}
