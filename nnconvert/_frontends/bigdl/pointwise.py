"""Layers without a window: activations, arithmetic, normalisations and fully connected layers."""

import sys

from nnconvert._frontends.bigdl.settings import BigDLSettings, Rule
from nnconvert._layers import activation, arithmetic, dense, expect, norm
from nnconvert._layers.size import product
from nnconvert._layers.value import Value

_OPERATORS = {
    "ReLU": "Relu", "Tanh": "Tanh", "Sigmoid": "Sigmoid", "HardSigmoid": "HardSigmoid", "SoftSign": "Softsign",
    "Abs": "Abs", "Exp": "Exp", "Log": "Log", "Sqrt": "Sqrt", "Negative": "Neg",
}  # fmt: skip
_INFINITE = sys.float_info.max


def _softmax(layer: BigDLSettings, x: Value) -> Value:
    """BigDL 2 dropped `pos`, and works on the last axis."""
    if ".dllib." in layer.module.class_name and layer.get("pos") is None:
        return activation.softmax(layer.b, x, -1)
    layer.only("pos", 1)
    return activation.softmax(layer.b, x, expect.channel_axis(layer.b, x))


def _log_softmax(layer: BigDLSettings, x: Value) -> Value:
    expect.rank(layer.b, x, 2, 1)
    return activation.log_softmax(layer.b, x, -1)


def _softplus(layer: BigDLSettings, x: Value) -> Value:
    if layer.number("beta") <= 0:
        raise layer.bad_setting("beta")
    return activation.softplus(layer.b, x, layer.number("beta"))


def _prelu(layer: BigDLSettings, x: Value) -> Value:
    axis = expect.channel_axis(layer.b, x) if layer.integer("nOutputPlane") else 0
    return activation.prelu(layer.b, x, layer.tensor("weight"), axis)


def _power(layer: BigDLSettings, x: Value) -> Value:
    x = arithmetic.multiply(layer.b, x, layer.number("scale"))
    return arithmetic.power(layer.b, arithmetic.add(layer.b, x, layer.number("shift")), layer.number("power"))


def _kept_share(layer: BigDLSettings, x: Value) -> Value:
    """A dropout that does not scale up in training scales down now. Only a Java stream records `setP`."""
    return arithmetic.multiply(layer.b, x, 1 - layer.number("p", layer.number("initP")))


def _stretched(op: arithmetic.Binary, role: str) -> Rule:
    """CMul and CAdd: the tensor lacks the batch axis unless it has as many axes as the input."""

    def lower(layer: BigDLSettings, x: Value) -> Value:
        tensor = layer.tensor(role)
        shape = tensor.shape if len(tensor.shape) == x.rank else (1, *tensor.shape)
        if sum(size > 1 for size in shape) == 1:
            shape += (1,) * (x.rank - len(shape))
        expect.rank(layer.b, x, len(shape))
        for axis, size in enumerate(shape):
            if size > 1:
                expect.size(layer.b, x, axis, size)
        return arithmetic.binary(layer.b, op, x, layer.b.weight(tensor.reshape(shape), role))

    return lower


def _add(layer: BigDLSettings, x: Value) -> Value:
    bias = layer.tensor("bias")
    sample_shape = x.shape[1:] or x.shape
    expect.count(layer.b, x, product(sample_shape), bias.numel)
    return arithmetic.add(layer.b, x, layer.b.weight(bias.reshape(layer.b.pin(*sample_shape)), "bias"))


def _mul(layer: BigDLSettings, x: Value) -> Value:
    expect.weight_shape(layer.b, layer.tensor("weight"), "weight", (1,))
    return arithmetic.multiply(layer.b, x, layer.b.weight(layer.tensor("weight"), "weight"))


def _linear(layer: BigDLSettings, x: Value) -> Value:
    expect.rank(layer.b, x, 2, 1)
    return dense.linear(layer.b, x, layer.tensor("weight"), layer.bias())


