"""The `lr_mult` of each layer."""

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import Module
from nnconvert._model.rates import Rates, layer_rates


def read_rates(checkpoint: Checkpoint) -> list[Rates]:
    """Only parameters count: Caffe itself sets the rates of a BatchNorm's statistics to 0."""
    layers = {name: layer for name, layer in checkpoint.named_modules() if layer.parameters}
    return [
        layer_rates("lr_mult", {name: (_rate(layer, "weight"), _rate(layer, "bias")) for name, layer in layers.items()})
    ]


def _rate(layer: Module, role: str) -> float | None:
    return layer.attributes["lr_mult"].get(role, 1.0) if role in layer.parameters else None
