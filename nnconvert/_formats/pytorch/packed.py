"""The weights of quantized modules, which torch keeps packed in objects of its own and not as parameters."""

from collections.abc import Iterator
from typing import Any

from nnconvert._formats.parsing.budget import Budget
from nnconvert._model.record import Record
from nnconvert._model.tensor import Tensor

_DEEPEST = 8
# Where a module keeps them; "state" stands for a whole module that pickles itself as a tuple.
_PACKED_ATTRIBUTES = ("_packed_params", "_packed_weight", "param", "state")


def packed_weights(attributes: dict[str, Any], budget: Budget) -> dict[str, Tensor]:
    """A layer has one weight and perhaps a bias; a recurrent cell has more, which are numbered."""
    packed = [attributes.get(name) for name in _PACKED_ATTRIBUTES]
    tensors = [
        tensor for tensor in _tensors(packed, budget, 0) if tensor.dtype.kind in ("quantized", "packed", "float")
    ]
    if len(tensors) > 2:
        return {f"packed{index}": tensor for index, tensor in enumerate(tensors)}
    return dict(zip(("weight", "bias"), tensors, strict=False))


def _tensors(value: object, budget: Budget, depth: int) -> Iterator[Tensor]:
    budget.spend(1)
    if isinstance(value, Tensor):
        yield value
    elif depth < _DEEPEST:
        parts = (value.state,) if isinstance(value, Record) else value if isinstance(value, tuple | list) else ()
        for part in parts:
            yield from _tensors(part, budget, depth + 1)
