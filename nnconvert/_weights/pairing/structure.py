"""Pairs layers whose names differ. Each rule makes a pair only where no other choice would fit as well."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise

from nnconvert._weights.pairing.layers import LayerWeights, grouped
from nnconvert._weights.pairing.names import telling_words
from nnconvert._weights.pairing.numbering import block_doubts, doubts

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
