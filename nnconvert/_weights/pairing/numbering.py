"""Finds the pairs that rest on digits alone, where something speaks against the order that those digits give."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise, permutations, takewhile
from typing import NamedTuple

from nnconvert._weights.pairing.layers import LayerWeights, grouped
from nnconvert._weights.pairing.names import LAYER_KINDS

Pairs = Sequence[tuple[LayerWeights, LayerWeights]]  # (source, target), both sides in the order of their digits

_ORDER_DOUBT = "the two files do not list these layers in the same order as their numbers"
_SWAP_DOUBT = "two numbers in its name could stand the other way round in SRC"
_BLOCK_DOUBT = "the shapes of other layers show that SRC numbers these blocks in another order"
_MOST_INDICES = 5  # all their permutations are tried


class _Index(NamedTuple):
    """One of the numbers in a family's names."""

    ranks: tuple[int, ...]  # for each layer, from 0 and without gaps
    word: str  # what it counts, as 'layer' in 'layers.3'
    has_gaps: bool  # as the positions in a Sequential have, and the items of a list do not


def doubts(pairs: Pairs) -> dict[LayerWeights, str]:
    """Why each doubtful target may belong to another source of the same shapes."""
    is_swappable = len(pairs) > 2 and _could_swap([source for source, _ in pairs], [target for _, target in pairs])
    found: dict[LayerWeights, str] = {}
    for alike in grouped(pairs, lambda pair: pair[1].signature).values():
        sources, targets = ([pair[side] for pair in alike] for side in (0, 1))
        if _file_order(sources) != _file_order(targets):
            found |= dict.fromkeys(targets, _ORDER_DOUBT)
        elif is_swappable and len(alike) > 1:
            found |= dict.fromkeys(targets, _SWAP_DOUBT)
    return found


def is_reordered(pairs: Pairs) -> bool:
    """True if the files' order, the shapes or a swap of indices speaks against pairing equal numbers."""
    sources, targets = ([pair[side] for pair in pairs] for side in (0, 1))
    have, want = ([layer.signature for layer in side] for side in (sources, targets))
    shapes_moved = have != want and Counter(have) == Counter(want)
    return shapes_moved or _file_order(sources) != _file_order(targets) or _could_swap(sources, targets)


def block_doubts(pairs: Pairs) -> Iterator[tuple[LayerWeights, str]]:
    """Where shapes took block 1 to block 3 and block 3 to block 1, digits prove nothing about the rest of them."""
    numbered = [(source, target) for source, target in pairs if source.numbers and target.numbers]
    for group in grouped(numbered, lambda pair: tuple(map(_first_words, pair))).values():
        blocks = sorted({(source.numbers[0], target.numbers[0]) for source, target in group})
        if any(earlier[1] > later[1] for earlier, later in pairwise(blocks)):
            for alike in grouped((target for _, target in group), lambda target: target.signature).values():
                yield from ((target, _BLOCK_DOUBT) for target in alike if len(alike) > 1)


def _first_words(layer: LayerWeights) -> tuple[str | int, ...]:
    return tuple(takewhile(lambda token: isinstance(token, str), layer.tokens))


def _file_order(layers: list[LayerWeights]) -> list[int]:
    """Their indices as the file lists them; ascending where the file keeps no order, or its writer sorted the names."""
    firsts = [next(iter(layer.weights.values())) for layer in layers]
    order = sorted(range(len(layers)), key=lambda index: firsts[index].position or 0)
    names = [firsts[index].name for index in order]
    return sorted(order) if names == sorted(names) else order


def _could_swap(sources: list[LayerWeights], targets: list[LayerWeights]) -> bool:
    """True if the numbers and shapes also fit with the targets' indices in another order, and no word forbids it."""
    first, second = _indices(sources), _indices(targets)
    if not 1 < len(first) == len(second) <= _MOST_INDICES:
        return False
    wanted = _grid(first, sources)
    fits_as_it_is = _grid(second, targets) == wanted
    for order in list(permutations(range(len(second))))[1:]:
        swaps = [(a, b) for a, b in combinations(range(len(order)), 2) if order[a] > order[b]]
        if fits_as_it_is and any(_stay_in_place(first[a], first[b], second[a], second[b]) for a, b in swaps):
            continue
        if _grid([second[index] for index in order], targets) == wanted:
            return True
    return False


def _indices(layers: list[LayerWeights]) -> list[_Index]:
    """The numbers that vary. None, if the names do not all have equally many."""
    if len({len(layer.numbers) for layer in layers}) > 1:
        return []
    words = [str(word) for word, token in pairwise(("", *layers[0].tokens)) if isinstance(token, int)]
    indices = []
    for word, column in zip(words, zip(*(layer.numbers for layer in layers), strict=True), strict=True):
        ranks = {number: rank for rank, number in enumerate(sorted(set(column)))}
        if len(ranks) > 1:
            counted = "" if word.isdigit() else word.removesuffix("s")
            indices.append(
                _Index(tuple(map(ranks.__getitem__, column)), counted, max(ranks) - min(ranks) >= len(ranks))
            )
    return indices


def _grid(indices: list[_Index], layers: list[LayerWeights]) -> dict[tuple[int, ...], object]:
    points = zip(*(index.ranks for index in indices), strict=True)
    return {point: layer.signature for point, layer in zip(points, layers, strict=True)}


def _stay_in_place(outer: _Index, inner: _Index, other_outer: _Index, other_inner: _Index) -> bool:
    """True if the names show that the outer index of one side is the outer one of the other."""
    straight = _likeness(outer, other_outer) + _likeness(inner, other_inner)
    crossed = _likeness(outer, other_inner) + _likeness(inner, other_outer)
    if straight != crossed:
        return straight > crossed
    return inner.word in LAYER_KINDS or other_inner.word in LAYER_KINDS  # conv1 and conv2 are parts of one block


def _likeness(one: _Index, other: _Index) -> int:
    return (one.word == other.word != "") + (one.has_gaps and other.has_gaps)
