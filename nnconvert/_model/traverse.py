"""A bounded walk over whatever a file holds, which may be deep, cyclic or heavily shared."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nnconvert import _limits
from nnconvert._model.module import Module, join
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.tensor import Tensor

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, GlobalName})


@dataclass(slots=True, eq=False, repr=False)
class Location:
    """One way to reach a value from the top of the file."""

    key: str  # the dotted path
    step: str  # its last part, which may itself hold dots
    value: Any
    parent: "Location | None"


def walk(root: object) -> Iterator[Location]:
    """The root, then every container, Module and Tensor, parents first. Modules are not entered.

    A shared value is given once for each path to it, as tied weights need; only a cycle is cut.
    """
    top = Location("", "", root, None)
    yield top
    open_locations = [(top, _inner(root))]
    ancestors, seen = {id(root)}, set()
    repeats = characters = 0
    while open_locations:
        parent, remaining = open_locations[-1]
        for step, value in remaining:
            if id(value) in ancestors:
                continue
            location = Location(join(parent.key, step), step, value, parent)
            characters += len(location.key)
            _limits.NAME_CHARACTERS.check(characters)
            yield location
            is_leaf = isinstance(value, Tensor | Module)
            if id(value) in seen:
                repeats += 1 if is_leaf else 1 + len(members(value)) // 10  # plain members cost time too
                _limits.PATHS.check(repeats)
            seen.add(id(value))
            if not is_leaf:
                ancestors.add(id(value))
                open_locations.append((location, _inner(value)))
                _limits.NESTING.check(len(open_locations))
                break
        else:
            ancestors.discard(id(open_locations.pop()[0].value))


def members(value: object) -> dict[Any, Any]:
    """What a dict, list, tuple or Record holds, by key or position; nothing for any other value."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Record):
        # Some dict subclasses store each entry twice, as an item and as an attribute.
        named = value.items | {name: field for name, field in value.fields.items() if name not in value.items}
        if named or value.elements:
            return dict(enumerate(value.elements or (() if value.items else value.args))) | named
        return dict(enumerate(value.args if value.state is None else (*value.args, value.state)))
    return dict(enumerate(value)) if type(value) in (list, tuple) else {}  # type: ignore[arg-type]


def step_name(key: object, position: int) -> str:
    """A dictionary key as part of a name. An object has no spelling, so it goes by its position."""
    if isinstance(key, str):
        return key
    if isinstance(key, bytes):
        return key.decode(errors="backslashreplace")
    parts = key if type(key) is tuple else (key,)
    is_spellable = all(
        type(part) in _PLAIN and not (isinstance(part, int) and part.bit_length() > 128) for part in parts
    )
    return str(key) if is_spellable else f"#{position}"


def _inner(value: object) -> Iterator[tuple[str, object]]:
    for position, (key, member) in enumerate(members(value).items()):
        if type(member) not in _PLAIN and not (type(member) is tuple and not member):
            yield step_name(key, position), member
