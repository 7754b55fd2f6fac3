"""The `scaleW` and `scaleB` of each layer, which only BigDL's Java streams record."""

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.rates import Rates, number
from nnconvert._wording import plural


def read_rates(checkpoint: Checkpoint) -> list[Rates]:
    """Only leaves count: a scale that is set on a container is stored in its leaves."""
    scales = {
        name: (number(module.attributes.get("scaleW", 1)), number(module.attributes.get("scaleB", 1)))
        for name, module in checkpoint.named_modules()
        if not module.children
    }
    scaled = sum(pair != (1, 1) for pair in scales.values())
    reason = "scaleW and scaleB are 1 in every layer"
    if scaled:
        reason = f"scaleW or scaleB is not 1 in {scaled:,} of {plural(len(scales), 'layer')}"
    return [Rates(scaled > 0, reason, layers=scales)]
