"""The SSD fork's DetectionOutput: decoding boxes, and keeping the best of those that overlap."""

from collections.abc import Sequence

from nnconvert import _limits
from nnconvert._frontends.caffe.settings import CaffeSettings
from nnconvert._layers import activation, expect, layout
from nnconvert._layers.arithmetic import add, binary, compare, filled, multiply, positions, subtract
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Dim, Dims, counted, larger, product, sample
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32, INT64

_DROPPED = -3.4028234663852886e38  # the score of a box that is not kept
_ADAPTIVE_ABOVE = 0.5


def detection_output(layer: CaffeSettings, bottoms: Sequence[Value]) -> Value:
    """[1, 1, detections, 7]: image, label, score and corners, by image, then label, then falling score."""
    b, classes = layer.b, layer.count("num_classes")
    _limits.GRAPH_NODES.check(classes)
    labels = [label for label in range(classes) if label != layer.integer("background_label_id", 0)]
    if not labels:
        raise layer.bad_setting("num_classes")
    offsets, confidences, priors = map(b.floats, bottoms)
    boxes = _boxes(layer, offsets, priors, classes)
    if layer.flag("clip"):  # OpenCV's, which its face detector sets
        boxes = activation.clip(b, boxes, 0, 1)
    scores = _by_class(b, confidences, boxes.shape[2], classes, 1)
    scores, boxes = (_of_labels(b, each, labels) for each in (layout.squeeze(b, scores, 3), boxes))
    scores, order = _best(b, scores, layer.integer("top_k", -1))
    boxes = _expanded(b, boxes, (*scores.shape[:2], *boxes.shape[2:]))
    order = _expanded(b, layout.unsqueeze(b, order, 3), (*order.shape, 4))
    boxes = b.emit("GatherElements", boxes, order, shape=order.shape, axis=2)
    kept, most = _best_of_each_image(b, _suppressed(layer, boxes, scores), layer.integer("keep_top_k", -1))
    rows = _rows(b, labels, boxes, scores, kept, counted(most))
    return layout.unsqueeze(b, layout.unsqueeze(b, rows, 0), 0)


def _by_class(b: Builder, x: Value, priors: Dim, classes: int, width: int) -> Value:
    """[batch, classes, priors, width], from an input that runs over the priors first."""
    x = layout.flatten(b, x, 1)
    expect.same_size(b, x, 1, priors * (classes * width))
    shape = (x.shape[0], priors, classes, width)
    return layout.swap_axes(b, b.emit("Reshape", x, b.vector([0, -1, classes, width]), shape=shape), 1, 2)


def _boxes(layer: CaffeSettings, offsets: Value, priors: Value, classes: int) -> Value:
    """The decoded corners, [batch, classes or 1, priors, 4]."""
    b = layer.b
    priors = layout.select(b, layout.flatten(b, priors, 2), 0, 0)
    corners, variances = (layout.unflatten(b, layout.select(b, priors, 0, row), 0, (-1, 4)) for row in (0, 1))
    offsets = _by_class(b, offsets, corners.shape[0], 1 if layer.flag("share_location", True) else classes, 4)
    if not layer.flag("variance_encoded_in_target"):
        offsets = multiply(b, offsets, variances)
    code = layer.choice("code_type", ("CORNER", "CENTER_SIZE", "CORNER_SIZE"), "CORNER")
    if code == "CORNER":
        return add(b, offsets, corners)
    start, end = _halves(b, corners)
    size = subtract(b, end, start)
    if code == "CORNER_SIZE":
        return add(b, multiply(b, offsets, layout.concat(b, [size, size], 1)), corners)
    shift, growth = _halves(b, offsets)
    centre = add(b, multiply(b, shift, size), multiply(b, add(b, start, end), 0.5))
    reach = multiply(b, b.emit("Exp", growth), multiply(b, size, 0.5))
    return layout.concat(b, [subtract(b, centre, reach), add(b, centre, reach)], 3)


def _halves(b: Builder, boxes: Value) -> tuple[Value, Value]:
    return layout.narrow(b, boxes, -1, 0, 2), layout.narrow(b, boxes, -1, 2, 2)


