"""Operators that compute. Keras 3 stores each as a class of its own, Keras 2 as the name of a TensorFlow function."""

from collections.abc import Callable
from functools import partial

from nnconvert._frontends.keras import activations, norms
from nnconvert._frontends.keras.activations import Function, operator
from nnconvert._frontends.keras.settings import CallRule, KerasSettings, Rule
from nnconvert._layers import activation, channels_last, expect, layout, products
from nnconvert._layers.arithmetic import (
    Binary,
    Comparison,
    Reduction,
    binary,
    compare,
    divide,
    filled,
    multiply,
    reduce,
    subtract,
    where,
)
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value
from nnconvert._model.dtype import BOOL, BY_NAME, INT32, INT64

_NAMED_AS_IN_ONNX = ("abs", "exp", "log", "sqrt", "sin", "cos", "sign", "floor", "ceil", "round", "erf")
_FIRST, _SECOND = ("0", "x", "x1"), ("1", "y", "x2", "b", "bias")


def on_floats(rule: Rule) -> CallRule:
    return lambda op: rule(op, op.operand(*_FIRST))


def _unary(function: Function) -> CallRule:
    return on_floats(lambda op, x: activations.each_element(op, x, function))


def _of_two(compute: Callable[[Builder, Value, Value], Value]) -> CallRule:
    return lambda op: channels_last.elementwise(
        op.b, [op.operand(*_FIRST), op.operand(*_SECOND)], partial(compute, op.b)
    )


def _arithmetic(name: Binary) -> CallRule:
    return _of_two(lambda b, left, right: binary(b, name, left, right))


def _comparison(name: Comparison) -> CallRule:
    return _of_two(lambda b, left, right: compare(b, name, left, right))


def _is_true(b: Builder, x: Value) -> Value:
    return compare(b, "Greater", b.emit("Abs", x), 0)


def _squared(b: Builder, x: Value) -> Value:
    return multiply(b, x, x)


def _bias_add(op: KerasSettings) -> Value:
    op.only("data_format", "NHWC")
    return expect.tensor(op.b, _arithmetic("Add")(op))


def _where(op: KerasSettings) -> Value:
    b, operands = op.b, [op.operand("0"), op.operand("1", "x", "x1"), op.operand("2", "y", "x2")]
    return channels_last.elementwise(b, operands, lambda condition, x, y: where(b, _is_true(b, condition), x, y))


def _clip(op: KerasSettings, x: Value) -> Value:
    lowest, highest = op.number(op.named("x_min", "clip_value_min")), op.number(op.named("x_max", "clip_value_max"))
    return activations.each_element(op, x, lambda b, x: activation.clip(b, x, lowest, highest))


def _cast(op: KerasSettings) -> Value:
    """Floats of every width are computed in float32."""
    b, x, dtype = op.b, op.input(*_FIRST), BY_NAME.get(str(op.get("dtype")))
    if dtype is None or dtype.kind not in ("float", "int", "uint", "bool"):
        raise op.bad_setting("dtype")
    return op.floats(x) if dtype.kind == "float" else b.cast(x, dtype)


def _reduction(compute: Callable[[Builder, Value, list[int], bool], Value]) -> CallRule:
    def rule(op: KerasSettings, x: Value) -> Value:
        return compute(
            op.b, x, norms.axes_of(op, x, default=[*range(x.rank)]), op.flag(op.named("keepdims", "keep_dims"))
        )

    return on_floats(rule)


def _reducing(name: Reduction) -> CallRule:
    return _reduction(lambda b, x, axes, keep: reduce(b, name, x, axes, keep))


def _truth(name: Reduction) -> CallRule:
    return _reduction(lambda b, x, axes, keep: _is_true(b, reduce(b, name, b.emit("Abs", x), axes, keep)))


def _variance(b: Builder, x: Value, axes: list[int], keep: bool) -> Value:
    return reduce(b, "Mean", _squared(b, subtract(b, x, reduce(b, "Mean", x, axes, keep=True))), axes, keep)


def _argmax(op: KerasSettings, x: Value) -> Value:
    b, axis, keep = op.b, expect.axis(op.b, x, op.integer("axis")), op.flag("keepdims")
    shape = layout.resized(x.shape, axis, 1) if keep else layout.without(x.shape, axis)
    found = b.emit("ArgMax", x, shape=shape, dtype=INT64, axis=axis, keepdims=int(keep))
    is_narrow = op.choice("output_type", ("int32", "int64"), "int64" if op.is_before(3) else "int32") == "int32"
    return b.cast(found, INT32) if is_narrow else found


