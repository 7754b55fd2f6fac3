"""optim's `learningRates` and `weightDecays`: vectors that lie parallel to the model's flattened parameters."""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.rates import Group, Rates, Table, number, tables_in
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing

# Training options hold a `learningRate` too, but none of these.
_STATE_FIELDS = ("learningRates", "weightDecays", "evalCounter", "dfdx", "denom", "paramVariance")


def read_rates(checkpoint: Checkpoint) -> list[Rates]:
    tables = tables_in(checkpoint.contents.root)
    return [_optim_rates(checkpoint, key, table) for key, table in tables.items() if _is_optim_state(table)]


def _is_optim_state(table: Table) -> bool:
    return any(name in table for name in _STATE_FIELDS) or ("learningRate" in table and "m" in table)


def _optim_rates(checkpoint: Checkpoint, key: str, state: Table) -> Rates:
    parameters = {name: t for name, t in checkpoint.tensors.items() if name not in checkpoint.buffer_names and t.numel}
    rate, decay = number(state.get("learningRate")), number(state.get("weightDecay"))
    multipliers, decays = _vector(state.get("learningRates")), _vector(state.get("weightDecays"))
    scales = _per_tensor(multipliers, parameters) if multipliers else dict.fromkeys(parameters, 1.0)
    own_decays = _per_tensor(decays, parameters) if decays and not decay else {}  # optim.sgd prefers `weightDecay`

    names: dict[tuple[float | None, float | None], list[str]] = defaultdict(list)
    for name, scale in scales.items():
        names[None if rate is None else rate * scale, own_decays.get(name, decay)].append(name)
    groups = [Group(key, *settings, len(members), members) for settings, members in names.items()]
    unknown = [name for name in parameters if name not in scales]
    notes = [f"{key}.learningRates gives no single multiplier for {listing(unknown, 3)}"] if unknown else []

    if multipliers is None:
        return Rates(False, "the optim state has no learningRates", groups, scales)
    low, high = _finite_range(multipliers)
    if low == high == 1:
        return Rates(False, "all learningRates are 1", groups, scales, notes=notes)
    return Rates(True, f"learningRates run from {low:g} to {high:g}", groups, scales, notes=notes)


def _vector(value: object) -> Tensor | None:
    return value if isinstance(value, Tensor) and value.numel and value.strides is None else None


def _per_tensor(vector: Tensor, parameters: dict[str, Tensor]) -> dict[str, float]:
    """The one value in each tensor's slice. A slice that holds several is left out."""
    import numpy as np

    slices = {
        name: replace(vector, shape=(parameters[name].span,), offset=vector.offset + start)
        for name, start in _starts(parameters, vector.numel).items()
    }
    # The shortest decimal gives back the 0.1 that was typed, where float32 holds 0.100000001.
    as_stored = np.float32 if vector.dtype == FLOAT32 else np.float64
    ranges = {name: _finite_range(part) for name, part in slices.items()}
    return {name: float(str(as_stored(low))) for name, (low, high) in ranges.items() if low == high}


def _finite_range(vector: Tensor) -> tuple[float, float]:
    import numpy as np

    from nnconvert._model.arrays import array_chunks

    finite = (values[np.isfinite(values)] for values in array_chunks(vector))
    ends = [float(end) for values in finite if values.size for end in (values.min(), values.max())]
    return min(ends, default=np.nan), max(ends, default=np.nan)


def _starts(parameters: dict[str, Tensor], length: int) -> dict[str, int]:
    """Where each parameter lies in a flat vector of `length`; nothing if the vector is not this model's."""
    storages = {id(tensor.storage): tensor for tensor in parameters.values()}
    # A model that was copied before saving is no longer flat, but getParameters() would lay it out in this order.
    sizes = [tensor.storage.nbytes // tensor.dtype.itemsize if tensor.storage else 0 for tensor in storages.values()]
    if sum(sizes) != length:
        return {}
    bases = dict(zip(storages, accumulate(sizes, initial=0), strict=False))
    return {name: bases[id(tensor.storage)] + tensor.offset for name, tensor in parameters.items()}
