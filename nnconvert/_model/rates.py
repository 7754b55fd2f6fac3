"""What one record of learning rates says, whichever framework wrote it."""

from dataclasses import dataclass, field
from typing import Any

from nnconvert._model.brief import brief
from nnconvert._model.tensor import Tensor
from nnconvert._model.traverse import members, walk
from nnconvert._wording import plural

Table = dict[Any, Any]


@brief
@dataclass(frozen=True)
class Group:
    optimizer: str  # its key in the file
    lr: float | None
    weight_decay: float | None
    size: int  # how many tensors it trains
    names: list[str] | None  # None unless they are certain


@dataclass(frozen=True)
class Rates:
    is_scaled: bool
    reason: str
    groups: list[Group] = field(default_factory=list)
    tensors: dict[str, float] = field(default_factory=dict)  # each tensor's multiplier
    layers: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)  # of a layer's weight and bias
    notes: list[str] = field(default_factory=list)


def layer_rates(what: str, scales: dict[str, tuple[float | None, float | None]]) -> Rates:
    """The record of a framework that keeps multipliers, called `what`, in each layer: its weight's and its bias's."""
    scaled = sum(any(scale not in (1, None) for scale in pair) for pair in scales.values())
    if scaled:
        return Rates(True, f"{what} is not 1 in {scaled:,} of {plural(len(scales), 'layer')}", layers=scales)
    return Rates(False, f"{what} is 1 in every layer", layers=scales)


def tables_in(root: object) -> dict[str, Table]:
    """Every table that may be an optimizer's state, by its first key in the file."""
    tables: dict[int, tuple[str, Table]] = {}
    for place in walk(root):
        if table := members(place.value):
            # A pickled scheduler holds its optimizer once more.
            tables.setdefault(id(table.get("param_groups", place.value)), (place.key, table))
    return dict(tables.values())


def number(value: object) -> float | None:
    """A stored number, which may be a tensor of one element."""
    if isinstance(value, Tensor) and value.numel == 1 and value.storage and value.dtype.kind in ("float", "int"):
        from nnconvert._model.arrays import to_array  # readers import this file, and must not load numpy

        return float(to_array(value).item())
    if isinstance(value, int):
        return float(value) if value.bit_length() <= 64 else None
    return value if isinstance(value, float) else None


def number_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
