"""Activations, normalisations, and the layers that do nothing in evaluation mode."""

from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule
from nnconvert._frontends.pytorch.windows import spatial
from nnconvert._layers import activation, expect, norm
from nnconvert._layers.value import Value

_BATCH_NORM_RANKS = {"BatchNorm1d": (2, 3), "BatchNorm2d": (4,), "BatchNorm3d": (5,)}
_FLOAT32_EPSILON = 2.0**-23
_FLOAT64_EPSILON = 2.0**-52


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


def _with_running_statistics(layer: PyTorchSettings, x: Value) -> Value:
    mean, variance = layer.tensor("running_mean"), layer.tensor("running_var")
    return norm.batch_norm(layer.b, x, mean, variance, layer.affine, layer.number("eps"))


def _batch_norm(layer: PyTorchSettings, x: Value) -> Value:
    if layer.module.type in _BATCH_NORM_RANKS:
        expect.rank(layer.b, x, *_BATCH_NORM_RANKS[layer.module.type])
    if layer.optional_tensor("running_mean") or layer.optional_tensor("running_var"):
        return _with_running_statistics(layer, x)
    return norm.batch_statistics_norm(layer.b, x, layer.affine, layer.number("eps"))


def _instance_norm(layer: PyTorchSettings, x: Value) -> Value:
    """Releases before 0.4 always stored running statistics, but used them only if told to."""
    if layer.flag("track_running_stats", layer.flag("use_running_stats")):
        return _with_running_statistics(layer, x)
    return norm.instance_norm(layer.b, x, layer.affine, layer.number("eps"))


def _group_norm(layer: PyTorchSettings, x: Value) -> Value:
    return norm.group_norm(layer.b, x, layer.count("num_groups"), layer.affine, layer.number("eps"))


def _layer_norm(layer: PyTorchSettings, x: Value) -> Value:
    return norm.layer_norm(layer.b, x, layer.integers("normalized_shape"), layer.affine, layer.number("eps"))


def _rms_norm(layer: PyTorchSettings, x: Value) -> Value:
    """With no eps it takes the epsilon of the type that it computes in, which for half types is float32."""
    weight = layer.optional_tensor("weight")
    eps = layer.number("eps", _FLOAT64_EPSILON if weight and weight.dtype.itemsize == 8 else _FLOAT32_EPSILON)
    return norm.rms_norm(layer.b, x, layer.integers("normalized_shape"), weight, eps)


def _response_options(layer: PyTorchSettings) -> tuple[int, float, float, float]:
    return layer.count("size"), layer.number("alpha"), layer.number("beta"), layer.number("k")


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
    **{f"batchnorm.{name}": _batch_norm for name in (*_BATCH_NORM_RANKS, "SyncBatchNorm")},
    **spatial("instancenorm.InstanceNorm", _instance_norm),
    "normalization.GroupNorm": _group_norm,
    "normalization.LayerNorm": _layer_norm,
    "normalization.RMSNorm": _rms_norm,
    "normalization.LocalResponseNorm": lambda layer, x: norm.local_response_norm(layer.b, x, *_response_options(layer)),
    "normalization.CrossMapLRN2d": lambda layer, x: norm.cross_map_norm(layer.b, x, *_response_options(layer)),
}
