"""Layers whose nodes shuffle an axis beyond following, though as a whole they do something simple to it."""

from fractions import Fraction

from nnconvert._layers.receptive_field.operators import Track
from nnconvert._layers.window import Axis
from nnconvert._model.graph import Layer

# These may slide along the channels with a pooling node, which makes no spatial axis of them.
RESPONSE_NORMS = ("LocalResponseNorm", "CrossMapLRN2d")


def across(layer: Layer, track: Track) -> Track | None:
    """From the layer's first input to its first output. None if it is no such layer."""
    before, after, kind = layer.inputs[0].shape, layer.outputs[0].shape, layer.module.type
    if len(before) != len(after):
        return None
    size, new_size = before[track.axis], after[track.axis]
    scale, mode = Fraction(new_size, size), layer.module.attributes.get("mode", "nearest")
    if kind in RESPONSE_NORMS:
        return track
    if kind == "GroupNorm":
        return track.mixed()
    if ("Adaptive" in kind or mode == "area") and new_size > 1:
        return track.moved(lambda reach: reach.pooled_to(scale))
    if kind.startswith("Upsampl") and mode in ("nearest", "nearest-exact"):
        return track.moved(lambda reach: reach.resized(scale))
    if kind.startswith("CircularPad"):
        return track.moved(lambda reach: reach.windowed(1, 1, (new_size - size) // 2))
    if layer.module.attributes.get("padding_mode") == "circular" and (window := layer.window) and track.axis >= 2:
        index = track.axis - 2
        axis = Axis(window.kernel[index], window.stride[index], window.dilation[index])
        return track.moved(lambda reach: reach.windowed(axis.span, axis.stride, window.pads[index][0]))
    return None
