"""Total stride and receptive field, by following each axis of the input through a graph's operators."""

from fractions import Fraction
from functools import reduce

from nnconvert._layers.onnx_window import WINDOW_OPERATORS
from nnconvert._layers.receptive_field.operators import Passage, TracedAxis, carry
from nnconvert._layers.receptive_field.reach import Reach
from nnconvert._layers.window import Axis
from nnconvert._model.graph import Graph, Layer

# These may slide along the channels with a pooling node, which makes no spatial axis of them.
_RESPONSE_NORMS = ("LocalResponseNorm", "CrossMapLRN2d")


def trace(graph: Graph) -> tuple[list[int], dict[str, dict[int, TracedAxis]]]:
    """The input's spatial axes, which are those that are slid along or resized; and each value's tracks, by axis."""
    spatial = set()
    tracks = {
        port.name: {axis: TracedAxis(axis, Reach()) for axis in range(1, len(port.shape))} for port in graph.inputs
    }
    # Reversed, since a layer that does nothing hands on the value of the one before.
    makers = {layer.outputs[0].name: layer for layer in reversed(graph.layers) if layer.inputs and layer.outputs}
    norms = {layer.name for layer in graph.layers if layer.module.type in _RESPONSE_NORMS}
    for node in graph.nodes:
        shapes = [graph.shapes.get(name, ()) for name in (*node.inputs, *node.outputs)]
        if node.op in ("Shape", "Size") or any(0 in shape for shape in shapes):
            continue
        arrivals: dict[int, list[TracedAxis]] = {}
        for position, name in enumerate(node.inputs[:1] if node.op == "CastLike" else node.inputs):
            for origin, track in tracks.get(name, {}).items():
                carried = carry(track, Passage(graph, node, position))
                arrivals.setdefault(origin, []).append(carried)
                is_slid = node.op in WINDOW_OPERATORS and track.axis >= 2 and node.layer not in norms
                if carried.reach and (is_slid or (node.op == "Resize" and carried != track)):
                    spatial.add(origin)
        merged = {origin: reduce(_merged, arrived) for origin, arrived in arrivals.items()}
        if layer := makers.get(node.outputs[0]):
            for origin, track in tracks.get(layer.inputs[0].name, {}).items():
                if track.reach and not merged.get(origin, TracedAxis()).reach and (found := _across(layer, track)):
                    merged[origin] = found
                    spatial |= {origin} if layer.window else set()
        tracks |= dict.fromkeys(filter(None, node.outputs), merged)
    return sorted(spatial), tracks


def _merged(one: TracedAxis, other: TracedAxis) -> TracedAxis:
    sees_all = one.sees_all or other.sees_all
    if one.reach is None or other.reach is None:
        placed, unplaced = (other, one) if one.reach is None else (one, other)
        return (placed if unplaced.sees_all else unplaced)._replace(sees_all=sees_all)
    if one.axis != other.axis:  # as in attention, where every position meets every other
        return one._replace(sees_all=True)
    return TracedAxis(one.axis, one.reach.joined(other.reach), sees_all, one.in_order and other.in_order)


def _across(layer: Layer, track: TracedAxis) -> TracedAxis | None:
    """The axis in the output of a layer that does something simple to it, though its nodes cannot be followed."""
    before, after, kind = layer.inputs[0].shape, layer.outputs[0].shape, layer.module.type
    if len(before) != len(after):
        return None
    size, new_size = before[track.axis], after[track.axis]
    scale, mode = Fraction(new_size, size), layer.module.attributes.get("mode", "nearest")
    if kind in _RESPONSE_NORMS:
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
