"""Finds each tensor's counterpart in the other model: by its name, or else by its content."""

from collections import deque
from collections.abc import Hashable, Iterator

from nnconvert._model.cast import cast
from nnconvert._model.dtype import FLOAT32, DType
from nnconvert._ops.pairing.layers import grouped
from nnconvert._ops.pairing.names import comparable_names, natural_order, renumbered, tokens
from nnconvert._ops.pairing.weights import Weight, shape_misfit


def find_counterparts(first: list[Weight], second: list[Weight]) -> dict[Weight, Weight]:
    """Where the layers were renumbered, content is asked first, since a name may have passed to another layer."""
    ones, others = ({weight.alias: weight for weight in side} for side in (first, second))
    left, right = comparable_names(ones, others)
    namesakes = {name: (ones[left[name]], others[right[name]]) for name in left if name in right}
    doubtful = renumbered(left, right)
    pairs = dict(pair for name, pair in namesakes.items() if name not in doubtful)
    taken = set(pairs.values())
    pairs |= _by_content([a for a in first if a not in pairs], [b for b in second if b not in taken])
    taken = set(pairs.values())
    return pairs | {a: b for a, b in namesakes.values() if a not in pairs and b not in taken}


def _by_content(first: list[Weight], second: list[Weight]) -> dict[Weight, Weight]:
    """Among equal tensors, such as biases of zeros, those of one role pair first, in the order of their names."""
    pairs: dict[Weight, Weight] = {}
    ones, others = (grouped(_readable(side), lambda weight: weight.layout.shape) for side in (first, second))
    for shape in ones.keys() & others.keys():
        left, right = ones[shape], others[shape]
        for dtype in sorted({w.tensor.dtype for w in left + right}, key=lambda dtype: (-dtype.itemsize, dtype.name)):
            if not (left and right):
                break
            digests = {w: _digest(w, dtype) for w in left + right if _can_become(w, dtype)}
            for by_role in (True, False):
                found = dict(_matches(left, right, digests, by_role))
                taken = set(found.values())
                left, right = [a for a in left if a not in found], [b for b in right if b not in taken]
                pairs |= found
    return pairs


def _readable(weights: list[Weight]) -> list[Weight]:
    readable = (weight for weight in weights if weight.tensor.storage is not None and weight.tensor.numel)
    return sorted(readable, key=lambda weight: natural_order(tokens(weight.name)))


def _can_become(weight: Weight, dtype: DType) -> bool:
    own = weight.tensor.dtype
    return own == dtype or (own.kind == dtype.kind == "float" and own.itemsize >= dtype.itemsize)


def _digest(weight: Weight, dtype: DType) -> str:
    tensor = weight.tensor
    if dtype.kind == "packed":
        return tensor.sha256()
    return weight.layout.to_standard(cast(tensor, dtype if dtype.kind != "quantized" else FLOAT32)).sha256()


def _matches(
    first: list[Weight], second: list[Weight], digests: dict[Weight, str], by_role: bool
) -> Iterator[tuple[Weight, Weight]]:
    def key(weight: Weight) -> Hashable:
        return digests[weight], by_role and weight.alias.rpartition(".")[2]

    waiting = {found: deque(group) for found, group in grouped(filter(digests.__contains__, second), key).items()}
    for weight in filter(digests.__contains__, first):
        if (queue := waiting.get(key(weight))) and not shape_misfit(weight, queue[0]):
            yield weight, queue.popleft()