def _of_labels(b: Builder, x: Value, labels: list[int]) -> Value:
    """Without the background, unless all classes share axis 1."""
    return x if sample(x.shape[1]) == 1 else layout.take(b, x, 1, b.vector(labels))


def _expanded(b: Builder, x: Value, shape: Dims) -> Value:
    return b.emit("Expand", x, b.sizes(shape), shape=shape)


def _best(b: Builder, scores: Value, most: int) -> list[Value]:
    """The highest scores of the last axis, falling, and where they stood. A negative `most` takes all."""
    if most == 0:
        raise b.unsupported("it keeps no boxes")
    size = scores.shape[-1]
    count = size if most < 0 else size + most - larger(size, most)
    shape = (*scores.shape[:-1], count)
    return b.emit_several("TopK", scores, b.sizes([count]), results=[(FLOAT32, shape), (INT64, shape)], axis=-1)


def _suppressed(layer: CaffeSettings, boxes: Value, scores: Value) -> Value:
    """The scores of each image in one row, without those too low and those of boxes that overlap a better one."""
    b, overlap = layer.b, layer.number("nms_threshold", 0.3)
    if overlap < 0:
        raise layer.bad_setting("nms_threshold")
    if overlap > _ADAPTIVE_ABOVE:
        layer.only("eta", 1)
    # To Caffe a box whose corners have crossed is empty, where ONNX would turn it round.
    start, end = _halves(b, boxes)
    boxes = layout.flatten(b, layout.concat(b, [start, binary(b, "Max", start, end)], 3), 0, 1)
    groups, count = layout.unsqueeze(b, layout.flatten(b, scores, 0, 1), 1), scores.shape[2]
    limits = [b.vector([each], FLOAT32) for each in (min(overlap, 1), layer.number("confidence_threshold", _DROPPED))]
    shape = (counted(sample(product(scores.shape))), 3)
    chosen = b.emit("NonMaxSuppression", boxes, groups, b.sizes([count]), *limits, shape=shape, dtype=INT64)
    first_of_group = binary(b, "Mul", layout.select(b, chosen, 1, 0), b.sizes([count]), INT64)
    places = b.emit("Add", first_of_group, layout.select(b, chosen, 1, 2), dtype=INT64)
    flat = layout.flatten(b, scores, 0)
    kept = b.emit("ScatterElements", filled(b, flat.shape, _DROPPED), places, layout.take(b, flat, 0, places))
    return layout.reshape(b, kept, (scores.shape[0], product(scores.shape[1:])))


def _best_of_each_image(b: Builder, scores: Value, most: int) -> tuple[Value, int]:
    """The scores without those past the `most` best of their row, and how many can be left in all."""
    if most < 0:
        return scores, sample(product(scores.shape))
    values, places = _best(b, scores, most)
    kept = b.emit("ScatterElements", filled(b, scores.shape, _DROPPED), places, values, axis=1)
    return kept, sample(product(values.shape))


def _rows(b: Builder, labels: list[int], boxes: Value, scores: Value, kept: Value, count: Dim) -> Value:
    """One row for each kept box. If the whole batch has none, each image gets a row of its number and -1."""
    batch = scores.shape[0]
    images = layout.unsqueeze(b, b.floats(positions(b, batch)), 1)
    columns = [layout.unsqueeze(b, images, 1), layout.unsqueeze(b, b.vector(labels, FLOAT32), 1), scores]
    columns = [layout.unsqueeze(b, _expanded(b, column, scores.shape), 3) for column in columns]
    table = layout.flatten(b, layout.concat(b, [*columns, boxes], 3), 0, 2)
    is_kept = compare(b, "Greater", layout.flatten(b, kept, 0), _DROPPED)
    places = b.emit("NonZero", is_kept, shape=(1, count), dtype=INT64)
    found = layout.take(b, table, 0, layout.select(b, places, 0, 0))
    has_none = b.cast(compare(b, "Equal", b.sizes([count]), 0, INT64), INT64)
    blanks = layout.concat(b, [images, filled(b, (batch, 6), -1)], 1)
    blanks = b.emit("Slice", blanks, b.vector([0]), binary(b, "Mul", has_none, b.sizes([batch]), INT64), b.vector([0]))
    return b.emit("Concat", found, blanks, shape=(counted(sample(count)), 7), axis=0)
