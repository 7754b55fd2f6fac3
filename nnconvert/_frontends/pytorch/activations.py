"""Activations, and the layers that do nothing in evaluation mode."""

from nnconvert._frontends.pytorch.stored import Lowering, Stored
from nnconvert._layers import activation, expect
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value


def _softmax_axis(layer: Stored, x: Value) -> int:
    return layer.integer("dim", 0 if x.rank in (1, 3) else 1)


def _softmax_2d(b: Builder, layer: Stored, x: Value) -> Value:
    expect.rank(b, x, 4, 3)
    return activation.softmax(b, x, -3)


def _hardtanh(b: Builder, layer: Stored, x: Value) -> Value:
    return activation.clip(b, x, layer.number("min_val"), layer.number("max_val"))


def _gelu(b: Builder, layer: Stored, x: Value) -> Value:
    return activation.gelu(b, x, layer.choice("approximate", ("none", "tanh"), "none") == "tanh")


def _operator(op: str) -> Lowering:
    return lambda b, layer, x: b.emit(op, x)


_DROPOUTS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout")

LAYERS: dict[str, Lowering] = {
    **{f"dropout.{name}": lambda b, layer, x: x for name in _DROPOUTS},
    "activation.CELU": lambda b, layer, x: activation.celu(b, x, layer.nonzero("alpha")),
    "activation.ELU": lambda b, layer, x: activation.elu(b, x, layer.number("alpha")),
    "activation.GELU": _gelu,
    "activation.GLU": lambda b, layer, x: activation.glu(b, x, layer.integer("dim")),
    "activation.Hardshrink": lambda b, layer, x: activation.hard_shrink(b, x, layer.number("lambd")),
    "activation.Hardsigmoid": lambda b, layer, x: b.emit("HardSigmoid", x, alpha=1 / 6),
    "activation.Hardswish": _operator("HardSwish"),
    "activation.Hardtanh": _hardtanh,
    "activation.LeakyReLU": lambda b, layer, x: activation.leaky_relu(b, x, layer.number("negative_slope")),
    "activation.LogSigmoid": lambda b, layer, x: activation.log_sigmoid(b, x),
    "activation.LogSoftmax": lambda b, layer, x: activation.log_softmax(b, x, _softmax_axis(layer, x)),
    "activation.Mish": lambda b, layer, x: activation.mish(b, x),
    "activation.PReLU": lambda b, layer, x: activation.prelu(b, x, layer.tensor("weight")),
    "activation.ReLU": _operator("Relu"),
    "activation.ReLU6": _hardtanh,
    "activation.RReLU": lambda b, layer, x: activation.leaky_relu(
        b, x, (layer.number("lower") + layer.number("upper")) / 2
    ),
    "activation.SELU": _operator("Selu"),
    "activation.Sigmoid": _operator("Sigmoid"),
    "activation.SiLU": lambda b, layer, x: activation.silu(b, x),
    "activation.Softmax": lambda b, layer, x: activation.softmax(b, x, _softmax_axis(layer, x)),
    "activation.Softmax2d": _softmax_2d,
    "activation.Softmin": lambda b, layer, x: activation.softmin(b, x, _softmax_axis(layer, x)),
    "activation.Softplus": lambda b, layer, x: activation.softplus(
        b, x, layer.number("beta"), layer.number("threshold")
    ),
    "activation.Softshrink": lambda b, layer, x: activation.soft_shrink(b, x, layer.number("lambd")),
    "activation.Softsign": _operator("Softsign"),
    "activation.Tanh": _operator("Tanh"),
    "activation.Tanhshrink": lambda b, layer, x: activation.tanh_shrink(b, x),
    "activation.Threshold": lambda b, layer, x: activation.threshold(
        b, x, layer.number("threshold"), layer.number("value")
    ),
}
