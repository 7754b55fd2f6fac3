"""Activations: by name, as layers, and as the `activation` of another layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nnconvert._frontends.keras.arguments import Arguments
from nnconvert._frontends.keras.settings import KerasSettings, Rule, release_of
from nnconvert._layers import activation, channels_last, expect, layout
from nnconvert._layers.arithmetic import add, binary, compare, multiply, positions, reduce, subtract, where
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32, INT64
from nnconvert._model.module import Module

Function = Callable[[Builder, Value], Value]
_ALIASES = {"swish": "silu", "hard_swish": "hard_silu", "softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}


def operator(op: str, **options: Any) -> Function:
    return lambda b, x: b.emit(op, x, **options)


def _squareplus(b: Builder, x: Value) -> Value:
    return multiply(b, add(b, x, b.emit("Sqrt", add(b, multiply(b, x, x), 4))), 0.5)


def _sparse_plus(b: Builder, x: Value) -> Value:
    shifted = b.emit("Relu", add(b, x, 1))
    return where(b, compare(b, "Less", x, 1), multiply(b, multiply(b, shifted, shifted), 0.25), x)


def _sparsemax(b: Builder, x: Value) -> Value:
    """Its threshold is the largest of (the sum of the k largest values - 1) / k."""
    results = [(FLOAT32, x.shape), (INT64, x.shape)]
    ordered, _ = b.emit_several("TopK", x, b.sizes(x.shape[-1:]), results=results, axis=-1)
    sums = subtract(b, b.emit("CumSum", ordered, b.scalar(-1, INT64)), 1)
    limits = binary(b, "Div", sums, add(b, positions(b, x.shape[-1]), 1))
    return b.emit("Relu", subtract(b, x, reduce(b, "Max", limits, [-1], keep=True)))


_IN_KERAS_2: dict[str, Function] = {
    "linear": lambda b, x: x,
    **{name: operator(name.title()) for name in ("relu", "tanh", "sigmoid", "elu", "selu", "softplus", "softsign")},
    "exponential": operator("Exp"),
    "hard_sigmoid": operator("HardSigmoid", alpha=1 / 6, beta=0.5),
    "relu6": lambda b, x: activation.clip(b, x, 0, 6),
    "leaky_relu": lambda b, x: activation.leaky_relu(b, x, 0.2),
    "silu": activation.silu,
    "gelu": activation.gelu,
    "mish": activation.mish,
    "log_sigmoid": activation.log_sigmoid,
}
ELEMENTWISE: dict[str, Function] = {
    **_IN_KERAS_2,
    "hard_silu": operator("HardSwish"),
    "celu": lambda b, x: activation.elu(b, x, 1),
    "hard_tanh": lambda b, x: activation.clip(b, x, -1, 1),
    "hard_shrink": lambda b, x: activation.hard_shrink(b, x, 0.5),
    "soft_shrink": lambda b, x: activation.soft_shrink(b, x, 0.5),
    "tanh_shrink": activation.tanh_shrink,
    "squareplus": _squareplus,
    "sparse_plus": _sparse_plus,
    "sparse_sigmoid": operator("HardSigmoid", alpha=0.5, beta=0.5),
}
_OVER_LAST_AXIS: dict[str, Function] = {
    "softmax": lambda b, x: activation.softmax(b, x, -1),
    "log_softmax": lambda b, x: activation.log_softmax(b, x, -1),
    "glu": lambda b, x: activation.glu(b, x, -1),
    "sparsemax": _sparsemax,
}
NAMES = frozenset({*ELEMENTWISE, *_OVER_LAST_AXIS, "swish", "hard_swish"})
# The release that gave each name a meaning. Before it, the function was the user's own.
_SINCE = {**dict.fromkeys(ELEMENTWISE.keys() - _IN_KERAS_2.keys() | {"glu"}, (3,)), "gelu": (2, 4), "mish": (2, 12)}


def known_name(module: Module, stored: object) -> str | None:
    """Our name for an activation as a config stores it, if it is Keras's or TensorFlow's own."""
    match stored:
        case {"class_name": "function", "module": str(package), "config": str(name)}:
            stored = name if package.partition(".")[0] in ("keras", "tf_keras", "tensorflow") else None
            if name == "gelu" and package.startswith("keras.src.ops"):  # which approximates, unlike the name
                return None
    name = _ALIASES.get(stored, stored) if isinstance(stored, str) else ""
    return name if name in NAMES and (release_of(module) or (3,)) >= _SINCE.get(name, ()) else None


def hard_sigmoid_slope(layer: KerasSettings) -> float:
    return 0.2 if layer.is_before(3) else 1 / 6


def name_of(layer: KerasSettings, setting: str, default: str = "linear") -> str:
    if name := known_name(layer.module, layer.get(setting, default)):
        return name
    raise layer.bad_setting(setting)


def activate(layer: KerasSettings, x: Value, setting: str = "activation", default: str = "linear") -> Value:
    b = layer.b
    if setting in layer.module.children:  # a layer in place of a name
        inner = KerasSettings(layer.walk, layer.child(setting), Arguments([], {}))
        if inner.module.type not in LAYERS:
            raise b.unsupported(f"its {setting} is a {inner.module.type}")
        y = LAYERS[inner.module.type](inner, replace(x, mask=None))
        inner.refuse_unread()
        return y
    name = name_of(layer, setting, default)
    if name in _OVER_LAST_AXIS:
        expect.rank_from(b, x, 1)
        return _OVER_LAST_AXIS[name](b, x)
    if name == "hard_sigmoid":
        return each_element(layer, x, operator("HardSigmoid", alpha=hard_sigmoid_slope(layer), beta=0.5))
    return x if name == "linear" else each_element(layer, x, ELEMENTWISE[name])


def each_element(layer: KerasSettings, x: Value, function: Function) -> Value:
    return channels_last.elementwise(layer.b, [x], lambda x: function(layer.b, x))


def relu(layer: KerasSettings, x: Value) -> Value:
    slope, limit = layer.number(layer.named("negative_slope", "alpha"), 0), layer.number("threshold", 0)
    cap = layer.number("max_value") if layer.has("max_value") else None

    def compute(b: Builder, x: Value) -> Value:
        if cap is None and not limit and slope:
            return activation.leaky_relu(b, x, slope)
        y = x if cap is not None and not limit else activation.threshold(b, x, limit, 0)
        y = y if cap is None else activation.clip(b, y, 0, cap)
        return subtract(b, y, multiply(b, b.emit("Relu", subtract(b, limit, x)), slope)) if slope else y

    return each_element(layer, x, compute)


def leaky_relu(layer: KerasSettings, x: Value, default: float = 0.3) -> Value:
    slope = layer.number(layer.named("negative_slope", "alpha"), default)
    return each_element(layer, x, lambda b, x: activation.leaky_relu(b, x, slope))


def elu(layer: KerasSettings, x: Value) -> Value:
    return each_element(layer, x, lambda b, x: activation.elu(b, x, layer.number("alpha", 1)))


def _prelu(layer: KerasSettings, x: Value) -> Value:
    b, slopes = layer.b, layer.weight("alpha")
    layer.ignore("shared_axes")  # the slopes' shape shows them
    expect.rank(b, x, len(slopes.shape) + 1)
    for axis, size in enumerate(slopes.shape, 1):
        if size != 1:
            expect.size(b, x, axis, size)
    if x.channels_first and x.rank > 2:
        moved = b.weight(slopes.permute((x.rank - 2, *range(x.rank - 2))), "alpha")
        return channels_last.apply(b, x, lambda maps: b.emit("PRelu", maps, moved))
    return b.emit("PRelu", x, b.weight(slopes, "alpha"))


def masked_softmax(b: Builder, x: Value, mask: Value | None, *, zeroes: bool) -> Value:
    """Over the last axis. A row with nothing left in it gives zeros with `zeroes`, and otherwise equal shares."""
    if mask is None:
        return activation.softmax(b, x, -1)
    shares = activation.softmax(b, where(b, compare(b, "Greater", mask, 0.5), x, -1e9), -1)
    return multiply(b, shares, mask) if zeroes else shares


def softmax(layer: KerasSettings, x: Value) -> Value:
    b = layer.b
    axes = sorted({expect.axis(b, x, axis) for axis in layer.integers("axis", default=-1, least=-x.rank)})
    if x.mask and (x.mask.rank != x.rank or axes != [x.rank - 1]):
        raise b.unsupported("its input has a mask that does not run along its last axis")
    if x.mask:
        return masked_softmax(b, x, x.mask, zeroes=not layer.is_before(3, 10))
    if len(axes) == 1:
        return activation.softmax(b, x, axes[0])
    if axes != list(range(x.rank - len(axes), x.rank)) or not axes:
        raise layer.bad_setting("axis")
    return layout.reshape(b, activation.softmax(b, layout.flatten(b, x, axes[0]), -1), x.shape)


LAYERS: dict[str, Rule] = {
    "Activation": activate,
    "ReLU": relu,
    "LeakyReLU": leaky_relu,
    "ELU": elu,
    "PReLU": _prelu,
    "Softmax": softmax,
    "ThresholdedReLU": lambda layer, x: each_element(
        layer, x, lambda b, x: activation.threshold(b, x, layer.number("theta", 1), 0)
    ),
}
