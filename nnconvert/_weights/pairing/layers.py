"""Tensors grouped into layers, which are paired whole, so that running statistics travel with their weights."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from nnconvert._model.placement import COUNTER
from nnconvert._weights.pairing.names import Tokens, tokens
from nnconvert._weights.pairing.weights import Weight

ROLES = ("weight", "bias", "running_mean", "running_var", COUNTER)
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(eq=False)
class LayerWeights:
    name: str
    weights: dict[str, Weight] = field(default_factory=dict)  # by role

    @cached_property
    def tokens(self) -> Tokens:
        return tokens(self.name)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return tuple(token for token in self.tokens if isinstance(token, int))

    @cached_property
    def order(self) -> str:
        """Sorts by words and numbers, whatever separates them."""
        return " ".join(token if isinstance(token, str) else f"{token:020}" for token in self.tokens)

    @cached_property
    def signature(self) -> Hashable:
        return frozenset(
            (role, weight.layout.shape, weight.is_whole_numbers)
            for role, weight in self.weights.items()
            if not weight.is_counter
        )

    @cached_property
    def family(self) -> Hashable:
        """Equal for layers of one kind whose names differ only in digits."""
        spelling = tuple(token if isinstance(token, str) else 0 for token in self.tokens)
        return spelling, "running_mean" in self.weights, self.rank > 1

    @property
    def rank(self) -> int:
        return max(len(weight.layout.shape) for weight in self.weights.values())

    def in_order(self) -> list[tuple[str, Weight]]:
        """As a state dict lists them, whatever order the file has."""
        return sorted(self.weights.items(), key=lambda item: ROLES.index(item[0]) if item[0] in ROLES else -1)


def layers_of(weights: Iterable[Weight]) -> list[LayerWeights]:
    """In the file's order. A tensor with a name of its own, such as `cls_token`, is a layer by itself."""
    layers: dict[tuple[str, bool], LayerWeights] = {}
    for weight in sorted(weights, key=lambda weight: weight.is_counter):  # safetensors lists integers first
        name, role = _layer_and_role(weight.alias)
        layer = layers.get((name, bool(role)))
        if layer and role in layer.weights:  # `a.weight` beside `a_weight`
            name, role = weight.alias, ""
            layer = layers.get((name, False))
        if layer is None:
            layer = layers[name, bool(role)] = LayerWeights(name)
        layer.weights[role] = weight
    return list(layers.values())


def layer_name(tensor_name: str) -> str:
    return _layer_and_role(tensor_name)[0] or tensor_name


def _layer_and_role(name: str) -> tuple[str, str]:
    path, _, leaf = name.rpartition(".")
    if leaf.startswith(ROLES):  # also `weight_g` and `bias_ih_l0`
        return path, leaf
    start, _, end = name.rpartition("_")
    return (start, end) if end in ROLES else (name, "")  # as `in_proj_weight`


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
