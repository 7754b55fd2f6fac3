"""Inert stand-ins for the objects in a file. Never `repr` or compare one: they may hold cycles."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class GlobalName(NamedTuple):
    """The name of a class or function. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name


class StateDict(dict[Any, Any]):
    """An OrderedDict. A state dict's has each module's version, without which some models refuse to load it."""

    versions: Any = None


@dataclass(slots=True, eq=False, repr=False)
class Record:
    """An object that the file would have built: by calling `maker` with `args`, then filling the result."""

    maker: "GlobalName | Record"
    args: tuple[Any, ...] = ()
    state: Any = None  # usually its attributes, as a dict
    items: dict[Any, Any] = field(default_factory=dict)  # if it is a kind of dict
    elements: list[Any] = field(default_factory=list)  # if it is a kind of list

    @property
    def class_name(self) -> str:
        return str(self.maker) if isinstance(self.maker, GlobalName) else "object"

    @property
    def fields(self) -> dict[Any, Any]:
        """Its attributes, slots included."""
        if isinstance(self.state, dict):
            return self.state
        parts = self.state if type(self.state) is tuple and len(self.state) == 2 else ()
        return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}

    def __repr__(self) -> str:
        return f"<{self.class_name}>"
