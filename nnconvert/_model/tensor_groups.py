"""The places in a file that hold tensors, as a tree."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nnconvert import _limits
from nnconvert._model.module import Module, join
from nnconvert._model.tensor import Tensor
from nnconvert._model.walk import Location, walk


@dataclass(slots=True, eq=False)
class TensorGroup:
    """A place with a Tensor or a Module at or below it."""

    location: Location
    inner: list["TensorGroup"] = field(default_factory=list)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.location.value, Tensor)

    @property
    def is_entry(self) -> bool:
        """An entry of a state dict, never a set of weights in itself."""
        return self.is_tensor or self.location.step.endswith("_extra_state")

    def descendants(self, without: frozenset["TensorGroup"] = frozenset()) -> Iterator["TensorGroup"]:
        pending = [self]
        while pending:
            if (group := pending.pop()) not in without:
                yield group
                pending += reversed(group.inner)

    def tensors(self, without: frozenset["TensorGroup"] = frozenset()) -> Iterator[tuple[str, Tensor]]:
        """All at or below it, under their full paths."""
        count = 0
        for group in self.descendants(without):
            key, value = group.location.key, group.location.value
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


def find_groups(root: object) -> TensorGroup:
    locations = walk(root)
    top = TensorGroup(next(locations))
    known = {top.location: top}

    def group_at(location: Location, depth: int) -> TensorGroup:
        if location not in known and location.parent:
            _limits.TREE_DEPTH.check(depth)
            known[location] = TensorGroup(location)
            group_at(location.parent, depth + 1).inner.append(known[location])
        return known[location]

    for location in locations:
        if isinstance(location.value, Tensor | Module):
            group_at(location, 0)
    return top
