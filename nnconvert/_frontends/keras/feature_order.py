"""Which tensors meet flattened maps, whose features run over the positions first where torch.nn's do over the channels.

This follows the configs and lowers nothing, so that it also serves a model with a layer that cannot be exported.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from nnconvert._frontends.keras import activations, core, norms
from nnconvert._frontends.keras.arguments import Output, decoded, flattened, read_call
from nnconvert._model.layout import Layout, unmoved
from nnconvert._model.module import Module, join

_DOUBT = "it meets channels-last maps that were flattened or reshaped, and the order of its features is not certain"
_WITHOUT_GRAPH = "it may follow a Flatten, and weights alone do not tell; name the model's JSON with --graph"
_EACH_ELEMENT = {*activations.LAYERS, *core.LAYERS, *norms.LAYERS} - {"Dense", "EinsumDense"}
_KEEPING_CHANNELS = re.compile(
    r"(Max|Average|Adaptive\w+)Pooling.D|(ZeroPadding|Cropping|UpSampling).D|Resizing|\w+Crop"
)
_MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")


class _Order(NamedTuple):
    """How a layer's output lies. "plain" is as in torch.nn; "first" and "last" are maps, by their channels' place."""

    kind: Literal["plain", "first", "last", "flattened", "unknown"]
    channels: int = 0  # 0 if not known
    makers: tuple[str, ...] = ()  # of plain features: the tensors that would change with their order


_PLAIN, _UNKNOWN = _Order("plain"), _Order("unknown")


def flattened_layouts(root: Module, usual: Mapping[str, Layout]) -> dict[str, Layout]:
    """The layouts that replace the `usual` ones."""
    if "kind" not in root.attributes:
        return _without_graph(root, usual)
    shape = root.inputs[0].shape if len(root.inputs) == 1 else None
    is_colour_image = shape is not None and len(shape) > 3 and shape[-1] != 1
    follower = _Follower(
        usual, {join(p, r): t.shape for p, m in root.named_modules() for r, t in m.own_tensors().items()}
    )
    follower.follow(root, "", [_Order("last") if is_colour_image else _PLAIN])
    return follower.layouts


def _without_graph(root: Module, usual: Mapping[str, Layout]) -> dict[str, Layout]:
    """In a model with convolutions, a matrix is in doubt unless some layer gives just as many features as it takes."""
    kernels = {join(path, role): t.shape for path, m in root.named_modules() for role, t in m.parameters.items()}
    kernels = {name: shape for name, shape in kernels.items() if name in usual and name.endswith("kernel")}
    widths = {usual[name].shape[0] for name in kernels} | {s[0] for n, s in kernels.items() if "recurrent_" in n}
    if all(len(usual[name].split) == 2 for name in kernels):
        return {}
    doubted = (name for name, shape in kernels.items() if len(shape) == 2 and shape[0] not in widths)
    return {name: usual[name]._replace(doubt=_WITHOUT_GRAPH) for name in doubted}


class _Follower:
    def __init__(self, usual: Mapping[str, Layout], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.usual, self.shapes = usual, shapes
        self.layouts: dict[str, Layout] = {}

    def follow(self, layer: Module, path: str, given: list[_Order]) -> _Order:
        if layer.output_names and "input_layers" in layer.attributes:
            return self._graph(layer, path, given)
        if layer.type in ("Sequential", "Pipeline", "TimeDistributed", "Bidirectional"):
            order = given[0]
            for step, child in layer.children.items():
                order = self.follow(child, join(path, step), given if layer.type == "Bidirectional" else [order])
            return order
        if len(given) > 1 and not layer.parameters:
            return _merged(layer, given)
        return self._leaf(layer, path, given[0])

    def _graph(self, model: Module, path: str, given: list[_Order]) -> _Order:
        orders: dict[str, _Order] = {}
        for step, child in model.children.items():
            nodes = model.attributes.get("inbound_nodes", {}).get(step)
            call = read_call(nodes[0], model.children) if nodes and isinstance(nodes, list) else None
            sources = [orders.get(item.layer, _UNKNOWN) for item in flattened(call) if isinstance(item, Output)]
            orders[step] = self.follow(child, join(path, step), sources or [_merged(child, given)])
        results = {orders.get(port[0], _UNKNOWN) for port in model.attributes.get("output_layers", ())}
        return results.pop() if len(results) == 1 else _UNKNOWN

    def _leaf(self, layer: Module, path: str, order: _Order) -> _Order:
        names = tuple(join(path, role) for role in layer.own_tensors())
        kernels = [self.usual[name] for name in names if name in self.usual and "recurrent_" not in name]
        if kernels and "Conv" in layer.type:
            self._doubt(order.makers if order.kind == "unknown" else ())
            channels = kernels[-1].shape[1 if "Transpose" in layer.type else 0]
            return _Order("first" if _is_channels_first(layer) else "last", channels)
        if kernels:
            self._meet((join(path, "kernel"),), order)
            is_map = order.kind == "last" and layer.type == "Dense"
            return _Order("last", kernels[0].shape[0]) if is_map else _Order("plain", 0, names)
        if layer.type in _EACH_ELEMENT or layer.type == "InputLayer":
            self._meet(names if order.kind == "flattened" else (), order)
            return order._replace(makers=order.makers + names) if order.makers else order
        return _moved(layer, order)

    def _meet(self, names: tuple[str, ...], order: _Order) -> None:
        """Notes that the first axis of each tensor runs over features in this `order`."""
        for name in names:
            shape = self.shapes.get(name, ())
            if order.kind == "flattened" and len(shape) in (1, 2) and shape[0] % order.channels == 0:
                split = (shape[0] // order.channels, order.channels, *shape[1:])
                layout = Layout(split, tuple(range(len(split)))[::-1], shape[::-1])
                self.layouts[name] = layout._replace(doubt=self.usual.get(name, layout).doubt)
            elif order.kind in ("flattened", "unknown") and shape and not order.makers:
                self._doubt((name,))

    def _doubt(self, names: tuple[str, ...]) -> None:
        for name in names:
            self.layouts[name] = self.usual.get(name, unmoved(self.shapes[name]))._replace(doubt=_DOUBT)


def _is_channels_first(layer: Module) -> bool:
    return bool(layer.attributes.get("data_format") == "channels_first")


def _moved(layer: Module, order: _Order) -> _Order:
    """The output of a layer with no kernel."""
    target = decoded(layer.attributes.get("target_shape"))
    if layer.type.startswith("Global") or layer.type == "Embedding":
        return _PLAIN
    if _KEEPING_CHANNELS.fullmatch(layer.type):
        return order
    if layer.type == "Flatten" or (layer.type == "Reshape" and isinstance(target, list) and len(target) == 1):
        if order.kind == "last" or (order.kind == "first" and _is_channels_first(layer)):
            return _Order("flattened", order.channels) if order.channels else _UNKNOWN
        return _PLAIN if order.kind == "first" else order
    if layer.type == "Reshape" and order.kind == "plain" and isinstance(target, list):
        moves_features = len(target) > 1 and target[-1] != 1 and any(size != 1 for size in target[:-1])
        return _Order("unknown", 0, order.makers) if moves_features and order.makers else order
    return order if order.kind == "plain" else _UNKNOWN


def _merged(layer: Module, given: list[_Order]) -> _Order:
    kinds = {order.kind for order in given}
    if kinds == {"plain"} or len(given) == 1:
        return given[0] if len(given) == 1 else _PLAIN
    maps = [order for order in given if order.kind != "plain"]
    if layer.type in _MERGES and len({order[:2] for order in maps}) == 1:
        return maps[0]
    joins_channels = layer.type == "Concatenate" and layer.attributes.get("axis") == -1 and kinds == {"last"}
    if joins_channels and all(order.channels for order in given):
        return _Order("last", sum(order.channels for order in given))
    return _UNKNOWN
