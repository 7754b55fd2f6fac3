"""Layers with no weights that work element by element, or reduce."""

import math
from collections.abc import Sequence

from nnconvert._frontends.caffe.settings import CaffeSettings, Rule
from nnconvert._layers import activation, expect, indexing, layout
from nnconvert._layers.arithmetic import (
    Binary,
    add,
    binary,
    combine,
    compare,
    divide,
    multiply,
    power,
    reduce,
    subtract,
    where,
)
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32, INT64

_ELTWISE: dict[str, Binary] = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}


def eltwise(layer: CaffeSettings, bottoms: Sequence[Value]) -> Value:
    op = _ELTWISE[layer.choice("operation", _ELTWISE, "SUM")]
    coefficients = layer.numbers("coeff")
    if coefficients and op == "Add":
        if len(coefficients) != len(bottoms):
            raise layer.bad_setting("coeff")
        bottoms = [multiply(layer.b, x, factor) for x, factor in zip(bottoms, coefficients, strict=True)]
    return combine(layer.b, op, bottoms)


def _relu(layer: CaffeSettings, x: Value) -> Value:
    slope = layer.number("negative_slope", 0)
    return activation.leaky_relu(layer.b, x, slope) if slope else layer.b.emit("Relu", x)


def _swish(layer: CaffeSettings, x: Value) -> Value:
    return multiply(layer.b, x, layer.b.emit("Sigmoid", multiply(layer.b, x, layer.number("beta", 1))))


def _threshold(layer: CaffeSettings, x: Value) -> Value:
    return where(layer.b, compare(layer.b, "Greater", x, layer.number("threshold", 0)), 1, 0)


def _scaled_and_shifted(layer: CaffeSettings, x: Value) -> Value:
    x, shift = multiply(layer.b, x, layer.number("scale", 1)), layer.number("shift", 0)
    return add(layer.b, x, shift) if shift else x


def _log_of_base(layer: CaffeSettings) -> float:
    base = layer.number("base", -1)
    if base != -1 and (base <= 0 or base == 1):
        raise layer.bad_setting("base")
    return 1 if base == -1 else math.log(base)


def _exp(layer: CaffeSettings, x: Value) -> Value:
    return layer.b.emit("Exp", multiply(layer.b, _scaled_and_shifted(layer, x), _log_of_base(layer)))


def _log(layer: CaffeSettings, x: Value) -> Value:
    return multiply(layer.b, layer.b.emit("Log", _scaled_and_shifted(layer, x)), 1 / _log_of_base(layer))


def _mvn(layer: CaffeSettings, x: Value) -> Value:
    """Its eps is added to the deviation, not to the variance."""
    b, first = layer.b, 1 if layer.flag("across_channels") else 2
    expect.rank_from(b, x, first + 1)
    axes = range(first, x.rank)
    y = subtract(b, x, reduce(b, "Mean", x, axes, keep=True))
    if layer.flag("normalize_variance", True):
        deviation = power(b, reduce(b, "Mean", multiply(b, y, y), axes, keep=True), 0.5)
        y = divide(b, y, add(b, deviation, layer.number("eps", 1e-9)))
    return y


def _reduction(layer: CaffeSettings, x: Value) -> Value:
    b, operation = layer.b, layer.choice("operation", ("SUM", "ASUM", "SUMSQ", "MEAN"), "SUM")
    axes = range(expect.axis(b, x, layer.integer("axis", 0)), x.rank)
    if operation in ("ASUM", "SUMSQ"):
        x = b.emit("Abs", x) if operation == "ASUM" else multiply(b, x, x)
    return multiply(b, reduce(b, "Mean" if operation == "MEAN" else "Sum", x, axes), layer.number("coeff", 1))


def _arg_max(layer: CaffeSettings, x: Value) -> Value:
    """With no axis it looks at whole samples, and may give both the indices and the values."""
    b, count, has_values = layer.b, layer.count("top_k", 1), layer.flag("out_max_val")
    if layer.has("axis"):
        indices, values = _largest(layer, x, expect.axis(b, x, layer.integer("axis")), count)
        return values if has_values else indices
    parts = _largest(layer, layout.flatten(b, x, 1), 1, count)[: 1 + has_values]
    return layout.reshape(b, layout.concat(b, parts, 1), (x.shape[0], len(parts), count, *[1] * (x.rank - 3)))


def _largest(layer: CaffeSettings, x: Value, axis: int, count: int) -> tuple[Value, Value]:
    """Indices, as floats, and values. Of equal values Caffe takes the last first, and TopK the first."""
    b = layer.b
    expect.at_least(b, x, axis, count)
    backward = indexing.flip(b, x, axis)
    shape = layout.resized(x.shape, axis, count)
    results = [(FLOAT32, shape), (INT64, shape)]
    values, from_the_end = b.emit_several("TopK", backward, b.vector([count]), results=results, axis=axis)
    return b.floats(binary(b, "Sub", b.sizes([x.shape[axis] - 1]), from_the_end, INT64)), values


def _operator(op: str) -> Rule:
    return lambda layer, x: layer.b.emit(op, x)


RULES: dict[str, Rule] = {
    "ReLU": _relu,
    "Sigmoid": _operator("Sigmoid"),
    "TanH": _operator("Tanh"),
    "AbsVal": _operator("Abs"),
    "BNLL": _operator("Softplus"),
    "ELU": lambda layer, x: activation.elu(layer.b, x, layer.number("alpha", 1)),
    "Clip": lambda layer, x: activation.clip(layer.b, x, layer.number("min"), layer.number("max")),
    "Swish": _swish,
    "Threshold": _threshold,
    "Dropout": lambda layer, x: x,
    "Power": lambda layer, x: power(layer.b, _scaled_and_shifted(layer, x), layer.number("power", 1)),
    "Exp": _exp,
    "Log": _log,
    "Softmax": lambda layer, x: activation.softmax(layer.b, x, layer.integer("axis", 1)),
    "MVN": _mvn,
    "Reduction": _reduction,
    "ArgMax": _arg_max,
}
