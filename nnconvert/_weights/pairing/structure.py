"""Pairs layers whose names differ. Each rule makes a pair only where no other choice would fit as well.

A pair that rests on digits alone is doubted where something speaks against the order that those digits give.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations, pairwise, permutations, takewhile
from typing import NamedTuple

from nnconvert._weights.pairing.layers import LayerWeights, grouped
from nnconvert._weights.pairing.names import LAYER_KINDS, telling_words

Family = list[LayerWeights]
Matches = Iterator[tuple[Family, Family]]  # to be paired member by member

MOST_CANDIDATES = 8
_ROUNDS = 4  # a pair can untie others, and real models settle in two or three
_MOST_TIED_FAMILIES = 64  # their words are compared each with each


def match_layers(
    sources: list[LayerWeights], targets: list[LayerWeights], named: Iterable[LayerWeights]
) -> tuple[dict[LayerWeights, LayerWeights], dict[LayerWeights, str]]:
    """The source for each target, and why some of these are doubtful. `named` are targets that their names paired."""
    # Where equal names settled half the layers of a shape, a different name means a different layer.
    still_open = Counter(layer.signature for layer in targets)
    settled = {signature for signature, n in Counter(x.signature for x in named).items() if n >= still_open[signature]}
    sources, targets = (_sorted(x for x in side if x.signature not in settled) for side in (sources, targets))
    norms = _own_norms(sources) | _own_norms(targets)
    unique = [(one, other) for one, other in _by_signature(sources, targets) if len(one) == len(other) == 1]
    pairs: dict[LayerWeights, LayerWeights] = {}
    doubtful: dict[LayerWeights, str] = {}
    taken: set[LayerWeights] = set()

    def remaining() -> tuple[list[LayerWeights], list[LayerWeights]]:
        return [layer for layer in sources if layer not in taken], [layer for layer in targets if layer not in taken]

    def add(source: LayerWeights, target: LayerWeights, doubt: str | None) -> None:
        if source not in taken and target not in taken and source.signature == target.signature:
            pairs[target] = source
            taken.update((source, target))
            doubtful.update({target: doubt} if doubt else {})

    def add_all(matches: Iterable[tuple[Family, Family]]) -> None:
        for one, other in matches:
            members = list(zip(one, other, strict=True))
            reasons = doubts(members)
            for source, target in members:
                add(source, target, reasons.get(target))

    for _ in range(_ROUNDS):
        before = len(pairs)
        add_all(_families(*remaining()))
        add_all(unique)
        add_all(_leftovers(*remaining()))
        for target, source in list(pairs.items()):
            if source in norms and target in norms:
                add(norms[source], norms[target], doubtful.get(target))
        if len(pairs) == before:
            break
    return pairs, dict(block_doubts([(source, target) for target, source in pairs.items()])) | doubtful


def _own_norms(layers: list[LayerWeights]) -> dict[LayerWeights, LayerWeights]:
    """Where a block is just a layer and a norm that fits its output but not its input, the norm follows the layer."""
    norms = {}
    for block in grouped(layers, lambda layer: layer.name.rpartition(".")[0]).values():
        if len(block) == 2 and all("weight" in layer.weights for layer in block):
            norm, layer = sorted(block, key=lambda layer: layer.rank)
            width, shape = (x.weights["weight"].layout.shape for x in (norm, layer))
            if len(shape) > 1 and width == shape[:1] and shape[1] not in (1, shape[0]):
                norms[layer] = norm
    return norms


def nearest_candidates(
    sources: list[LayerWeights], targets: list[LayerWeights]
) -> dict[LayerWeights, list[LayerWeights]]:
    """For each target, the sources of its shapes; of many, those that lie about as deep in their model."""
    candidates = {}
    for one, other in _by_signature(_sorted(sources), _sorted(targets)):
        for index, target in enumerate(other):
            middle = (2 * index + 1) * len(one) // (2 * len(other))
            first = max(min(middle - MOST_CANDIDATES // 2, len(one) - MOST_CANDIDATES), 0)
            candidates[target] = one[first : first + MOST_CANDIDATES]
    return candidates


def _sorted(layers: Iterable[LayerWeights]) -> list[LayerWeights]:
    return sorted(layers, key=lambda layer: layer.order)


def _by_signature(
    sources: list[LayerWeights], targets: list[LayerWeights]
) -> Iterator[tuple[list[LayerWeights], list[LayerWeights]]]:
    first, second = (grouped(side, lambda layer: layer.signature) for side in (sources, targets))
    return ((layers, second[signature]) for signature, layers in first.items() if signature in second)


def _families(sources: list[LayerWeights], targets: list[LayerWeights]) -> Matches:
    """Pairs families member by member if they run through the same shapes. Words decide between several such."""
    first, second = (
        grouped(grouped(side, lambda layer: layer.family).values(), _signatures) for side in (sources, targets)
    )
    for signatures, one in first.items():
        other = second.get(signatures, [])
        if len(one) == len(other) == 1 and len(signatures) > 1:
            yield one[0], other[0]
        elif other and len(one) + len(other) <= _MOST_TIED_FAMILIES:
            yield from _by_words(one, other)


def _signatures(family: Family) -> tuple[Hashable, ...]:
    return tuple(layer.signature for layer in family)


def _by_words(first: list[Family], second: list[Family]) -> Matches:
    """Pairs that share more words with each other than either does with any rival."""
    second_words = _distinguishing_words(second)
    scores = [[len(one & other) for other in second_words] for one in _distinguishing_words(first)]
    for family, row in zip(first, scores, strict=True):
        best = max(row)
        column = row.index(best)
        if best and row.count(best) == 1 and sum(rival[column] >= best for rival in scores) == 1:
            yield family, second[column]


def _distinguishing_words(families: list[Family]) -> list[set[str]]:
    words = [telling_words(family[0].tokens) for family in families]
    common = set.intersection(*words) if len(words) > 1 else set()
    return [own - common for own in words]


def _leftovers(sources: list[LayerWeights], targets: list[LayerWeights]) -> Matches:
    """Pairs equally many layers of one shape in order, where digits alone give that order on both sides."""
    for one, other in _by_signature(sources, targets):
        is_head = len(one) == 1 and one[0].rank == 2  # a lone matrix is often one task's head, and the other another's
        if len(one) == len(other) and not is_head and _is_ordered(one) and _is_ordered(other):
            yield one, other


def _is_ordered(layers: list[LayerWeights]) -> bool:
    for earlier, later in pairwise(layers):
        differences = ((a, b) for a, b in zip(earlier.tokens, later.tokens, strict=False) if a != b)
        if not all(isinstance(token, int) for token in next(differences, ("", ""))):
            return False
    return True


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
