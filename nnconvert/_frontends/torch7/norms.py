"""Normalisations."""

from functools import partial

from nnconvert._frontends.torch7.call import Call, Rule
from nnconvert._frontends.torch7.windows import batch_last
from nnconvert._layers import expect, layout, norm
from nnconvert._layers.value import Value

_DEFAULT_EPS = 1e-5


def _batch_norm(rank: int, c: Call, x: Value) -> Value:
    """A lone sample gains a batch axis, and keeps it."""
    expect.rank(c.b, x, rank, rank - 1)
    batch = x if x.rank == rank else layout.unsqueeze(c.b, x, 0)
    statistics = c.tensor("running_mean"), c.tensor("running_var")
    return norm.batch_norm(c.b, batch, *statistics, c.affine, c.number("eps", _DEFAULT_EPS))


def _instance_norm(c: Call, x: Value) -> Value:
    """As the class intends, and as it ran until nn began to give a batch of one the running statistics, in 2017."""
    expect.rank(c.b, x, 4)
    return norm.instance_norm(c.b, x, c.affine, c.number("eps", _DEFAULT_EPS))


def _across_channels(c: Call, x: Value, alpha: float, beta: float, k: float) -> Value:
    size = c.count("size")
    if size % 2 == 0:
        raise c.b.unsupported(f"its size ({size}) is even, which Torch7's back ends do not agree on")
    return layout.batched(c.b, x, 4, lambda batch: norm.local_response_norm(c.b, batch, size, alpha, beta, k))


def _response_norm(c: Call, x: Value) -> Value:
    return _across_channels(c, x, c.number("alpha"), c.number("beta"), c.number("k"))


def _ccn2_response_norm(c: Call, x: Value) -> Value:
    """Releases without the field `blocked` always worked in blocks of channels."""
    if c.flag("blocked", default=True):
        raise c.b.unsupported("it normalises in blocks of channels (blocked)")
    return _across_channels(c, x, c.number("addScale") * c.count("size"), c.number("powScale"), c.number("minDiv"))


def _normalize(c: Call, x: Value) -> Value:
    b, p, eps = c.b, c.number("p"), c.number("eps", 1e-10)
    expect.rank(b, x, 2, 1)
    if p <= 0:
        raise b.unsupported(f"its p ({p}) is not above 0")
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
