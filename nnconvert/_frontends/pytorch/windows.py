"""Convolutions, pools, and the other layers that slide a window."""

import math

from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule
from nnconvert._layers import adaptive, arithmetic, conv, expect, layout, pad, patches, pool
from nnconvert._layers.value import Data, Value
from nnconvert._layers.window import Axis, Pads

_PADDING_MODES: dict[str, pad.Mode] = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def _axes(layer: PyTorchSettings, count: int) -> list[Axis]:
    kernel = layer.integers("kernel_size", count)
    stride = kernel if layer.get("stride") in (None, (), []) else layer.integers("stride", count)
    dilation = layer.integers("dilation", count, default=1)
    extra = layer.integers("output_padding", count, default=0, least=0)
    if not isinstance(layer.get("padding"), str):
        pads = [(amount, amount) for amount in layer.integers("padding", count, default=0, least=0)]
        return list(map(Axis, kernel, stride, dilation, pads, extra))
    axes = list(map(Axis, kernel, stride, dilation))
    is_same = layer.choice("padding", ("same", "valid")) == "same"
    return [axis._replace(padding="same") for axis in axes] if is_same else axes


def _convolution(layer: PyTorchSettings, x: Value) -> Value:
    axes, mode = _axes(layer, layer.axes), _PADDING_MODES[layer.choice("padding_mode", _PADDING_MODES, "zeros")]
    if mode != "constant":
        pads = _explicit_pads(layer, axes, mode)
        axes = [axis._replace(padding=sides) for axis, sides in zip(axes, pads, strict=True)]
    weight, bias, groups = layer.tensor("weight"), layer.optional_tensor("bias"), layer.integer("groups")
    return conv.convolve(layer.b, x, weight, bias, axes, groups=groups, mode=mode)


def _explicit_pads(layer: PyTorchSettings, axes: list[Axis], mode: pad.Mode) -> list[Pads]:
    """What a convolution whose padding is not zeros adds, which depends on the release that saved it."""
    for name in ("_reversed_padding_repeated_twice", "_padding_repeated_twice"):  # the second is that of 1.5
        if layer.has(name):
            return margins(layer.integers(name, 2 * len(axes), least=0))
    amounts = [axis.stated_pads[0] for axis in axes]
    if mode != "wrap":
        raise layer.b.unsupported("the release that saved it had no such padding_mode, and padded with zeros")
    if 1 in amounts and not layer.has("_backend"):
        raise layer.b.unsupported("releases up to 1.4 differ on a circular padding of 1")
    return [(0, 0) if amount == 1 else ((amount + 1) // 2, amount // 2) for amount in amounts]


def margins(padding: tuple[int, ...]) -> list[Pads]:
    """PyTorch lists the last axis first."""
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


def _transposed_convolution(layer: PyTorchSettings, x: Value) -> Value:
    layer.choice("padding_mode", ("zeros",), "zeros")
    weight, bias, groups = layer.tensor("weight"), layer.optional_tensor("bias"), layer.integer("groups")
    return conv.convolve_transposed(layer.b, x, weight, bias, _axes(layer, layer.axes), groups=groups)


def _pool_window(layer: PyTorchSettings) -> tuple[list[Axis], bool]:
    """The axes, and whether the output size is rounded up."""
    axes, ceil = _axes(layer, layer.axes), layer.flag("ceil_mode")
    if ceil and layer.is_before_1_6 and any(axis.stride > axis.span and axis.padding == (0, 0) for axis in axes):
        raise layer.b.unsupported("old releases differ on a ceil_mode window that starts past the input")
    return axes, ceil


def _max_pool(layer: PyTorchSettings, x: Value) -> Data:
    axes, ceil = _pool_window(layer)
    apply = pool.max_pool_with_indices if layer.flag("return_indices") else pool.max_pool
    return apply(layer.b, x, axes, ceil=ceil)


def _average_pool(layer: PyTorchSettings, x: Value) -> Value:
    axes, ceil = _pool_window(layer)
    divisor = None if layer.get("divisor_override") is None else layer.nonzero("divisor_override")
    return pool.average_pool(
        layer.b, x, axes, ceil=ceil, count_padding=layer.flag("count_include_pad", True), divisor=divisor
    )


def _lp_pool(layer: PyTorchSettings, x: Value) -> Value:
    """A window that the edge cuts short is scaled up to the whole kernel."""
    b = layer.b
    axes, ceil = _pool_window(layer)
    p = layer.nonzero("norm_type")
    if math.isinf(p):
        sign = math.copysign(1, p)
        largest = pool.max_pool(b, arithmetic.multiply(b, b.emit("Abs", x), sign), axes, ceil=ceil)
        return arithmetic.multiply(b, largest, sign)
    means = pool.average_pool(b, arithmetic.power(b, x, p), axes, ceil=ceil)
    return arithmetic.power(b, arithmetic.multiply(b, means, math.prod(axis.kernel for axis in axes)), 1 / p)


def _adaptive_average_pool(layer: PyTorchSettings, x: Value) -> Value:
    return adaptive.adaptive_pool(layer.b, x, layer.optional_integers("output_size", layer.axes))


def _adaptive_max_pool(layer: PyTorchSettings, x: Value) -> Data:
    sizes = layer.optional_integers("output_size", layer.axes)
    if layer.flag("return_indices"):
        return adaptive.adaptive_max_pool_with_indices(layer.b, x, sizes)
    return adaptive.adaptive_pool(layer.b, x, sizes, maximum=True)


def _unfold(layer: PyTorchSettings, x: Value) -> Value:
    return layout.batched(layer.b, x, 4, lambda batch: patches.unfold(layer.b, batch, _axes(layer, 2)))


def _fold(layer: PyTorchSettings, x: Value) -> Value:
    sizes = layer.integers("output_size", 2)
    return layout.batched(layer.b, x, 3, lambda batch: patches.fold(layer.b, batch, sizes, _axes(layer, 2)))


def spatial(name: str, rule: Rule) -> dict[str, Rule]:
    """Table rows for the 1d, 2d and 3d forms of a layer that also takes a sample without a batch axis."""

    def lower(layer: PyTorchSettings, x: Value) -> Data:
        expect.rank(layer.b, x, layer.axes + 2, layer.axes + 1)
        if x.rank == layer.axes + 2:
            return rule(layer, x)
        result = rule(layer, layout.unsqueeze(layer.b, x, 0))
        if isinstance(result, Value):
            return layout.squeeze(layer.b, result, 0)
        return tuple(layout.squeeze(layer.b, value, 0) for value in expect.tensors(layer.b, result))

    return {f"{name}{count}d": lower for count in (1, 2, 3)}


LAYERS: dict[str, Rule] = {
    **spatial("conv.Conv", _convolution),
    **spatial("conv.ConvTranspose", _transposed_convolution),
    **spatial("pooling.MaxPool", _max_pool),
    **spatial("pooling.AvgPool", _average_pool),
    **spatial("pooling.LPPool", _lp_pool),
    **spatial("pooling.AdaptiveAvgPool", _adaptive_average_pool),
    **spatial("pooling.AdaptiveMaxPool", _adaptive_max_pool),
    "fold.Unfold": _unfold,
    "fold.Fold": _fold,
}
