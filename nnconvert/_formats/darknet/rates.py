"""The `learning_rate` of each layer, which multiplies the net's, and the layers that the cfg freezes."""

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._model.rates import Rates, layer_rates, number


def read_rates(checkpoint: Checkpoint) -> list[Rates]:
    """No gradient reaches a layer with `stopbackward=1`, or those before it."""
    layers = checkpoint.module.children if checkpoint.module.steps else {"": checkpoint.module}
    stops = [index for index, layer in enumerate(layers.values()) if layer.attributes.get("stopbackward") == 1]
    scales: dict[str, tuple[float | None, float | None]] = {}
    for index, (name, layer) in enumerate(layers.items()):
        options = layer.attributes
        is_frozen = index <= max(stops, default=-1) or options.get("dont_update") or options.get("onlyforward")
        scale = 0.0 if is_frozen else number(options.get("learning_rate", 1))
        for path, part in layer.named_modules():
            if part.parameters:
                scales[join(name, path)] = scale, scale if "bias" in part.parameters else None
    return [layer_rates("the learning_rate multiplier", scales)]
