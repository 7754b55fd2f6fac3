"""Darknet's layers, other than its heads. The first of `sources` is the layer before, but for a route."""

from collections.abc import Callable, Sequence

from nnconvert._frontends.darknet.activations import activate
from nnconvert._frontends.settings import Settings
from nnconvert._layers import activation, conv, dense, expect, layout, norm, pad, pool, resize, sliding
from nnconvert._layers.arithmetic import add, combine, multiply, subtract
from nnconvert._layers.builder import Builder, Place
from nnconvert._layers.errors import label
from nnconvert._layers.size import sample, samples
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis
from nnconvert._model.module import join

_EPS = 1e-5


def _maps(b: Builder, x: Value) -> Value:
    """To Darknet, a connected layer's vector is maps of one cell."""
    return layout.reshape(b, x, (*x.shape, 1, 1)) if x.rank == 2 else x


def _strides(layer: Settings) -> tuple[int, int]:
    stride = layer.count("stride", 1)
    return layer.count("stride_y", stride), layer.count("stride_x", stride)


def _convolutional(layer: Settings, sources: Sequence[Value]) -> Value:
    b, size, groups = layer.b, layer.count("size", 1), layer.count("groups", 1)
    dilation, padding = layer.count("dilation", 1), layer.integer("padding", 0, least=0)
    dilation = dilation if size > 1 else 1
    padding = size // 2 if layer.flag("pad") else padding
    if dilation > 1 and 2 * padding != size - 1:  # Darknet then sizes its output as if there were no dilation
        raise b.unsupported("it is dilated without the padding that keeps its size, which Darknet computes wrongly")
    if (layer.flag("batch_normalize") or layer.flag("cbn")) != ("bn" in layer.module.children):
        raise b.unsupported("it differs in batch_normalize from the layer whose weights it shares")
    weight = layer.tensor("weight")
    expect.weight_shape(b, weight, "weight", (layer.count("filters", 1), *weight.shape[1:]))
    axes = [Axis(size, stride, dilation, (padding * dilation,) * 2) for stride in _strides(layer)]
    y = conv.convolve(b, _maps(b, sources[0]), weight, layer.optional_tensor("bias"), axes, groups=groups)
    return activate(layer, _with_own_norm(layer, y), "logistic")


def _connected(layer: Settings, sources: Sequence[Value]) -> Value:
    y = dense.linear(
        layer.b, layout.flatten(layer.b, sources[0], 1), layer.tensor("weight"), layer.optional_tensor("bias")
    )
    return activate(layer, _with_own_norm(layer, y), "logistic")


def _with_own_norm(layer: Settings, x: Value) -> Value:
    """Without `walk.run`, so that the whole stays one layer whose output is Darknet's."""
    if "bn" not in layer.module.children:
        return x
    b, outer, inner = layer.b, layer.b.place, layer.child("bn")
    b.place = Place(join(outer.name, "bn"), inner)
    y = _batch_norm(Settings(layer.walk, inner), [x])
    b.place = outer
    return y


def _batch_norm(layer: Settings, sources: Sequence[Value]) -> Value:
    statistics = layer.tensor("running_mean"), layer.tensor("running_var")
    return norm.batch_norm(layer.b, sources[0], *statistics, layer.affine, _EPS)


