"""Layers with weights, other than convolutions."""

from collections.abc import Sequence

from nnconvert._frontends.caffe.settings import CaffeSettings, Rule
from nnconvert._frontends.caffe.weights import running_statistic
from nnconvert._layers import activation, dense, expect, layout, norm
from nnconvert._layers.arithmetic import add, multiply
from nnconvert._layers.errors import label
from nnconvert._layers.value import Value


def scale(layer: CaffeSettings, bottoms: Sequence[Value]) -> Value:
    x, *given = bottoms
    y = multiply(layer.b, x, _aligned(layer, x, *given) if given else _learnt(layer, x, "weight"))
    if not layer.flag("bias_term"):
        return y
    return add(layer.b, y, _learnt(layer, x, "bias", given[0].rank if given else None))


def bias(layer: CaffeSettings, bottoms: Sequence[Value]) -> Value:
    x, *given = bottoms
    return add(layer.b, x, _aligned(layer, x, *given) if given else _learnt(layer, x, "bias"))


def _aligned(layer: CaffeSettings, x: Value, other: Value) -> Value:
    """`other`, whose axes are those of `x` from the layer's axis on, with axes of 1 after them."""
    if not other.rank:
        return other
    b, first = layer.b, expect.axis(layer.b, x, layer.integer("axis", 1))
    expect.rank_from(b, x, first + other.rank)
    expect.same_shape(b, other, x.shape[first : first + other.rank])
    return layout.reshape(b, other, (*other.shape, *[1] * (x.rank - first - other.rank)))


def _learnt(layer: CaffeSettings, x: Value, name: str, rank: int | None = None) -> Value:
    """A blob, aligned likewise."""
    b, first = layer.b, expect.axis(layer.b, x, layer.integer("axis", 1))
    rank = layer.integer("num_axes", 1, least=-1) if rank is None else rank
    rank = x.rank - first if rank == -1 else rank
    expect.rank_from(b, x, first + rank)
    stored = layer.blob(name).shape
    shape = (*[1] * rank, *stored)[len(stored) :]
    for axis, size in enumerate(shape, first):
        expect.size(b, x, axis, size)
    trailing = [1] * (x.rank - first - rank) if rank else []
    return b.weight(layer.blob(name, shape).reshape((*shape, *trailing)), name)


def _inner_product(layer: CaffeSettings, x: Value) -> Value:
    outputs = layer.count("num_output")
    inputs = layer.blob("weight").numel // outputs
    if layer.flag("transpose"):
        weight = layer.blob("weight", (inputs, outputs)).permute((1, 0))
    else:
        weight = layer.blob("weight", (outputs, inputs))
    return dense.linear(layer.b, layout.flatten(layer.b, x, layer.integer("axis", 1)), weight, layer.bias())


def _embed(layer: CaffeSettings, x: Value) -> Value:
    rows = dense.lookup(layer.b, x, layer.blob("weight", (layer.count("input_dim"), layer.count("num_output"))))
    offset = layer.bias()
    return add(layer.b, rows, layer.b.weight(offset, "bias")) if offset else rows


def _batch_norm(layer: CaffeSettings, x: Value) -> Value:
    b, eps, channels = layer.b, layer.number("eps", 1e-5), layer.blob("mean_sum").numel
    factor = layer.blob("scale_factor", ())
    mean, variance = (running_statistic(layer.blob(name, [channels]), factor) for name in ("mean_sum", "variance_sum"))
    if layer.flag("use_global_stats", True):
        return norm.batch_norm(b, x, mean, variance, norm.Affine(), eps)
    b.notes.append(f"{label(*b.place)} has use_global_stats: false, so each sample's result depends on its batch.")
    return norm.batch_statistics_norm(b, x, norm.Affine(), eps)


def _prelu(layer: CaffeSettings, x: Value) -> Value:
    return activation.prelu(layer.b, x, layer.blob("weight", () if layer.flag("channel_shared") else None))


def _normalize(layer: CaffeSettings, x: Value) -> Value:
    b = layer.b
    expect.rank_from(b, x, 2)
    rows = b.floats(layout.flatten(b, x, 1) if layer.flag("across_spatial", True) else x)
    y = layout.reshape(b, norm.unit_length(b, rows, 1, 2, layer.number("eps", 1e-10)), x.shape)
    if layer.flag("channel_shared", True):
        return multiply(b, y, b.weight(layer.blob("weight", ()), "weight"))
    return norm.scale_channels(b, y, norm.Affine(layer.blob("weight")))


RULES: dict[str, Rule] = {
    "InnerProduct": _inner_product,
    "Embed": _embed,
    "BatchNorm": _batch_norm,
    "PReLU": _prelu,
    "Normalize": _normalize,
}
