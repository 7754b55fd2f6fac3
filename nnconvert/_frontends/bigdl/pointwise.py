"""Layers without a window: activations, arithmetic, normalisations and fully connected layers."""

import sys
from collections.abc import Callable

from nnconvert._frontends.bigdl.call import Call, Classes
from nnconvert._layers import activation, arithmetic, dense, expect, norm
from nnconvert._layers.size import product
from nnconvert._layers.value import Value

_OPERATORS = {
    "ReLU": "Relu", "Tanh": "Tanh", "Sigmoid": "Sigmoid", "HardSigmoid": "HardSigmoid", "SoftSign": "Softsign",
    "Abs": "Abs", "Exp": "Exp", "Log": "Log", "Sqrt": "Sqrt", "Negative": "Neg",
}  # fmt: skip
_INFINITE = sys.float_info.max


def _softmax(c: Call) -> Value:
    """BigDL 2 dropped `pos`, and works on the last axis."""
    if ".dllib." in c.module.class_name and c.setting("pos") is None:
        return activation.softmax(c.b, c.x, -1)
    c.only("pos", 1)
    return activation.softmax(c.b, c.x, expect.channel_axis(c.b, c.x))


def _log_softmax(c: Call) -> Value:
    expect.rank(c.b, c.x, 2, 1)
    return activation.log_softmax(c.b, c.x, -1)


def _softplus(c: Call) -> Value:
    if c.number("beta") <= 0:
        raise c.refusal("beta")
    return activation.softplus(c.b, c.x, c.number("beta"))


def _prelu(c: Call) -> Value:
    return activation.prelu(
        c.b, c.x, c.tensor("weight"), expect.channel_axis(c.b, c.x) if c.integer("nOutputPlane") else 0
    )


def _power(c: Call) -> Value:
    x = arithmetic.multiply(c.b, c.x, c.number("scale"))
    return arithmetic.power(c.b, arithmetic.add(c.b, x, c.number("shift")), c.number("power"))


def _kept_share(c: Call) -> Value:
    """A dropout that does not scale up in training scales down now. Only a Java stream records `setP`."""
    return arithmetic.multiply(c.b, c.x, 1 - c.number("p", c.number("initP")))


def _stretched(op: arithmetic.Binary, role: str) -> Callable[[Call], Value]:
    """CMul and CAdd: the tensor lacks the batch axis unless it has as many axes as the input."""

    def lower(c: Call) -> Value:
        tensor, x = c.tensor(role), c.x
        shape = tensor.shape if len(tensor.shape) == x.rank else (1, *tensor.shape)
        if sum(size > 1 for size in shape) == 1:
            shape += (1,) * (x.rank - len(shape))
        expect.rank(c.b, x, len(shape))
        for axis, size in enumerate(shape):
            if size > 1:
                expect.size(c.b, x, axis, size)
        return arithmetic.binary(c.b, op, x, c.b.weight(tensor.reshape(shape), role))

    return lower


def _add(c: Call) -> Value:
    bias = c.tensor("bias")
    sample_shape = c.x.shape[1:] or c.x.shape
    expect.count(c.b, c.x, product(sample_shape), bias.numel)
    return arithmetic.add(c.b, c.x, c.b.weight(bias.reshape(c.b.pin(*sample_shape)), "bias"))


def _mul(c: Call) -> Value:
    expect.weight_shape(c.b, c.tensor("weight"), "weight", (1,))
    return arithmetic.multiply(c.b, c.x, c.b.weight(c.tensor("weight"), "weight"))


def _linear(c: Call) -> Value:
    expect.rank(c.b, c.x, 2, 1)
    return dense.linear(c.b, c.x, c.tensor("weight"), c.bias())


def _lookup(c: Call) -> Value:
    c.only("maskZero", False)
    c.only("maxNorm", _INFINITE)
    expect.rank(c.b, c.x, 2, 1)
    return dense.lookup(c.b, c.x, c.tensor("weight"), first_index=1)


def _batch_norm(c: Call, x: Value) -> Value:
    affine = norm.Affine(c.tensor("weight"), c.tensor("bias")) if c.flag("affine") else norm.Affine()
    return norm.batch_norm(c.b, x, c.tensor("running_mean"), c.tensor("running_var"), affine, c.number("eps"))


def _cross_map_lrn(c: Call) -> Value:
    size = c.integer("size")
    if size < 1 or size % 2 == 0:
        raise c.refusal("size")
    expect.rank(c.b, c.x, 4)
    return c.on_maps(2, lambda x: norm.local_response_norm(c.b, x, size, *map(c.number, ("alpha", "beta", "k"))))


def _normalize(c: Call) -> Value:
    if not 0 < c.number("p") < _INFINITE:
        raise c.refusal("p")
    expect.rank(c.b, c.x, 2, 4)
    return norm.unit_length(c.b, c.x, 1, c.number("p"), c.number("eps"))


CLASSES: Classes = {
    **dict.fromkeys(_OPERATORS, lambda c: c.b.emit(_OPERATORS[c.module.type], c.x)),
    "ReLU6": lambda c: activation.clip(c.b, c.x, 0, 6),
    **dict.fromkeys(
        ("HardTanh", "Clamp"), lambda c: activation.clip(c.b, c.x, *map(c.number, ("minValue", "maxValue")))
    ),
    "Threshold": lambda c: activation.threshold(c.b, c.x, c.number("th"), c.number("v")),
    "ELU": lambda c: activation.elu(c.b, c.x, c.number("alpha")),
    "LeakyReLU": lambda c: activation.leaky_relu(c.b, c.x, c.number("negval")),
    "PReLU": _prelu,
    "HardShrink": lambda c: activation.hard_shrink(c.b, c.x, c.number("lambda")),
    "SoftShrink": lambda c: activation.soft_shrink(c.b, c.x, c.number("lambda")),
    "TanhShrink": lambda c: activation.tanh_shrink(c.b, c.x),
    "SoftPlus": _softplus,
    "LogSigmoid": lambda c: activation.log_sigmoid(c.b, c.x),
    "SoftMax": _softmax,
    "SoftMin": lambda c: activation.softmin(c.b, c.x, expect.channel_axis(c.b, c.x)),
    "LogSoftMax": _log_softmax,
    "Square": lambda c: arithmetic.power(c.b, c.x, 2),
    "Power": _power,
    "AddConstant": lambda c: arithmetic.add(c.b, c.x, c.number("constant_scalar")),
    "MulConstant": lambda c: arithmetic.multiply(c.b, c.x, c.number("constant")),
    "Add": _add,
    "Mul": _mul,
    "CAdd": _stretched("Add", "bias"),
    "CMul": _stretched("Mul", "weight"),
    "Dropout": lambda c: c.x if c.flag("scale") else _kept_share(c),
    "SpatialDropout2D": _kept_share,
    **dict.fromkeys(("GaussianNoise", "GaussianDropout"), lambda c: c.x),
    "Linear": _linear,
    "LookupTable": _lookup,
    "BatchNormalization": lambda c: c.on_maps(0, lambda x: _batch_norm(c, x)),
    "SpatialBatchNormalization": lambda c: c.on_maps(2, lambda x: _batch_norm(c, x)),
    "SpatialCrossMapLRN": _cross_map_lrn,
    "Normalize": _normalize,
}
