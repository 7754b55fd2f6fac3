"""The places in a file that hold tensors, as a tree."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nnconvert import _limits
from nnconvert._model.module import Module, join
from nnconvert._model.tensor import Tensor
from nnconvert._model.walk import Location, walk


@dataclass(slots=True, eq=False)
class Holder:
    """A place with a Tensor or a Module at or below it."""

    place: Location
    inner: list["Holder"] = field(default_factory=list)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.place.value, Tensor)

    @property
    def is_entry(self) -> bool:
        """An entry of a state dict, never a set of weights in itself."""
        return self.is_tensor or self.place.step.endswith("_extra_state")

    def descendants(self, without: frozenset["Holder"] = frozenset()) -> Iterator["Holder"]:
        pending = [self]
        while pending:
            if (holder := pending.pop()) not in without:
                yield holder
                pending += reversed(holder.inner)

    def tensors(self, without: frozenset["Holder"] = frozenset()) -> Iterator[tuple[str, Tensor]]:
        """All at or below it, under their full paths."""
        count = 0
        for holder in self.descendants(without):
            key, value = holder.place.key, holder.place.value
            if isinstance(value, Tensor):
                yield key, value
            elif isinstance(value, Module):
                for path, module in value.named_modules():
                    own = module.own_tensors()
                    count += 1 + len(own)
                    _limits.TENSORS.check(count)
                    yield from ((join(key, join(path, leaf)), tensor) for leaf, tensor in own.items())

    def count_tensors(self) -> int:
        return sum(1 for _ in self.tensors())


def find_holders(root: object) -> Holder:
    places = walk(root)
    top = Holder(next(places))
    known = {top.place: top}

    def holder_at(place: Location, depth: int) -> Holder:
        if place not in known and place.parent:
            _limits.TREE_DEPTH.check(depth)
            known[place] = Holder(place)
            holder_at(place.parent, depth + 1).inner.append(known[place])
        return known[place]

    for place in places:
        if isinstance(place.value, Tensor | Module):
            holder_at(place, 0)
    return top
