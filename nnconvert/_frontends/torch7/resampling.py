"""Layers that give an image another size."""

from functools import partial

from nnconvert._frontends.torch7.call import Call, Rule
from nnconvert._layers import adaptive, layout, patches, resize
from nnconvert._layers.value import Value


def _adaptive_pooling(c: Call, x: Value, maximum: bool) -> Value:
    return adaptive.adaptive_pool(c.b, x, (c.count("H"), c.count("W")), maximum=maximum)


def _nearest(c: Call, x: Value) -> Value:
    return resize.resize_by(c.b, x, [c.count("scale_factor")] * 2, "nearest")


def _bilinear(c: Call, x: Value) -> Value:
    if c.has("scale_factor"):
        return resize.resize_by(c.b, x, [c.count("scale_factor")] * 2, "linear", align_corners=True)
    return resize.resize_to(c.b, x, (c.count("oheight"), c.count("owidth")), "linear", align_corners=True)


def _on_images(rule: Rule, c: Call, x: Value) -> Value:
    return layout.batched(c.b, x, 4, partial(rule, c))


_RULES: dict[str, Rule] = {
    "nn.SpatialAdaptiveMaxPooling": partial(_adaptive_pooling, maximum=True),
    "nn.SpatialAdaptiveAveragePooling": partial(_adaptive_pooling, maximum=False),
    "nn.SpatialUpSamplingNearest": _nearest,
    "nn.SpatialUpSamplingBilinear": _bilinear,
    "nn.PixelShuffle": lambda c, x: patches.pixel_shuffle(c.b, x, c.count("upscaleFactor")),
}
LAYERS: dict[str, Rule] = {name: partial(_on_images, rule) for name, rule in _RULES.items()}
