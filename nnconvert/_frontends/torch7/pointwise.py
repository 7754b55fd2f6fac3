"""Activations, dropout, and learnt or constant scales and shifts."""

from functools import partial

from nnconvert._frontends.torch7.call import Call, Rule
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


def works_in_place(c: Call) -> bool:
    name = c.module.class_name
    return name == "w2nn.InplaceClip01" or (name in _HEED_INPLACE and c.flag("inplace"))


def _operator(op: str, c: Call, x: Value) -> Value:
    return c.b.emit(op, x)


def _leaky_relu(c: Call, x: Value) -> Value:
    """waifu2x wrote its own, at first under nn's name."""
    return activation.leaky_relu(c.b, x, c.number("negative_scale" if c.has("negative_scale") else "negval"))


def _prelu(c: Call, x: Value) -> Value:
    """Releases before 2017 took 3 axes for one image, so slopes that do not fit axis 1 are meant for axis 0."""
    slopes = c.tensor("weight")
    is_one_sample = x.rank == 1 or (x.rank == 3 and sample(x.shape[1]) != slopes.numel == sample(x.shape[0]))
    return activation.prelu(c.b, x, slopes, 0 if is_one_sample else 1)


def _hard_tanh(c: Call, x: Value) -> Value:
    return activation.clip(c.b, x, c.number("min_val", -1), c.number("max_val", 1))


def _scaled_dropout(c: Call, x: Value) -> Value:
    return arithmetic.multiply(c.b, x, 1 - c.number("p"))


def _softmax(c: Call, x: Value) -> Value:
    return activation.softmax(c.b, x, expect.channel_axis(c.b, x))


def _log_softmax(c: Call, x: Value) -> Value:
    return activation.log_softmax(c.b, x, expect.channel_axis(c.b, x))


def _over_whole_samples(rule: Rule, c: Call, x: Value) -> Value:
    """cuDNN's plain softmax runs over channels, height and width together."""
    return layout.reshape(c.b, rule(c, layout.flatten(c.b, x, expect.channel_axis(c.b, x))), x.shape)


def _with_stored(op: Binary, role: str, c: Call, x: Value) -> Value:
    """A tensor of the input's rank is broadcast. Any other meets one sample, or else the whole, element by element."""
    b, stored = c.b, c.tensor(role)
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


def _copy(c: Call, x: Value) -> Value:
    if not str(c.module.attributes.get("outtype")).endswith(("FloatTensor", "DoubleTensor", "CudaTensor")):
        raise c.b.unsupported("it converts to a type other than float or double")
    return x


LAYERS: dict[str, Rule] = {
    **{name: partial(_operator, op) for name, op in _PLAIN_OPERATORS.items()},
    "nn.Threshold": lambda c, x: activation.threshold(c.b, x, c.number("threshold"), c.number("val")),
    "nn.ReLU": lambda c, x: activation.threshold(c.b, x, c.number("threshold", 0), c.number("val", 0)),
    "nn.ReLU6": lambda c, x: activation.clip(c.b, x, 0, 6),
    "nn.LeakyReLU": _leaky_relu,
    "w2nn.LeakyReLU": _leaky_relu,
    "nn.PReLU": _prelu,
    "nn.RReLU": lambda c, x: activation.leaky_relu(c.b, x, (c.number("lower") + c.number("upper")) / 2),
    "nn.ELU": lambda c, x: activation.elu(c.b, x, c.number("alpha")),
    "nn.HardTanh": _hard_tanh,
    "nn.Clamp": _hard_tanh,
    "w2nn.InplaceClip01": lambda c, x: activation.clip(c.b, x, 0, 1),
    "nn.SoftPlus": lambda c, x: activation.softplus(c.b, x, c.number("beta", 1), c.number("threshold", 20)),
    "nn.LogSigmoid": lambda c, x: activation.log_sigmoid(c.b, x),
    "nn.HardShrink": lambda c, x: activation.hard_shrink(c.b, x, c.number("lambda")),
    "nn.SoftShrink": lambda c, x: activation.soft_shrink(c.b, x, c.number("lambda")),
    "nn.TanhShrink": lambda c, x: activation.tanh_shrink(c.b, x),
    "nn.Power": lambda c, x: arithmetic.power(c.b, x, c.number("pow")),
    "nn.Square": lambda c, x: arithmetic.power(c.b, x, 2),
    "nn.SoftMax": _softmax,
    "nn.SpatialSoftMax": _softmax,
    "cudnn.SpatialSoftMax": _softmax,
    "cudnn.SoftMax": partial(_over_whole_samples, _softmax),
    "nn.LogSoftMax": _log_softmax,
    "nn.SpatialLogSoftMax": _log_softmax,
    "cudnn.SpatialLogSoftMax": _log_softmax,
    "cudnn.LogSoftMax": partial(_over_whole_samples, _log_softmax),
    "nn.SoftMin": lambda c, x: activation.softmin(c.b, x, expect.channel_axis(c.b, x)),
    "nn.Dropout": lambda c, x: x if c.flag("v2") else _scaled_dropout(c, x),
    "nn.SpatialDropout": _scaled_dropout,
    "nn.VolumetricDropout": _scaled_dropout,
    "nn.MulConstant": lambda c, x: arithmetic.multiply(c.b, x, c.number("constant_scalar")),
    "nn.AddConstant": lambda c, x: arithmetic.add(c.b, x, c.number("constant_scalar")),
    "nn.Mul": partial(_with_stored, "Mul", "weight"),
    "nn.CMul": partial(_with_stored, "Mul", "weight"),
    "nn.Add": partial(_with_stored, "Add", "bias"),
    "nn.CAdd": partial(_with_stored, "Add", "bias"),
    "nn.Copy": _copy,
}
