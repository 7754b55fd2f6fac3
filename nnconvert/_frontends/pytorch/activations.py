"""Activations, and the layers that do nothing in evaluation mode."""

from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule
from nnconvert._layers import activation, expect
from nnconvert._layers.value import Value


def _softmax_axis(layer: PyTorchSettings, x: Value) -> int:
    return layer.integer("dim", 0 if x.rank in (1, 3) else 1)


def _softmax_2d(layer: PyTorchSettings, x: Value) -> Value:
    expect.rank(layer.b, x, 4, 3)
    return activation.softmax(layer.b, x, -3)


def _hardtanh(layer: PyTorchSettings, x: Value) -> Value:
    return activation.clip(layer.b, x, layer.number("min_val"), layer.number("max_val"))


def _gelu(layer: PyTorchSettings, x: Value) -> Value:
    return activation.gelu(layer.b, x, layer.choice("approximate", ("none", "tanh"), "none") == "tanh")


def _operator(op: str) -> Rule:
    return lambda layer, x: layer.b.emit(op, x)


_DROPOUTS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout")

LAYERS: dict[str, Rule] = {
    **{f"dropout.{name}": lambda layer, x: x for name in _DROPOUTS},
    "activation.CELU": lambda layer, x: activation.celu(layer.b, x, layer.nonzero("alpha")),
    "activation.ELU": lambda layer, x: activation.elu(layer.b, x, layer.number("alpha")),
    "activation.GELU": _gelu,
    "activation.GLU": lambda layer, x: activation.glu(layer.b, x, layer.integer("dim")),
    "activation.Hardshrink": lambda layer, x: activation.hard_shrink(layer.b, x, layer.number("lambd")),
    "activation.Hardsigmoid": lambda layer, x: layer.b.emit("HardSigmoid", x, alpha=1 / 6),
    "activation.Hardswish": _operator("HardSwish"),
    "activation.Hardtanh": _hardtanh,
    "activation.LeakyReLU": lambda layer, x: activation.leaky_relu(layer.b, x, layer.number("negative_slope")),
    "activation.LogSigmoid": lambda layer, x: activation.log_sigmoid(layer.b, x),
    "activation.LogSoftmax": lambda layer, x: activation.log_softmax(layer.b, x, _softmax_axis(layer, x)),
    "activation.Mish": lambda layer, x: activation.mish(layer.b, x),
    "activation.PReLU": lambda layer, x: activation.prelu(layer.b, x, layer.tensor("weight")),
    "activation.ReLU": _operator("Relu"),
    "activation.ReLU6": _hardtanh,
    "activation.RReLU": lambda layer, x: activation.leaky_relu(
        layer.b, x, (layer.number("lower") + layer.number("upper")) / 2
    ),
    "activation.SELU": _operator("Selu"),
    "activation.Sigmoid": _operator("Sigmoid"),
    "activation.SiLU": lambda layer, x: activation.silu(layer.b, x),
    "activation.Softmax": lambda layer, x: activation.softmax(layer.b, x, _softmax_axis(layer, x)),
    "activation.Softmax2d": _softmax_2d,
    "activation.Softmin": lambda layer, x: activation.softmin(layer.b, x, _softmax_axis(layer, x)),
    "activation.Softplus": lambda layer, x: activation.softplus(
        layer.b, x, layer.number("beta"), layer.number("threshold")
    ),
    "activation.Softshrink": lambda layer, x: activation.soft_shrink(layer.b, x, layer.number("lambd")),
    "activation.Softsign": _operator("Softsign"),
    "activation.Tanh": _operator("Tanh"),
    "activation.Tanhshrink": lambda layer, x: activation.tanh_shrink(layer.b, x),
    "activation.Threshold": lambda layer, x: activation.threshold(
        layer.b, x, layer.number("threshold"), layer.number("value")
    ),
}
