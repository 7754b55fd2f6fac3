"""Activations that ONNX lacks as one plain operator. For the others, such as Relu, use `Builder.emit`."""

import math

from nnconvert._layers import expect, layout
from nnconvert._layers.arithmetic import add, compare, divide, multiply, power, subtract, where
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value
from nnconvert._model.tensor import Tensor

_GELU_OPSET = 20
_GELU_CUBIC = 0.044715


def clip(b: Builder, x: Value, lowest: float, highest: float) -> Value:
    return b.emit("Clip", x, b.scalar(lowest), b.scalar(highest))


def threshold(b: Builder, x: Value, limit: float, replacement: float) -> Value:
    """x where it is above `limit`."""
    if limit == replacement == 0:
        return b.emit("Relu", x)
    return where(b, compare(b, "LessOrEqual", x, limit), replacement, x)


def leaky_relu(b: Builder, x: Value, slope: float) -> Value:
    return b.emit("LeakyRelu", x, alpha=float(slope))


def prelu(b: Builder, x: Value, slopes: Tensor, axis: int = 1) -> Value:
    """One slope, or one for each index of `axis`."""
    if slopes.numel == 1:
        return b.emit("PRelu", x, b.weight(slopes.reshape((1,) * min(x.rank, 1)), "weight"))
    expect.size(b, x, axis, slopes.numel)
    trailing = x.rank - 1 - expect.axis(b, x, axis)
    return b.emit("PRelu", x, b.weight(slopes.reshape((slopes.numel, *[1] * trailing)), "weight"))


def elu(b: Builder, x: Value, alpha: float) -> Value:
    return b.emit("Elu", x, alpha=float(alpha))


def celu(b: Builder, x: Value, alpha: float) -> Value:
    """ONNX's own takes only float32, and differs for a negative `alpha`."""
    below = multiply(b, subtract(b, b.emit("Exp", divide(b, x, alpha)), 1), alpha)
    return where(b, compare(b, "Greater", x, 0), x, below)


def gelu(b: Builder, x: Value, by_tanh: bool = False) -> Value:
    if b.opset >= _GELU_OPSET:
        return b.emit("Gelu", x, approximate="tanh" if by_tanh else "none")
    if by_tanh:
        cubic = add(b, x, multiply(b, power(b, x, 3), _GELU_CUBIC))
        curve = b.emit("Tanh", multiply(b, cubic, math.sqrt(2 / math.pi)))
    else:
        curve = b.emit("Erf", divide(b, x, math.sqrt(2)))
    return multiply(b, multiply(b, x, add(b, curve, 1)), 0.5)


def silu(b: Builder, x: Value) -> Value:
    return multiply(b, x, b.emit("Sigmoid", x))


def mish(b: Builder, x: Value) -> Value:
    return multiply(b, x, b.emit("Tanh", b.emit("Softplus", x)))


def softplus(b: Builder, x: Value, beta: float = 1, linear_above: float = 20) -> Value:
    scaled = multiply(b, x, beta)
    return where(b, compare(b, "Greater", scaled, linear_above), x, divide(b, b.emit("Softplus", scaled), beta))


def log_sigmoid(b: Builder, x: Value) -> Value:
    return b.emit("Neg", b.emit("Softplus", b.emit("Neg", x)))


def hard_shrink(b: Builder, x: Value, limit: float) -> Value:
    return where(b, compare(b, "LessOrEqual", b.emit("Abs", x), limit), 0, x)


def soft_shrink(b: Builder, x: Value, limit: float) -> Value:
    return subtract(b, x, clip(b, x, -limit, limit))


def tanh_shrink(b: Builder, x: Value) -> Value:
    return subtract(b, x, b.emit("Tanh", x))


def softmax(b: Builder, x: Value, axis: int) -> Value:
    return b.emit("Softmax", x, axis=expect.axis(b, x, axis))


def log_softmax(b: Builder, x: Value, axis: int) -> Value:
    return b.emit("LogSoftmax", x, axis=expect.axis(b, x, axis))


def softmin(b: Builder, x: Value, axis: int) -> Value:
    return softmax(b, b.emit("Neg", x), axis)


def glu(b: Builder, x: Value, axis: int) -> Value:
    """The first half of an axis, gated by the second."""
    expect.multiple(b, x, axis, 2)
    half = x.shape[axis] // 2
    return multiply(b, layout.narrow(b, x, axis, 0, half), b.emit("Sigmoid", layout.narrow(b, x, axis, half, half)))
