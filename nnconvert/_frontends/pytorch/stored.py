"""A stored module's settings and weights, each checked as it is read."""

import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from nnconvert._errors import UnsupportedError
from nnconvert._frontends.pytorch.hooks import current_tensor
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module
from nnconvert._model.tensor import Tensor

Choice = TypeVar("Choice", bound=str)
_LARGEST = (1 << 31) - 1
_LONGEST_LIST = 64
_SHOWN_CHARACTERS = 40


class Stored:
    """A `default` stands in for a setting that is None, or that older releases lack."""

    def __init__(self, b: Builder, module: Module) -> None:
        self.b, self.module = b, module
        self.was_read: set[str] = set()

    @property
    def axes(self) -> int:
        """The 2 of Conv2d."""
        return int(self.module.type[-2])

    @property
    def is_before_1_6(self) -> bool:
        return "_non_persistent_buffers_set" not in self.module.attributes

    def has(self, name: str) -> bool:
        return name in self.module.attributes

    def get(self, name: str, default: Any = None) -> Any:
        self.was_read.add(name)
        value = self.module.attributes.get(name)
        return default if value is None else value

    def flag(self, name: str, default: bool | None = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, int):
            raise self.odd(name)
        return bool(value)

    def integer(self, name: str, default: int | None = None, least: int = -_LARGEST) -> int:
        return self._integer(name, self.get(name, default), least)

    def optional_integer(self, name: str) -> int | None:
        return None if self.get(name) is None else self.integer(name)

    def integers(self, name: str, count: int | None = None, default: Any = None, least: int = 1) -> tuple[int, ...]:
        """One number serves all `count` axes."""
        return tuple(self._integer(name, item, least) for item in self.items(name, count, default))

    def optional_integers(self, name: str, count: int) -> list[int | None]:
        return [None if item is None else self._integer(name, item, 1) for item in self.items(name, count)]

    def number(self, name: str, default: float | None = None) -> float:
        return self._number(name, self.get(name, default))

    def nonzero(self, name: str) -> float:
        if (number := self.number(name)) == 0:
            raise self.odd(name)
        return number

    def factors(self, name: str, count: int) -> list[float]:
        numbers = [self._number(name, item) for item in self.items(name, count)]
        if not all(1 / _LARGEST < number < _LARGEST for number in numbers):
            raise self.odd(name)
        return numbers

    def choice(self, name: str, choices: Collection[Choice], default: str | None = None) -> Choice:
        value = self.get(name, default)
        for choice in choices:
            if isinstance(value, str) and value == choice:
                return choice
        raise self.odd(name)

    def items(self, name: str, count: int | None, default: Any = None) -> list[Any]:
        value = self.get(name, default)
        items = list(value) if isinstance(value, tuple | list) else [value]
        if len(items) == 1 and count:
            return items * count
        if len(items) > _LONGEST_LIST or count not in (None, len(items)):
            raise self.odd(name)
        return items

    def optional_tensor(self, name: str) -> Tensor | None:
        self.was_read.add(name)
        return current_tensor(self.b, self.module, name)

    def tensor(self, name: str) -> Tensor:
        if (tensor := self.optional_tensor(name)) is None:
            raise self.b.unsupported(f"it has no {name}")
        return tensor

    def child(self, name: str) -> Module:
        if name not in self.module.children:
            raise self.b.unsupported(f"it has no {name}")
        return self.module.children[name]

    def odd(self, name: str) -> UnsupportedError:
        value = self.module.attributes.get(name)
        if value is None:
            return self.b.unsupported(f"it has no {name}")
        parts = value if isinstance(value, tuple | list) else [value]
        is_plain = all(isinstance(part, int | float | str | None) for part in parts)
        shown = repr(value)[:_SHOWN_CHARACTERS] if is_plain else "an object"
        return self.b.unsupported(f"its {name} is {shown}, which nnconvert does not know")

    def _integer(self, name: str, value: Any, least: int) -> int:
        if not isinstance(value, int) or not least <= value <= _LARGEST:
            raise self.odd(name)
        return int(value)

    def _number(self, name: str, value: Any) -> float:
        if not (isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 128)) or math.isnan(value):
            raise self.odd(name)
        return float(value)


# Lowers one layer. `Stored.b` is the same builder.
Lowering = Callable[[Builder, Stored, Value], Data]
