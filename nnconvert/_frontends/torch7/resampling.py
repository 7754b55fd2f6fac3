"""Layers that give an image another size."""

from functools import partial

from nnconvert._frontends.torch7.settings import Rule, Torch7Settings
from nnconvert._layers import adaptive, layout, patches, resize
from nnconvert._layers.value import Value


def _adaptive_pooling(layer: Torch7Settings, x: Value, maximum: bool) -> Value:
    return adaptive.adaptive_pool(layer.b, x, (layer.count("H"), layer.count("W")), maximum=maximum)


def _nearest(layer: Torch7Settings, x: Value) -> Value:
    return resize.resize_by(layer.b, x, [layer.count("scale_factor")] * 2, "nearest")


def _bilinear(layer: Torch7Settings, x: Value) -> Value:
    if layer.has("scale_factor"):
        return resize.resize_by(layer.b, x, [layer.count("scale_factor")] * 2, "linear", align_corners=True)
    return resize.resize_to(layer.b, x, (layer.count("oheight"), layer.count("owidth")), "linear", align_corners=True)


def _on_images(rule: Rule, layer: Torch7Settings, x: Value) -> Value:
    return layout.batched(layer.b, x, 4, partial(rule, layer))


_RULES: dict[str, Rule] = {
    "nn.SpatialAdaptiveMaxPooling": partial(_adaptive_pooling, maximum=True),
    "nn.SpatialAdaptiveAveragePooling": partial(_adaptive_pooling, maximum=False),
    "nn.SpatialUpSamplingNearest": _nearest,
    "nn.SpatialUpSamplingBilinear": _bilinear,
    "nn.PixelShuffle": lambda layer, x: patches.pixel_shuffle(layer.b, x, layer.count("upscaleFactor")),
}
LAYERS: dict[str, Rule] = {name: partial(_on_images, rule) for name, rule in _RULES.items()}
