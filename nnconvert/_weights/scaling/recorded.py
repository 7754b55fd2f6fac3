"""The learning-rate scales that a file records. Each framework keeps them in a place of its own."""

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.walk import members, walk
from nnconvert._weights.scaling.rates import Rates, number
from nnconvert._weights.scaling.rates_pytorch import Table, frozen_rates, optimizer_rates
from nnconvert._weights.scaling.rates_torch7 import is_optim_state, optim_rates
from nnconvert._wording import plural

_NO_OPTIMIZER = "the file holds no optimizer, so it does not record learning rates"
_WHY_UNRECORDED = {
    "bigdl": "BigDL's protobuf format does not record scaleW and scaleB; only Java streams do",
    "torch7": "the file holds no optim state, so it does not record learning rates",
}


def recorded_rates(checkpoint: Checkpoint) -> list[Rates]:
    """One entry for each record that was found. Where two give a scale for one tensor, the later one holds."""
    if checkpoint.format == "bigdl-java":
        return [_bigdl_rates(checkpoint)]
    tables: dict[int, tuple[str, Table]] = {}
    for place in walk(checkpoint.contents.root):
        if table := members(place.value):
            # A pickled scheduler holds its optimizer once more.
            tables.setdefault(id(table.get("param_groups", place.value)), (place.key, table))
    if checkpoint.format.startswith("torch7"):
        return [optim_rates(checkpoint, key, table) for key, table in tables.values() if is_optim_state(table)]
    optimizers = {key: table for key, table in tables.values() if members(table.get("param_groups"))}
    return [*optimizer_rates(checkpoint, optimizers), *frozen_rates(checkpoint)]


def why_unrecorded(checkpoint: Checkpoint) -> str:
    return _WHY_UNRECORDED.get(checkpoint.format, _NO_OPTIMIZER)


def _bigdl_rates(checkpoint: Checkpoint) -> Rates:
    """Only leaves count: a scale that is set on a container is stored in its leaves."""
    scales = {
        name: (number(module.attributes.get("scaleW", 1)), number(module.attributes.get("scaleB", 1)))
        for name, module in checkpoint.named_modules()
        if not module.children
    }
    scaled = sum(pair != (1, 1) for pair in scales.values())
    if scaled:
        return Rates(True, f"scaleW or scaleB is not 1 in {scaled:,} of {plural(len(scales), 'layer')}", layers=scales)
    return Rates(False, "scaleW and scaleB are 1 in every layer", layers=scales)