def _normalize(op: KerasSettings, x: Value) -> Value:
    op.only("order", 2)
    least = op.number("epsilon", 1e-12) if op.is_before(3) else op.number("epsilon", 1e-7) ** 2
    return norms.unit_length(op.b, x, norms.axes_of(op, x, default=[*range(x.rank)]), least)


def _matmul(op: KerasSettings) -> Value:
    b, left, right = op.b, op.operand(*_FIRST), op.operand(*_SECOND)
    left = layout.swap_axes(b, left, -1, -2) if op.flag("transpose_a") else left
    return products.matmul(b, left, layout.swap_axes(b, right, -1, -2) if op.flag("transpose_b") else right)


def _einsum(op: KerasSettings) -> Value:
    operands = [op.operand(name) for name in ("0", "1", "2") if op.has(name)]
    return products.einsum(op.b, str(op.get("subscripts")), operands)


def _gelu(op: KerasSettings, x: Value) -> Value:
    by_tanh = op.flag("approximate", not op.is_before(3))
    return activations.each_element(op, x, lambda b, x: activation.gelu(b, x, by_tanh))


_ROWS: dict[str, CallRule] = {
    **{name: _unary(function) for name, function in activations.ELEMENTWISE.items()},
    **{name: _unary(operator(name.title())) for name in _NAMED_AS_IN_ONNX},
    "absolute": _unary(operator("Abs")),
    "negative neg": _unary(operator("Neg")),
    "reciprocal": _unary(operator("Reciprocal")),
    "rsqrt": _unary(lambda b, x: divide(b, 1, b.emit("Sqrt", x))),
    "square": _unary(_squared),
    "swish": _unary(activation.silu),
    "identity stop_gradient convert_to_tensor": _unary(lambda b, x: x),
    "ones_like": _unary(lambda b, x: filled(b, x.shape, 1)),
    "zeros_like": _unary(lambda b, x: filled(b, x.shape, 0)),
    "relu": on_floats(activations.relu),
    "leaky_relu": on_floats(partial(activations.leaky_relu, default=0.2)),
    "elu": on_floats(activations.elu),
    "gelu": on_floats(_gelu),
    "softmax": on_floats(lambda op, x: activation.softmax(op.b, x, op.integer("axis", -1))),
    "log_softmax": on_floats(lambda op, x: activation.log_softmax(op.b, x, op.integer("axis", -1))),
    "clip clip_by_value": on_floats(_clip),
    "cast": _cast,
    "add add_v2": _arithmetic("Add"),
    "bias_add": _bias_add,
    "subtract sub": _arithmetic("Sub"),
    "multiply mul": _arithmetic("Mul"),
    "divide true_divide truediv real_div": _arithmetic("Div"),
    "power pow": _arithmetic("Pow"),
    "maximum": _arithmetic("Max"),
    "minimum": _arithmetic("Min"),
    "squared_difference": _of_two(lambda b, left, right: _squared(b, subtract(b, left, right))),
    "equal eq": _comparison("Equal"),
    "not_equal ne": _of_two(lambda b, left, right: b.emit("Not", compare(b, "Equal", left, right), dtype=BOOL)),
    "greater": _comparison("Greater"),
    "greater_equal": _comparison("GreaterOrEqual"),
    "less": _comparison("Less"),
    "less_equal": _comparison("LessOrEqual"),
    "logical_not": _unary(lambda b, x: compare(b, "Equal", x, 0)),
    "logical_and": _of_two(lambda b, left, right: _is_true(b, multiply(b, left, right))),
    "logical_or": _of_two(lambda b, *both: _is_true(b, binary(b, "Max", *(b.emit("Abs", x) for x in both)))),
    "where": _where,
    "mean reduce_mean": _reducing("Mean"),
    "sum reduce_sum": _reducing("Sum"),
    "max amax reduce_max": _reducing("Max"),
    "min amin reduce_min": _reducing("Min"),
    "any reduce_any": _truth("Max"),
    "all reduce_all": _truth("Min"),
    "var reduce_variance": _reduction(_variance),
    "std reduce_std": _reduction(lambda b, x, axes, keep: b.emit("Sqrt", _variance(b, x, axes, keep))),
    "argmax": on_floats(_argmax),
    "normalize l2_normalize": on_floats(_normalize),
    "matmul": _matmul,
    "einsum": _einsum,
}
OPERATORS = {name: rule for names, rule in _ROWS.items() for name in names.split()}
