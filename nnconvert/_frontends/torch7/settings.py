"""The fields of a Lua module. Defaults are what a class did before it had that field."""

from collections.abc import Callable
from typing import Any

from nnconvert._errors import UnsupportedError
from nnconvert._frontends.settings import LARGEST, Settings
from nnconvert._layers import expect
from nnconvert._layers.value import Value
from nnconvert._model.tensor import Shape


class Torch7Settings(Settings):
    _integer_types = (int,)

    def flag(self, name: str, default: bool | None = False) -> bool:
        """Whether the field is true: in Lua all but false and nil is, even 0."""
        return self.get(name, default) is not False

    def sizes(self, name: str) -> Shape:
        """Sizes of axes, of which one may be -1."""
        return tuple(self.list_of(name, "size", lambda v: is_integer(v) and (v > 0 or v == -1)))

    def list_of(self, name: str, kind: str, fits: Callable[[Any], bool]) -> list[Any]:
        items = self.get(name)
        if type(items) is not list or not all(map(fits, items)):
            raise self.bad_setting(name, f"list of {kind}s")
        return items

    def index(self, name: str) -> int:
        """A position from 0, where the field counts from 1. A negative one counts from the end in both."""
        position: int = self.get(name)
        if not is_integer(position) or position == 0:
            raise self.bad_setting(name, "position")
        return position - 1 if position > 0 else position

    def axis(self, name: str, x: Value, sample_rank: str = "nInputDims") -> int:
        """An axis of `x`. Where the field `sample_rank` is set, it is one of a sample's, and moves up in a batch."""
        index = self.index(name)
        if self.has(sample_rank) and index >= 0:
            index += x.rank == self.count(sample_rank) + 1
        return expect.axis(self.b, x, index)

    def leading_axes(self, x: Value) -> int:
        """How many axes of `x` come before the last `numInputDims`."""
        rank = self.count("numInputDims") if self.has("numInputDims") else x.rank
        expect.rank_from(self.b, x, rank)
        return x.rank - rank

    def in_place(self, x: Value, result: Value) -> Value:
        if x in self.walk.strided:
            self.walk.strided.add(result)
        return self.walk.memory.overwrite(x, result)

    def _missing(self, name: str) -> UnsupportedError:
        return self.b.unsupported(f"its {name} is missing")

    def _describe(self, value: object, wanted: str) -> str:
        return f"no {wanted}" if wanted else super()._describe(value, wanted)


Rule = Callable[[Torch7Settings, Value], Value]


def is_integer(value: object) -> bool:
    return type(value) is int and abs(value) <= LARGEST
