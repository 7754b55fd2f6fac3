"""Activations, dropout, and learnt or constant scales and shifts."""

from functools import partial

from nnconvert._frontends.torch7.settings import Rule, Torch7Settings
from nnconvert._layers import activation, arithmetic, expect, layout
from nnconvert._layers.arithmetic import Binary
from nnconvert._layers.size import product, sample, samples
from nnconvert._layers.value import Value

_PLAIN_OPERATORS = {
    "nn.Abs": "Abs", "nn.Exp": "Exp", "nn.Log": "Log", "nn.Sqrt": "Sqrt", "nn.SoftSign": "Softsign", "nn.Tanh": "Tanh",
    "nn.Sigmoid": "Sigmoid", "cudnn.ReLU": "Relu", "cudnn.Tanh": "Tanh", "cudnn.Sigmoid": "Sigmoid",
}  # fmt: skip
# Others may carry an `inplace` field, left by a conversion from cudnn, and ignore it.
_HEED_INPLACE = frozenset(
    {
        "nn.Threshold", "nn.ReLU", "nn.ReLU6", "nn.LeakyReLU", "nn.RReLU", "nn.ELU", "nn.HardTanh", "nn.Clamp",
        "nn.AddConstant", "nn.MulConstant", "nn.Dropout", "cudnn.ReLU", "cudnn.Tanh", "cudnn.Sigmoid",
    }
)  # fmt: skip


def works_in_place(layer: Torch7Settings) -> bool:
    name = layer.module.class_name
    return name == "w2nn.InplaceClip01" or (name in _HEED_INPLACE and layer.flag("inplace"))


def _operator(op: str, layer: Torch7Settings, x: Value) -> Value:
    return layer.b.emit(op, x)


def _leaky_relu(layer: Torch7Settings, x: Value) -> Value:
    """waifu2x wrote its own, at first under nn's name."""
    slope = layer.number("negative_scale" if layer.has("negative_scale") else "negval")
    return activation.leaky_relu(layer.b, x, slope)


def _prelu(layer: Torch7Settings, x: Value) -> Value:
    """Releases before 2017 took 3 axes for one image, so slopes that do not fit axis 1 are meant for axis 0."""
    slopes = layer.tensor("weight")
    is_one_sample = x.rank == 1 or (x.rank == 3 and sample(x.shape[1]) != slopes.numel == sample(x.shape[0]))
    return activation.prelu(layer.b, x, slopes, 0 if is_one_sample else 1)


def _hard_tanh(layer: Torch7Settings, x: Value) -> Value:
    return activation.clip(layer.b, x, layer.number("min_val", -1), layer.number("max_val", 1))


def _scaled_dropout(layer: Torch7Settings, x: Value) -> Value:
    return arithmetic.multiply(layer.b, x, 1 - layer.number("p"))


def _softmax(layer: Torch7Settings, x: Value) -> Value:
    return activation.softmax(layer.b, x, expect.channel_axis(layer.b, x))


def _log_softmax(layer: Torch7Settings, x: Value) -> Value:
    return activation.log_softmax(layer.b, x, expect.channel_axis(layer.b, x))


def _over_whole_samples(rule: Rule, layer: Torch7Settings, x: Value) -> Value:
    """cuDNN's plain softmax runs over channels, height and width together."""
    return layout.reshape(layer.b, rule(layer, layout.flatten(layer.b, x, expect.channel_axis(layer.b, x))), x.shape)


def _with_stored(op: Binary, role: str, layer: Torch7Settings, x: Value) -> Value:
    """A tensor of the input's rank is broadcast. Any other meets one sample, or else the whole, element by element."""
    b, stored = layer.b, layer.tensor(role)
    sizes = zip(stored.shape, samples(x.shape), strict=False)
    broadcasts = len(stored.shape) == x.rank and all(own in (1, full) for own, full in sizes)
    if stored.numel == 1:
        stored = stored.reshape(())
    elif not broadcasts:
        is_whole = x.rank == 1 or sample(product(x.shape)) == stored.numel != sample(product(x.shape[1:]))
        dims = x.shape if is_whole else x.shape[1:]
        expect.count(b, x, product(dims), stored.numel)
        stored = stored.reshape(b.pin(*dims))
    for axis, size in enumerate(stored.shape, -len(stored.shape)):
        if size != 1:
            expect.size(b, x, axis, size)
    return arithmetic.binary(b, op, x, b.weight(stored, role))