def _lookup(layer: BigDLSettings, x: Value) -> Value:
    layer.only("maskZero", False)
    layer.only("maxNorm", _INFINITE)
    expect.rank(layer.b, x, 2, 1)
    return dense.lookup(layer.b, x, layer.tensor("weight"), first_index=1)


def _batch_norm(layer: BigDLSettings, x: Value) -> Value:
    affine = norm.Affine(layer.tensor("weight"), layer.tensor("bias")) if layer.flag("affine") else norm.Affine()
    statistics = layer.tensor("running_mean"), layer.tensor("running_var")
    return norm.batch_norm(layer.b, x, *statistics, affine, layer.number("eps"))


def _cross_map_lrn(layer: BigDLSettings, x: Value) -> Value:
    size = layer.integer("size")
    if size < 1 or size % 2 == 0:
        raise layer.bad_setting("size")
    expect.rank(layer.b, x, 4)
    alpha, beta, k = map(layer.number, ("alpha", "beta", "k"))
    return layer.on_maps(x, 2, lambda maps: norm.local_response_norm(layer.b, maps, size, alpha, beta, k))


def _normalize(layer: BigDLSettings, x: Value) -> Value:
    if not 0 < layer.number("p") < _INFINITE:
        raise layer.bad_setting("p")
    expect.rank(layer.b, x, 2, 4)
    return norm.unit_length(layer.b, x, 1, layer.number("p"), layer.number("eps"))


LAYERS: dict[str, Rule] = {
    **dict.fromkeys(_OPERATORS, lambda layer, x: layer.b.emit(_OPERATORS[layer.module.type], x)),
    "ReLU6": lambda layer, x: activation.clip(layer.b, x, 0, 6),
    **dict.fromkeys(
        ("HardTanh", "Clamp"),
        lambda layer, x: activation.clip(layer.b, x, *map(layer.number, ("minValue", "maxValue"))),
    ),
    "Threshold": lambda layer, x: activation.threshold(layer.b, x, layer.number("th"), layer.number("v")),
    "ELU": lambda layer, x: activation.elu(layer.b, x, layer.number("alpha")),
    "LeakyReLU": lambda layer, x: activation.leaky_relu(layer.b, x, layer.number("negval")),
    "PReLU": _prelu,
    "HardShrink": lambda layer, x: activation.hard_shrink(layer.b, x, layer.number("lambda")),
    "SoftShrink": lambda layer, x: activation.soft_shrink(layer.b, x, layer.number("lambda")),
    "TanhShrink": lambda layer, x: activation.tanh_shrink(layer.b, x),
    "SoftPlus": _softplus,
    "LogSigmoid": lambda layer, x: activation.log_sigmoid(layer.b, x),
    "SoftMax": _softmax,
    "SoftMin": lambda layer, x: activation.softmin(layer.b, x, expect.channel_axis(layer.b, x)),
    "LogSoftMax": _log_softmax,
    "Square": lambda layer, x: arithmetic.power(layer.b, x, 2),
    "Power": _power,
    "AddConstant": lambda layer, x: arithmetic.add(layer.b, x, layer.number("constant_scalar")),
    "MulConstant": lambda layer, x: arithmetic.multiply(layer.b, x, layer.number("constant")),
    "Add": _add,
    "Mul": _mul,
    "CAdd": _stretched("Add", "bias"),
    "CMul": _stretched("Mul", "weight"),
    "Dropout": lambda layer, x: x if layer.flag("scale") else _kept_share(layer, x),
    "SpatialDropout2D": _kept_share,
    **dict.fromkeys(("GaussianNoise", "GaussianDropout"), lambda layer, x: x),
    "Linear": _linear,
    "LookupTable": _lookup,
    "BatchNormalization": lambda layer, x: layer.on_maps(x, 0, lambda maps: _batch_norm(layer, maps)),
    "SpatialBatchNormalization": lambda layer, x: layer.on_maps(x, 2, lambda maps: _batch_norm(layer, maps)),
    "SpatialCrossMapLRN": _cross_map_lrn,
    "Normalize": _normalize,
}
