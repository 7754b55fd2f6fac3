"""Keras's JSON for what is no JSON value: tuples, slices, arrays, and the tensors that a layer is called with."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from nnconvert import _limits

_CONSTANT = "_CONSTANT_VALUE"


class Output:
    """Stands for one result of one call of a layer. It is no tuple, so that it cannot pass for a list of arguments."""

    def __init__(self, layer: str, call: int, index: int) -> None:
        self.layer, self.call, self.index = layer, call, index


class Arguments(NamedTuple):
    positional: list[Any]
    named: dict[str, Any]


def decoded(value: Any, layers: Container[str] = (), depth: int = 0) -> Any:
    """With lists for tuples and arrays. Keras 2 marks a tensor only by starting it with one of the `layers`."""
    _limits.TREE_DEPTH.check(depth)
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            match decoded(history, (), depth + 1):
                case [str(layer), int(call), int(index)]:
                    return Output(layer, call, index)
        case [str(layer), int(call), int(index)] if layer in layers:
            return Output(layer, call, index)
        case {"class_name": "__tuple__" | "__tensor__" | "__numpy__", "config": {"value": items}} | {
            "class_name": "__tuple__",
            "items": items,
        }:
            return decoded(items, layers, depth + 1)
        case {"type": "ndarray", "value": items}:  # as early releases of Keras 2 wrote one
            return decoded(items, layers, depth + 1)
        case {"class_name": "__ellipsis__"}:
            return Ellipsis
        case {"class_name": "__slice__", "config": bounds}:
            return decoded(bounds, layers, depth + 1)
        case {"start": start, "stop": stop, "step": step}:
            return slice(start, stop, step)
        case dict():
            return {key: decoded(item, layers, depth + 1) for key, item in value.items()}
        case list():
            return [decoded(item, layers, depth + 1) for item in value]
    return value


def read_call(node: Any, layers: Container[str]) -> Arguments | None:
    """One entry of `inbound_nodes`; None if it has no known form."""
    match node:
        case {"args": positional, "kwargs": dict(named)}:
            positional = decoded(positional)
            return Arguments(positional, decoded(named)) if isinstance(positional, list) else None
        case list() | dict():
            named = {}
            first = _first_argument(node, layers, named, 0)
            is_lone = isinstance(first, list) and len(first) == 1 and isinstance(first[0], Output)
            return Arguments([first[0] if is_lone else first], named)
    return None


def _first_argument(node: Any, layers: Container[str], named: dict[str, Any], depth: int) -> Any:
    """Keras 2 stores the other arguments again with each tensor of the first. They are added to `named`."""
    _limits.TREE_DEPTH.check(depth)
    match node:
        case [str(layer), int(call), item, *rest]:
            for others in rest:
                named |= {key: decoded(v, layers) for key, v in others.items()} if isinstance(others, dict) else {}
            return Output(layer, call, item) if layer != _CONSTANT and isinstance(item, int) else decoded(item)
        case dict():
            return {key: _first_argument(item, layers, named, depth + 1) for key, item in node.items()}
        case list():
            return [_first_argument(item, layers, named, depth + 1) for item in node]
    return node


def flattened(value: Any) -> Iterator[Any]:
    """The items of nested lists and dicts, a dict's in the order of its keys, as Keras takes them."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from flattened(item)
    else:
        yield value