def _pooling_axes(layer: Settings) -> list[Axis]:
    """`padding` is the sum of both sides, of which the larger half comes last."""
    size = layer.count("size", layer.count("stride", 1))
    total = layer.integer("padding", size - 1, least=0)
    return [Axis(size, stride, padding=(total // 2, total - total // 2)) for stride in _strides(layer)]


def _maxpool(layer: Settings, sources: Sequence[Value]) -> Value:
    return pool.max_pool(layer.b, sources[0], _pooling_axes(layer), "cudnn")


def _local_avgpool(layer: Settings, sources: Sequence[Value]) -> Value:
    return pool.average_pool(layer.b, sources[0], _pooling_axes(layer), "onnx", count_padding=False)


def _route(layer: Settings, sources: Sequence[Value]) -> Value:
    """With `groups`, it takes that part of each source."""
    b, groups, group = layer.b, layer.count("groups", 1), layer.integer("group_id", 0, least=0)
    if group >= groups:
        raise layer.bad_setting("group_id")
    parts = []
    for x in sources:
        expect.multiple(b, x, 1, groups)
        channels = x.shape[1] // groups
        part = layout.narrow(b, x, 1, channels * group, channels) if groups > 1 else x
        parts.append(_maps(b, part) if len(sources) > 1 else part)
    return layout.concat(b, parts, 1)


def _shortcut(layer: Settings, sources: Sequence[Value]) -> Value:
    layer.only("weights_type", "none")
    layer.only("alpha", 1)  # only pjreddie's fork follows these two
    layer.only("beta", 1)
    b, x = layer.b, _maps(layer.b, sources[0])
    others = [_with_channels_of(b, x, _subsampled(b, x, _maps(b, other))) for other in sources[1:]]
    return activate(layer, combine(b, "Add", [x, *others]))


def _subsampled(b: Builder, x: Value, other: Value) -> Value:
    """Every n-th cell of maps that are n times the size of `x`, as pjreddie's ResNets need."""
    sizes = samples(x.shape[2:])
    (stride, *others) = {sample(larger) // size for larger, size in zip(other.shape[2:], sizes, strict=True)}
    if others or stride < 2:
        return other
    b.notes.append(f"{label(*b.place)} adds larger maps as pjreddie's fork does. AlexeyAB's adds other cells.")
    b.pin(*x.shape[2:], *other.shape[2:])
    bounds = [0, 0], [size * stride for size in sizes], [2, 3], [stride, stride]
    return b.emit("Slice", other, *map(b.vector, bounds), shape=(*other.shape[:2], *sizes))


def _with_channels_of(b: Builder, x: Value, other: Value) -> Value:
    """Only the channels that both have are added."""
    wanted, found = sample(x.shape[1]), sample(other.shape[1])
    if wanted == found:
        return other
    b.pin(x.shape[1], other.shape[1])
    return layout.narrow(b, other, 1, 0, wanted) if found > wanted else pad.at_one_end(b, other, 1, wanted - found, 0)


def _scale_channels(layer: Settings, sources: Sequence[Value]) -> Value:
    b, (gate, x) = layer.b, _two(layer, sources)
    for axis in (1,) if layer.flag("scale_wh") else (2, 3):
        expect.size(b, gate, axis, 1)
    return activate(layer, multiply(b, x, gate))


def _sam(layer: Settings, sources: Sequence[Value]) -> Value:
    return activate(layer, combine(layer.b, "Mul", _two(layer, sources)))


def _two(layer: Settings, sources: Sequence[Value]) -> list[Value]:
    if len(sources) != 2:
        raise layer.bad_setting("from")
    return [_maps(layer.b, x) for x in sources]


def _upsample(layer: Settings, sources: Sequence[Value]) -> Value:
    y = resize.resize_by(layer.b, _maps(layer.b, sources[0]), [layer.count("stride", 2)] * 2, "nearest")
    return multiply(layer.b, y, layer.number("scale", 1))


def _reorg(layer: Settings, sources: Sequence[Value]) -> Value:
    """[reorg3d] is space to depth. [reorg] does that to its input's memory, seen as fewer and larger maps."""
    b, x, stride = layer.b, sources[0], layer.count("stride", 1)
    height, width = sliding.spatial_sizes(b, x, 2)
    for axis in (2, 3):
        expect.multiple(b, x, axis, stride)
    batch, channels = x.shape[:2]
    shape = (batch, channels * stride**2, height // stride, width // stride)
    blocks = (batch, channels, shape[2], stride, shape[3], stride)
    if layer.module.type == "reorg":
        expect.multiple(b, x, 1, stride**2)
        blocks = (batch, channels // stride**2, height, stride, width, stride)
    return layout.reshape(b, layout.transpose(b, layout.reshape(b, x, blocks), (0, 3, 5, 1, 2, 4)), shape)


def _softmax(layer: Settings, sources: Sequence[Value]) -> Value:
    """Over all of a sample, or over each of its `groups`."""
    b, groups, temperature = layer.b, layer.count("groups", 1), layer.number("temperature", 1)
    if not temperature:
        raise layer.bad_setting("temperature")
    x = multiply(b, layout.flatten(b, sources[0], 1), 1 / temperature)
    if groups == 1:
        return activation.softmax(b, x, 1)
    return layout.flatten(b, activation.softmax(b, layout.unflatten(b, x, 1, (groups, -1)), 2), 1)


def _crop(layer: Settings, sources: Sequence[Value]) -> Value:
    """The middle of the image, taken from the range 0 to 1 to the range -1 to 1."""
    b, x = layer.b, sources[0]
    sliding.spatial_sizes(b, x, 2)
    for axis, name in ((2, "crop_height"), (3, "crop_width")):
        size = layer.count(name, 1)
        expect.at_least(b, x, axis, size)
        x = layout.narrow(b, x, axis, (x.shape[axis] - size) // 2, size)
    return x if layer.flag("noadjust") else subtract(b, add(b, x, x), 1)


def _cost(layer: Settings, sources: Sequence[Value]) -> Value:
    layer.get("scale")  # of the loss alone
    return sources[0]


RULES: dict[str, Callable[[Settings, Sequence[Value]], Value]] = {
    "convolutional": _convolutional,
    "connected": _connected,
    "batchnorm": _batch_norm,
    "activation": lambda layer, sources: activate(layer, sources[0]),
    "maxpool": _maxpool,
    "local_avgpool": _local_avgpool,
    "avgpool": lambda layer, sources: pool.global_pool(layer.b, _maps(layer.b, sources[0]), 2),
    "route": _route,
    "shortcut": _shortcut,
    "scale_channels": _scale_channels,
    "sam": _sam,
    "upsample": _upsample,
    "reorg": _reorg,
    "reorg3d": _reorg,
    "softmax": _softmax,
    "crop": _crop,
    "cost": _cost,
    "dropout": lambda layer, sources: sources[0],
    "empty": lambda layer, sources: sources[0],
}
