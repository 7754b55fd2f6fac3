"""A net becomes a Module, with the weights of a caffemodel joined to its layers by name."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from nnconvert._formats.caffe.net import Layer, Net
from nnconvert._formats.caffe.wiring import Top, WiringError, declared_input, find_wiring
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import Module
from nnconvert._model.rates import Rates, layer_rates
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing, plural

# The first two are sums, which the third divides. So they are not named as torch.nn's running statistics are.
_STATISTICS = ("mean_sum", "variance_sum", "scale_factor")
_WITH_WEIGHTS = ("Convolution", "Deconvolution", "InnerProduct", "Embed", "PReLU", "Normalize", "BatchNorm")


def needs_weights(layer: Layer) -> bool:
    return layer.type in _WITH_WEIGHTS or (layer.type in ("Scale", "Bias") and len(layer.bottoms) == 1)


def join_weights(graph: Net, saved: Net) -> tuple[list[Layer], list[Layer]]:
    """The graph's layers with their blobs, and the saved layers whose blobs have no place in it."""
    waiting: defaultdict[str, deque[Layer]] = defaultdict(deque)
    for layer in saved.layers:
        if layer.blobs:
            waiting[layer.name].append(layer)
    # A deploy prototxt often leaves out the rates, which the caffemodel has from training.
    has_rates = any("lr_mult" in param for layer in graph.layers for param in layer.params)
    layers = []
    for layer in graph.layers:
        is_namesake = layer.type in ("ReLU", "Dropout", "Pooling", "Input")  # these often repeat another's name
        if waiting[layer.name] and not is_namesake:
            stored = waiting[layer.name].popleft()
            params = layer.params if has_rates else _with_rates(layer.params, stored.params)
            layers.append(replace(layer, blobs=list(stored.blobs), params=params))
        else:
            layers.append(replace(layer, blobs=[]))
    _share_blobs(layers)
    return layers, [layer for queue in waiting.values() for layer in queue]


def build_net(graph: Net, layers: list[Layer], unused: list[Layer]) -> tuple[Module, list[str]]:
    """The model, and notes on it. Its children are `layers` and then the `unused` ones, which no step runs."""
    names = _unique_names([*layers, *unused])
    root = Module("Net", "caffe", children={name: _module(layer) for layer, name in names.items()})
    root.attributes["problem"] = graph.problem
    notes = []
    if unused:
        left = listing([layer.name for layer in unused])
        notes.append(f"{graph.source.name} does not use the weights of {plural(len(unused), 'layer')}: {left}")
    if empty := [layer.name for layer in layers if needs_weights(layer) and not layer.blobs]:
        notes.append(f"the caffemodel holds no weights for {plural(len(empty), 'layer')}: {listing(empty)}")
    try:
        wiring = find_wiring(layers)
    except WiringError as error:
        root.attributes["problem"] = str(error)
        return root, notes
    root.steps = wiring.steps(names)
    root.inputs = tuple(map(declared_input, wiring.inputs))
    root.output_names = tuple(top.name for top in wiring.outputs)
    root.attributes["notes"] = [_transform_note(top) for top in wiring.inputs if top.layer.transform]
    if graph.is_for_training:
        root.attributes["notes"].append("This is a training net, so the model gives what the loss reads.")
    return root, notes


def _with_rates(params: list[dict[str, Any]], stored: list[dict[str, Any]]) -> list[dict[str, Any]]:
    padded = [*params, *[{}] * (len(stored) - len(params))]
    rates = [{"lr_mult": param.get("lr_mult", 1.0)} for param in stored]
    return [param | (rates[index] if index < len(rates) else {}) for index, param in enumerate(padded)]


def _share_blobs(layers: list[Layer]) -> None:
    """Blobs with one name are one, which holds what Caffe loaded last. So one stored copy serves all its layers."""
    shared = {
        param["name"]: blob
        for layer in layers
        for param, blob in zip(layer.params, layer.blobs, strict=False)
        if param.get("name")
    }
    for layer in layers:
        for index, param in enumerate(layer.params):
            if param.get("name") in shared and index <= len(layer.blobs):
                layer.blobs[index : index + 1] = [shared[param["name"]]]


def _unique_names(layers: list[Layer]) -> dict[Layer, str]:
    """A name that several layers have stays with the first one that holds weights."""
    owners: dict[str, Layer] = {}
    for layer in sorted(layers, key=lambda layer: not layer.blobs):
        owners.setdefault(layer.name, layer)
    names = {}
    for position, layer in enumerate(layers):
        name = layer.name
        while not name or owners.setdefault(name, layer) is not layer:
            name = f"{name or layer.type}_{position}"
        names[layer] = name
    return names


def _module(layer: Layer) -> Module:
    tensors = _named_blobs(layer)
    rates = {role: param.get("lr_mult", 1.0) for role, param in zip(tensors, layer.params, strict=False)}
    facts = {
        "tops": len(layer.tops),
        "in_place": bool(layer.tops) and layer.tops[:1] == layer.bottoms[:1],
        "problem": layer.problem,
        "lr_mult": rates,
    }
    module = Module(layer.type or "Layer", "caffe", options=_options(layer), attributes=layer.settings | facts)
    for role, tensor in tensors.items():
        (module.buffers if role in _STATISTICS else module.parameters)[role] = tensor
    return module


def _named_blobs(layer: Layer) -> dict[str, Tensor]:
    roles: tuple[str, ...] = ("weight", "bias")
    if layer.type == "BatchNorm":
        roles = _STATISTICS
    elif layer.type == "Bias" or (layer.type == "Scale" and len(layer.bottoms) > 1):
        roles = ("bias",)
    if len(layer.blobs) > len(roles):
        roles = tuple(f"blob{index}" for index in range(len(layer.blobs)))
    return dict(zip(roles, layer.blobs, strict=False))


def _options(layer: Layer) -> dict[str, Any]:
    def shown(value: Any) -> Any:
        if isinstance(value, dict):
            return value.get("dim", [])
        if isinstance(value, list):
            return shown(value[0]) if len(value) == 1 else list(map(shown, value))
        return value

    return {name: shown(value) for name, value in layer.settings.items()}


def _transform_note(top: Top) -> str:
    settings = [f"{name} {value}" for name, value in top.layer.transform.items()]
    return f"The model takes {top.name} as its data layer gave it, after the transform ({listing(settings)})."


def read_rates(checkpoint: Checkpoint) -> list[Rates]:
    """Each layer's `lr_mult`. Only parameters count: Caffe itself sets the rates of a BatchNorm's statistics to 0."""
    layers = {name: layer for name, layer in checkpoint.named_modules() if layer.parameters}
    return [
        layer_rates("lr_mult", {name: (_rate(layer, "weight"), _rate(layer, "bias")) for name, layer in layers.items()})
    ]


def _rate(layer: Module, role: str) -> float | None:
    return layer.attributes["lr_mult"].get(role, 1.0) if role in layer.parameters else None
