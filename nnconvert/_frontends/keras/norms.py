"""Normalisations, and the layers that only scale and shift."""

from collections.abc import Callable, Sequence

from nnconvert._frontends.keras.settings import KerasSettings, Rule
from nnconvert._layers import channels_last, expect, layout, norm
from nnconvert._layers.arithmetic import add, binary, divide, multiply, reduce, subtract
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import sample
from nnconvert._layers.value import Value
from nnconvert._model.layout import inverse
from nnconvert._model.module import Module

_EPSILON = 1e-3
_LEAST_DEVIATION = 1e-7
_LEAST_SQUARES = 1e-12


def axes_of(layer: KerasSettings, x: Value, name: str = "axis", default: object = -1) -> list[int]:
    """A setting's axes, from 0 and in rising order."""
    return sorted({expect.axis(layer.b, x, axis) for axis in layer.integers(name, default=default, least=-x.rank - 1)})


def _affine(layer: KerasSettings) -> norm.Affine:
    gamma = layer.weight("gamma") if layer.flag("scale", True) else None
    return norm.Affine(gamma, layer.weight("beta") if layer.flag("center", True) else None)


def _on_channels(layer: KerasSettings, x: Value, apply: Callable[[Value], Value]) -> Value:
    """Runs `apply` with the layer's one axis as axis 1."""
    b, axes = layer.b, axes_of(layer, x)
    if len(axes) != 1 or axes == [0]:
        raise layer.bad_setting("axis")
    if axes[0] == x.rank - 1:
        return channels_last.apply(b, x, apply)
    return layout.move_axis(b, apply(layout.move_axis(b, x, axes[0], 1)), 1, axes[0])


def _on_last_axes(layer: KerasSettings, x: Value, apply: Callable[[Value, Sequence[int]], Value]) -> Value:
    """Runs `apply` with the layer's axes moved to the end. It also gets their sizes."""
    b, axes = layer.b, axes_of(layer, x)
    order = (*(axis for axis in range(x.rank) if axis not in axes), *axes)
    stored = next(iter(layer.module.parameters.values()), None)
    sizes = stored.shape if stored and len(stored.shape) == len(axes) else b.pin(*(x.shape[axis] for axis in axes))
    return layout.transpose(b, apply(layout.transpose(b, x, order), sizes), inverse(order))


def _batch_norm(layer: KerasSettings, x: Value) -> Value:
    if layer.flag("trainable", True) or layer.is_standalone:  # otherwise, freezing it keeps it in inference mode
        layer.refuse_training()
    statistics, eps = (layer.weight("moving_mean"), layer.weight("moving_variance")), layer.number("epsilon", _EPSILON)
    return _on_channels(layer, x, lambda x: norm.batch_norm(layer.b, x, *statistics, _affine(layer), eps))


def _group_norm(layer: KerasSettings, x: Value) -> Value:
    b, groups, eps = layer.b, layer.integer("groups", 32, least=-1), layer.number("epsilon", _EPSILON)
    if not groups or layer.integer("axis", -1) < -1:
        raise layer.bad_setting("axis" if groups else "groups")
    if x.mask and layer.is_before(3):
        raise b.unsupported("its input has a mask")
    return _on_channels(
        layer, x, lambda x: norm.group_norm(b, x, groups if groups > 0 else b.pin(x.shape[1])[0], _affine(layer), eps)
    )


def _layer_norm(layer: KerasSettings, x: Value) -> Value:
    layer.only("rms_scaling", False)
    eps = layer.number("epsilon", _EPSILON)
    return _on_last_axes(layer, x, lambda x, sizes: norm.layer_norm(layer.b, x, sizes, _affine(layer), eps))


def _rms_norm(layer: KerasSettings, x: Value) -> Value:
    eps = layer.number("epsilon", 1e-6)
    return _on_last_axes(layer, x, lambda x, sizes: norm.rms_norm(layer.b, x, sizes, layer.weight("scale"), eps))


def unit_length(b: Builder, x: Value, axes: Sequence[int], least_squares: float = _LEAST_SQUARES) -> Value:
    x = b.floats(x)
    squares = binary(b, "Max", reduce(b, "Sum", multiply(b, x, x), axes, keep=True), least_squares)
    return divide(b, x, b.emit("Sqrt", squares))


def _normalization(layer: KerasSettings, x: Value) -> Value:
    b = layer.b
    axes = axes_of(layer, x, default=[])

    def statistic(name: str) -> Value:
        value = layer.operand(name) if layer.has(name) else b.weight(layer.weight(name), name)
        if value.rank > len(axes) and any(size != 1 for size in value.shape[: value.rank - len(axes)]):
            raise b.unsupported(f"its {name} has more axes than it normalises")
        sizes = dict(zip(reversed(axes), map(sample, reversed(value.shape)), strict=False))
        return layout.reshape(b, value, [sizes.get(axis, 1) for axis in range(x.rank)])

    mean, variance = statistic("mean"), statistic("variance")
    deviation = binary(b, "Max", b.emit("Sqrt", variance), _LEAST_DEVIATION)
    if layer.flag("invert"):
        return channels_last.elementwise(b, [x, mean, deviation], lambda x, m, d: add(b, multiply(b, x, d), m))
    return channels_last.elementwise(b, [x, mean, deviation], lambda x, m, d: divide(b, subtract(b, x, m), d))


def pixel_range(root: Module) -> int | None:
    """255 if a layer before the first with weights divides by about that, or takes off a mean on that scale."""
    for _, layer in root.named_modules():
        scale, mean = layer.attributes.get("scale"), layer.attributes.get("mean")
        if layer.type == "Rescaling" and isinstance(scale, float) and 1 / 256 <= scale <= 1 / 127:
            return 255
        if layer.type == "Normalization" and isinstance(mean, list) and mean and isinstance(mean[0], float):
            return 255 if mean[0] > 1 else None
        if layer.own_tensors():
            break
    return None


def _rescaling(layer: KerasSettings, x: Value) -> Value:
    b, scale = layer.b, layer.operand("scale")
    if layer.get("offset", 0) == 0:
        return channels_last.elementwise(b, [x, scale], lambda x, scale: multiply(b, x, scale))
    operands = [x, scale, layer.operand("offset")]
    return channels_last.elementwise(b, operands, lambda x, scale, offset: add(b, multiply(b, x, scale), offset))


NORMS: dict[str, Rule] = {
    **dict.fromkeys(("BatchNormalization", "BatchNormalizationV1", "SyncBatchNormalization"), _batch_norm),
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "UnitNormalization": lambda layer, x: unit_length(layer.b, x, axes_of(layer, x)),
}
LAYERS = NORMS | {"RMSNormalization": _rms_norm, "Normalization": _normalization, "Rescaling": _rescaling}
