"""What flows between layers."""

from collections.abc import Iterator
from dataclasses import dataclass

from nnconvert._layers.size import Dims
from nnconvert._model.dtype import DType


@dataclass(eq=False)
class Element:
    """An element type. An input's stays open until a layer computes with it, or with a rearrangement of it."""

    dtype: DType | None
    index_range: tuple[int, int] | None = None


@dataclass(eq=False, repr=False)
class Value:
    name: str
    element: Element
    shape: Dims
    channels_first: "Value | None" = None  # the same values in that order: see channels_last.py
    mask: "Value | None" = None  # 1 for each step that counts, where a framework sends that along unseen

    @property
    def rank(self) -> int:
        return len(self.shape)


# A tuple is a table. It leaves no node.
Data = Value | tuple["Data", ...]


def leaves(data: Data) -> Iterator[Value]:
    """The values of nested tables, depth first."""
    pending = [data]
    while pending:
        item = pending.pop()
        if isinstance(item, Value):
            yield item
        else:
            pending += reversed(item)
