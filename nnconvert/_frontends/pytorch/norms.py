"""Normalisation layers."""

from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule
from nnconvert._frontends.pytorch.windows import spatial
from nnconvert._layers import expect, norm
from nnconvert._layers.value import Value

_BATCH_NORM_RANKS = {"BatchNorm1d": (2, 3), "BatchNorm2d": (4,), "BatchNorm3d": (5,)}
_FLOAT32_EPSILON = 2.0**-23
_FLOAT64_EPSILON = 2.0**-52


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


LAYERS: dict[str, Rule] = {
    **{f"batchnorm.{name}": _batch_norm for name in (*_BATCH_NORM_RANKS, "SyncBatchNorm")},
    **spatial("instancenorm.InstanceNorm", _instance_norm),
    "normalization.GroupNorm": _group_norm,
    "normalization.LayerNorm": _layer_norm,
    "normalization.RMSNorm": _rms_norm,
    "normalization.LocalResponseNorm": lambda layer, x: norm.local_response_norm(layer.b, x, *_response_options(layer)),
    "normalization.CrossMapLRN2d": lambda layer, x: norm.cross_map_norm(layer.b, x, *_response_options(layer)),
}
