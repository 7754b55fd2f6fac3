"""A stored layer's settings and weights, each checked as it is read.

Every frontend lowers a layer with `rule(layer: Settings, x: Value) -> Data`, and emits nodes through `layer.b`.
A container, or a layer that takes a table, gets `data: Data` in place of `x`.
"""

import math
from collections.abc import Collection
from typing import Any, TypeVar

from nnconvert._errors import UnsupportedError
from nnconvert._frontends.walk import Walk
from nnconvert._layers.norm import Affine
from nnconvert._model.module import Module
from nnconvert._model.tensor import Tensor

Choice = TypeVar("Choice", bound=str)
SMALLEST, LARGEST = -(1 << 31), (1 << 31) - 1
SHOWN_CHARACTERS = 40
_LONGEST_LIST = 64


class Settings:
    """Reads `module.attributes`. A setting is required unless it has a `default`, which also stands in for None.

    A frontend subclasses it for what only its framework has, such as axes that count from 1.
    """

    _integer_types: tuple[type, ...] = (int, bool)  # as in Python, where True is 1

    def __init__(self, walk: Walk, module: Module) -> None:
        self.walk, self.b, self.module = walk, walk.b, module
        self.was_read: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self.module.attributes

    def get(self, name: str, default: Any = None) -> Any:
        self.was_read.add(name)
        value = self.module.attributes.get(name)
        return default if value is None else value

    def flag(self, name: str, default: bool | None = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, int):
            raise self.bad_setting(name)
        return bool(value)

    def integer(self, name: str, default: int | None = None, least: int = SMALLEST) -> int:
        return self._integer(name, self.get(name, default), least)

    def count(self, name: str, default: int | None = None) -> int:
        """A whole number above 0."""
        return self.integer(name, default, least=1)

    def integers(self, name: str, count: int | None = None, default: Any = None, least: int = 1) -> tuple[int, ...]:
        return tuple(self._integer(name, item, least) for item in self.items(name, count, default))

    def number(self, name: str, default: float | None = None) -> float:
        return self._number(name, self.get(name, default))

    def choice(self, name: str, choices: Collection[Choice], default: str | None = None) -> Choice:
        value = self.get(name, default)
        for choice in choices:
            if isinstance(value, str) and value == choice:
                return choice
        raise self.bad_setting(name)

    def items(self, name: str, count: int | None, default: Any = None) -> list[Any]:
        """A list of `count` items, or with None of any length. A lone item serves all `count` places."""
        value = self.get(name, default)
        items = list(value) if isinstance(value, tuple | list) else [value]
        if len(items) == 1 and count:
            return items * count
        if len(items) > _LONGEST_LIST or count not in (None, len(items)):
            raise self.bad_setting(name)
        return items

    def only(self, name: str, supported: object) -> None:
        """Refuses the layer if this setting is stored with any other value."""
        if self.get(name, supported) != supported:
            raise self.bad_setting(name)

    def optional_tensor(self, name: str) -> Tensor | None:
        return self.module.own_tensors().get(name)

    def tensor(self, name: str) -> Tensor:
        if (tensor := self.optional_tensor(name)) is None:
            raise self._missing(name)
        return tensor

    @property
    def affine(self) -> Affine:
        return Affine(self.optional_tensor("weight"), self.optional_tensor("bias"))

    def child(self, name: str) -> Module:
        if name not in self.module.children:
            raise self._missing(name)
        return self.module.children[name]

    def bad_setting(self, name: str, wanted: str = "") -> UnsupportedError:
        """The error for a setting that is absent or cannot be followed. `wanted` is its kind: 'number'."""
        if (value := self.get(name)) is None:
            return self._missing(name)
        return self.b.unsupported(f"its {name} is {self._describe(value, wanted)}")

    def _missing(self, name: str) -> UnsupportedError:
        return self.b.unsupported(f"it has no {name}")

    def _describe(self, value: object, wanted: str) -> str:
        parts = value if isinstance(value, tuple | list) else [value]
        is_plain = all(isinstance(part, int | float | str | None) for part in parts)
        return f"{repr(value)[:SHOWN_CHARACTERS] if is_plain else 'an object'}, which nnconvert does not know"

    def _integer(self, name: str, value: Any, least: int) -> int:
        if type(value) not in self._integer_types or not least <= value <= LARGEST:
            raise self.bad_setting(name, "whole number above 0" if least == 1 else "whole number")
        return int(value)

    def _number(self, name: str, value: Any) -> float:
        is_whole = type(value) in self._integer_types and value.bit_length() < 128
        if not (is_whole or isinstance(value, float)) or math.isnan(value):
            raise self.bad_setting(name, "number")
        return float(value)