def _copy(layer: Torch7Settings, x: Value) -> Value:
    if not str(layer.get("outtype")).endswith(("FloatTensor", "DoubleTensor", "CudaTensor")):
        raise layer.b.unsupported("it converts to a type other than float or double")
    return x


LAYERS: dict[str, Rule] = {
    **{name: partial(_operator, op) for name, op in _PLAIN_OPERATORS.items()},
    "nn.Threshold": lambda layer, x: activation.threshold(layer.b, x, layer.number("threshold"), layer.number("val")),
    "nn.ReLU": lambda layer, x: activation.threshold(layer.b, x, layer.number("threshold", 0), layer.number("val", 0)),
    "nn.ReLU6": lambda layer, x: activation.clip(layer.b, x, 0, 6),
    "nn.LeakyReLU": _leaky_relu,
    "w2nn.LeakyReLU": _leaky_relu,
    "nn.PReLU": _prelu,
    "nn.RReLU": lambda layer, x: activation.leaky_relu(layer.b, x, (layer.number("lower") + layer.number("upper")) / 2),
    "nn.ELU": lambda layer, x: activation.elu(layer.b, x, layer.number("alpha")),
    "nn.HardTanh": _hard_tanh,
    "nn.Clamp": _hard_tanh,
    "w2nn.InplaceClip01": lambda layer, x: activation.clip(layer.b, x, 0, 1),
    "nn.SoftPlus": lambda layer, x: activation.softplus(
        layer.b, x, layer.number("beta", 1), layer.number("threshold", 20)
    ),
    "nn.LogSigmoid": lambda layer, x: activation.log_sigmoid(layer.b, x),
    "nn.HardShrink": lambda layer, x: activation.hard_shrink(layer.b, x, layer.number("lambda")),
    "nn.SoftShrink": lambda layer, x: activation.soft_shrink(layer.b, x, layer.number("lambda")),
    "nn.TanhShrink": lambda layer, x: activation.tanh_shrink(layer.b, x),
    "nn.Power": lambda layer, x: arithmetic.power(layer.b, x, layer.number("pow")),
    "nn.Square": lambda layer, x: arithmetic.power(layer.b, x, 2),
    "nn.SoftMax": _softmax,
    "nn.SpatialSoftMax": _softmax,
    "cudnn.SpatialSoftMax": _softmax,
    "cudnn.SoftMax": partial(_over_whole_samples, _softmax),
    "nn.LogSoftMax": _log_softmax,
    "nn.SpatialLogSoftMax": _log_softmax,
    "cudnn.SpatialLogSoftMax": _log_softmax,
    "cudnn.LogSoftMax": partial(_over_whole_samples, _log_softmax),
    "nn.SoftMin": lambda layer, x: activation.softmin(layer.b, x, expect.channel_axis(layer.b, x)),
    "nn.Dropout": lambda layer, x: x if layer.flag("v2") else _scaled_dropout(layer, x),
    "nn.SpatialDropout": _scaled_dropout,
    "nn.VolumetricDropout": _scaled_dropout,
    "nn.MulConstant": lambda layer, x: arithmetic.multiply(layer.b, x, layer.number("constant_scalar")),
    "nn.AddConstant": lambda layer, x: arithmetic.add(layer.b, x, layer.number("constant_scalar")),
    "nn.Mul": partial(_with_stored, "Mul", "weight"),
    "nn.CMul": partial(_with_stored, "Mul", "weight"),
    "nn.Add": partial(_with_stored, "Add", "bias"),
    "nn.CAdd": partial(_with_stored, "Add", "bias"),
    "nn.Copy": _copy,
}
