"""Normalisation layers."""

from nnconvert._frontends.pytorch.stored import Lowering, Stored
from nnconvert._frontends.pytorch.windows import spatial
from nnconvert._layers import expect, norm
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value

_BATCH_NORM_RANKS = {"BatchNorm1d": (2, 3), "BatchNorm2d": (4,), "BatchNorm3d": (5,)}
_FLOAT32_EPSILON = 2.0**-23
_FLOAT64_EPSILON = 2.0**-52


def _affine(layer: Stored) -> norm.Affine:
    return norm.Affine(layer.optional_tensor("weight"), layer.optional_tensor("bias"))


def _with_running_statistics(b: Builder, layer: Stored, x: Value) -> Value:
    mean, variance = layer.tensor("running_mean"), layer.tensor("running_var")
    return norm.batch_norm(b, x, mean, variance, _affine(layer), layer.number("eps"))


def _batch_norm(b: Builder, layer: Stored, x: Value) -> Value:
    if layer.module.type in _BATCH_NORM_RANKS:
        expect.rank(b, x, *_BATCH_NORM_RANKS[layer.module.type])
    if layer.optional_tensor("running_mean") or layer.optional_tensor("running_var"):
        return _with_running_statistics(b, layer, x)
    return norm.batch_statistics_norm(b, x, _affine(layer), layer.number("eps"))


def _instance_norm(b: Builder, layer: Stored, x: Value) -> Value:
    """Releases before 0.4 always stored running statistics, but used them only if told to."""
    if layer.flag("track_running_stats", layer.flag("use_running_stats")):
        return _with_running_statistics(b, layer, x)
    return norm.instance_norm(b, x, _affine(layer), layer.number("eps"))


def _group_norm(b: Builder, layer: Stored, x: Value) -> Value:
    return norm.group_norm(b, x, layer.integer("num_groups", least=1), _affine(layer), layer.number("eps"))


def _layer_norm(b: Builder, layer: Stored, x: Value) -> Value:
    return norm.layer_norm(b, x, layer.integers("normalized_shape"), _affine(layer), layer.number("eps"))


def _rms_norm(b: Builder, layer: Stored, x: Value) -> Value:
    """With no eps it takes the epsilon of the type that it computes in, which for half types is float32."""
    weight = layer.optional_tensor("weight")
    eps = layer.number("eps", _FLOAT64_EPSILON if weight and weight.dtype.itemsize == 8 else _FLOAT32_EPSILON)
    return norm.rms_norm(b, x, layer.integers("normalized_shape"), weight, eps)


def _response_options(layer: Stored) -> tuple[int, float, float, float]:
    return layer.integer("size", least=1), layer.number("alpha"), layer.number("beta"), layer.number("k")


LAYERS: dict[str, Lowering] = {
    **{f"batchnorm.{name}": _batch_norm for name in (*_BATCH_NORM_RANKS, "SyncBatchNorm")},
    **spatial("instancenorm.InstanceNorm", _instance_norm),
    "normalization.GroupNorm": _group_norm,
    "normalization.LayerNorm": _layer_norm,
    "normalization.RMSNorm": _rms_norm,
    "normalization.LocalResponseNorm": lambda b, layer, x: norm.local_response_norm(b, x, *_response_options(layer)),
    "normalization.CrossMapLRN2d": lambda b, layer, x: norm.cross_map_norm(b, x, *_response_options(layer)),
}
