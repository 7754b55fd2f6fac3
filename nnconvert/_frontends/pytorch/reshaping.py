"""Layers that pad, resample or rearrange."""

from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule
from nnconvert._frontends.pytorch.windows import margins
from nnconvert._frontends.settings import SMALLEST
from nnconvert._layers import adaptive, expect, layout, pad, patches, resize
from nnconvert._layers.size import Dims
from nnconvert._layers.value import Value

_PADS: dict[str, pad.Mode] = {
    "Zero": "constant",
    "Constant": "constant",
    "Reflection": "reflect",
    "Replication": "edge",
    "Circular": "wrap",
}
# For each mode but 'area': how it samples, and the ranks that it takes.
_UPSAMPLING: dict[str, tuple[resize.Mode, tuple[int, ...]]] = {
    "nearest": ("nearest", (4, 3, 5)),
    "nearest-exact": ("nearest-exact", (4, 3, 5)),
    "linear": ("linear", (3,)),
    "bilinear": ("linear", (4,)),
    "trilinear": ("linear", (5,)),
    "bicubic": ("cubic", (4,)),
}


def _pad(layer: PyTorchSettings, x: Value) -> Value:
    mode = _PADS[layer.module.type.partition("Pad")[0]]
    padding = layer.integers("padding", least=SMALLEST)
    if len(padding) % 2:
        raise layer.bad_setting("padding")
    if mode != "constant":
        expect.rank(layer.b, x, len(padding) // 2 + 2, len(padding) // 2 + 1)
    return pad.pad(layer.b, x, margins(padding), mode, layer.number("value", 0))


def _upsample(layer: PyTorchSettings, x: Value) -> Value:
    b = layer.b
    first_mode = "bilinear" if layer.module.type == "UpsamplingBilinear2d" else "nearest"  # 0.1 stores none
    name = layer.choice("mode", (*_UPSAMPLING, "area"), first_mode)
    mode, ranks = _UPSAMPLING["nearest" if name == "area" else name]
    has_size = layer.get("size") not in (None, (None, None))
    given = layer.items("size" if has_size else "scale_factor", None)
    expect.rank(b, x, *([len(given) + 2] if len(given) > 1 and len(given) + 2 in ranks else ranks))
    # Until 0.4 the corners were always aligned, and until 1.6 the ratio of the sizes replaced the factor.
    align_corners = layer.flag("align_corners", not layer.has("align_corners")) and mode in ("linear", "cubic")
    uses_ratio = layer.flag("recompute_scale_factor", layer.is_before_1_6) or name == "area"
    sizes: Dims
    if has_size:
        sizes = layer.integers("size", x.rank - 2)
    else:
        factors = layer.factors("scale_factor", x.rank - 2)
        if name != "area" and (not uses_ratio or all(factor.is_integer() for factor in factors)):
            return resize.resize_by(b, x, factors, mode, align_corners=align_corners)
        sizes = resize.scaled_sizes(b, x, factors)
    if name == "area":
        return adaptive.adaptive_pool(b, x, sizes)
    return resize.resize_to(b, x, sizes, mode, align_corners=align_corners)


def _unflatten(layer: PyTorchSettings, x: Value) -> Value:
    sizes = layer.integers("unflattened_size", least=-1)
    if not sizes or 0 in sizes or sizes.count(-1) > 1:
        raise layer.bad_setting("unflattened_size")
    return layout.unflatten(layer.b, x, layer.integer("dim"), sizes)


LAYERS: dict[str, Rule] = {
    **{f"padding.{kind}Pad{count}d": _pad for kind in _PADS for count in (1, 2, 3)},
    **{f"upsampling.{name}": _upsample for name in ("Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d")},
    "flatten.Flatten": lambda layer, x: layout.flatten(
        layer.b, x, layer.integer("start_dim"), layer.integer("end_dim")
    ),
    "flatten.Unflatten": _unflatten,
    "pixelshuffle.PixelShuffle": lambda layer, x: patches.pixel_shuffle(layer.b, x, layer.count("upscale_factor")),
    "pixelshuffle.PixelUnshuffle": lambda layer, x: patches.pixel_unshuffle(
        layer.b, x, layer.count("downscale_factor")
    ),
    "channelshuffle.ChannelShuffle": lambda layer, x: patches.channel_shuffle(layer.b, x, layer.count("groups")),
}
