"""The activation that a Darknet layer ends in."""

from collections.abc import Callable

from nnconvert._frontends.settings import Settings
from nnconvert._layers import activation
from nnconvert._layers.arithmetic import add, multiply
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value

_ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "linear": lambda b, x: x,
    "logistic": lambda b, x: b.emit("Sigmoid", x),
    "loggy": lambda b, x: b.emit("Tanh", multiply(b, x, 0.5)),
    "tanh": lambda b, x: b.emit("Tanh", x),
    "hardtan": lambda b, x: activation.clip(b, x, -1, 1),
    "relu": lambda b, x: b.emit("Relu", x),
    "relu6": lambda b, x: activation.clip(b, x, 0, 6),
    "leaky": lambda b, x: activation.leaky_relu(b, x, 0.1),
    "relie": lambda b, x: activation.leaky_relu(b, x, 0.01),
    "ramp": lambda b, x: add(b, b.emit("Relu", x), multiply(b, x, 0.1)),
    "elu": lambda b, x: activation.elu(b, x, 1),
    "selu": lambda b, x: b.emit("Selu", x, alpha=1.6732, gamma=1.0507),
    "gelu": lambda b, x: activation.gelu(b, x, by_tanh=True),
    "swish": activation.silu,
    "mish": activation.mish,
    "hard_mish": lambda b, x: multiply(b, x, b.emit("HardSigmoid", x, alpha=0.5, beta=1.0)),
}
# In any other layer, Darknet gives zeros for these.
_ONLY_IN = {
    "swish": ("convolutional", "shortcut"),
    "mish": ("convolutional", "shortcut"),
    "hard_mish": ("convolutional",),
}


def activate(layer: Settings, x: Value, default: str = "linear") -> Value:
    name, kind = layer.choice("activation", _ACTIVATIONS, default), layer.module.type
    if kind not in _ONLY_IN.get(name, (kind,)):
        raise layer.b.unsupported(f"its activation is {name}, which Darknet does not compute in such a layer")
    return _ACTIVATIONS[name](layer.b, x)
