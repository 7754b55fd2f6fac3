"""Normalisations."""

from functools import partial

from nnconvert._frontends.torch7.settings import Rule, Torch7Settings
from nnconvert._frontends.torch7.windows import batch_last
from nnconvert._layers import expect, layout, norm
from nnconvert._layers.value import Value

_DEFAULT_EPS = 1e-5


def _batch_norm(rank: int, layer: Torch7Settings, x: Value) -> Value:
    """A lone sample gains a batch axis, and keeps it."""
    expect.rank(layer.b, x, rank, rank - 1)
    batch = x if x.rank == rank else layout.unsqueeze(layer.b, x, 0)
    statistics = layer.tensor("running_mean"), layer.tensor("running_var")
    return norm.batch_norm(layer.b, batch, *statistics, layer.affine, layer.number("eps", _DEFAULT_EPS))


def _instance_norm(layer: Torch7Settings, x: Value) -> Value:
    """As the class intends, and as it ran until nn began to give a batch of one the running statistics, in 2017."""
    expect.rank(layer.b, x, 4)
    return norm.instance_norm(layer.b, x, layer.affine, layer.number("eps", _DEFAULT_EPS))


def _across_channels(layer: Torch7Settings, x: Value, alpha: float, beta: float, k: float) -> Value:
    size = layer.count("size")
    if size % 2 == 0:
        raise layer.b.unsupported(f"its size ({size}) is even, which Torch7's back ends do not agree on")
    return layout.batched(layer.b, x, 4, lambda batch: norm.local_response_norm(layer.b, batch, size, alpha, beta, k))


def _response_norm(layer: Torch7Settings, x: Value) -> Value:
    return _across_channels(layer, x, layer.number("alpha"), layer.number("beta"), layer.number("k"))


def _ccn2_response_norm(layer: Torch7Settings, x: Value) -> Value:
    """Releases without the field `blocked` always worked in blocks of channels."""
    if layer.flag("blocked", default=True):
        raise layer.b.unsupported("it normalises in blocks of channels (blocked)")
    return _across_channels(
        layer, x, layer.number("addScale") * layer.count("size"), layer.number("powScale"), layer.number("minDiv")
    )


def _normalize(layer: Torch7Settings, x: Value) -> Value:
    b, p, eps = layer.b, layer.number("p"), layer.number("eps", 1e-10)
    expect.rank(b, x, 2, 1)
    if p <= 0:
        raise b.unsupported(f"its p ({p:g}) is not above 0")
    return norm.unit_length(b, x, -1, p, eps)


LAYERS: dict[str, Rule] = {
    **{
        f"{package}.{kind}BatchNormalization": partial(_batch_norm, rank)
        for package in ("nn", "cudnn")
        for kind, rank in (("", 2), ("Spatial", 4), ("Volumetric", 5))
    },
    "nn.InstanceNormalization": _instance_norm,
    "nn.SpatialCrossMapLRN": _response_norm,
    "cudnn.SpatialCrossMapLRN": _response_norm,
    "inn.SpatialCrossResponseNormalization": _response_norm,
    "ccn2.SpatialCrossResponseNormalization": batch_last(_ccn2_response_norm),
    "nn.Normalize": _normalize,
}
