"""Finds each tensor's counterpart in the other model: by its name, or else by its content."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator

from nnconvert._model.cast import cast
from nnconvert._model.dtype import FLOAT32, DType
from nnconvert._model.names import natural_key
from nnconvert._weights.pairing.layers import grouped, layer_name
from nnconvert._weights.pairing.names import comparable_names, renumbered
from nnconvert._weights.pairing.weights import Weight, shape_misfit
from nnconvert._weights.statistics import measure

Key = Callable[[Weight], Hashable]


def find_counterparts(first: list[Weight], second: list[Weight]) -> dict[Weight, Weight]:
    """Where the layers were renumbered, content is asked first, since a name may have passed to another layer."""
    ones, others = ({weight.alias: weight for weight in side} for side in (first, second))
    left, right = comparable_names(ones, others)
    namesakes = {name: (ones[left[name]], others[right[name]]) for name in left if name in right}
    doubtful = renumbered(left, right)
    pairs = dict(pair for name, pair in namesakes.items() if name not in doubtful)
    taken = set(pairs.values())
    still_open = [a for a in first if a not in pairs]
    pairs |= _without_coincidences(_by_content(still_open, [b for b in second if b not in taken]), still_open)
    taken = set(pairs.values())
    return pairs | {a: b for a, b in namesakes.values() if a not in pairs and b not in taken}


def _by_content(first: list[Weight], second: list[Weight]) -> dict[Weight, Weight]:
    """Equal tensors, such as biases of zeros, follow their layer's matrix; else their role, in the order of names."""
    pairs: dict[Weight, Weight] = {}
    origins: dict[str, str] = {}  # for a layer of the second model, the one that it came from
    keys: list[tuple[Key, Key]] = [
        (lambda a: (_role(a), layer_name(a.alias)), lambda b: (_role(b), origins.get(layer_name(b.alias)))),
        (_role, _role),
        (lambda _: None, lambda _: None),
    ]
    ones, others = (grouped(_readable(side), lambda weight: weight.layout.shape) for side in (first, second))
    for shape in sorted(ones.keys() & others.keys(), key=lambda shape: (-len(shape), shape)):
        left, right = ones[shape], others[shape]
        for dtype in sorted({w.tensor.dtype for w in left + right}, key=lambda dtype: (-dtype.itemsize, dtype.name)):
            if not (left and right):
                break
            digests = {w: _digest(w, dtype) for w in left + right if _can_become(w, dtype)}
            for left_key, right_key in keys:
                found = dict(_matches(left, right, digests, left_key, right_key))
                taken = set(found.values())
                left, right = [a for a in left if a not in found], [b for b in right if b not in taken]
                pairs |= found
                origins |= {layer_name(b.alias): layer_name(a.alias) for a, b in found.items() if len(shape) > 1}
    return pairs


def _without_coincidences(pairs: dict[Weight, Weight], candidates: list[Weight]) -> dict[Weight, Weight]:
    """A new head's bias is as zero as the old one's. Constant values prove nothing where the layer's weight is gone."""
    gone = {layer_name(a.alias) for a in candidates if a not in pairs and _role(a) == "weight"}
    left_behind = measure({a.name: a.tensor for a in pairs if layer_name(a.alias) in gone})
    constant = {name for name, found in left_behind.items() if found.min == found.max}
    return {a: b for a, b in pairs.items() if a.name not in constant}


def _role(weight: Weight) -> str:
    return weight.alias.rpartition(".")[2]


def _readable(weights: list[Weight]) -> list[Weight]:
    readable = (weight for weight in weights if weight.tensor.storage is not None and weight.tensor.numel)
    return sorted(readable, key=lambda weight: natural_key(weight.name))


def _can_become(weight: Weight, dtype: DType) -> bool:
    own = weight.tensor.dtype
    return own == dtype or (own.kind == dtype.kind == "float" and own.itemsize >= dtype.itemsize)


def _digest(weight: Weight, dtype: DType) -> str:
    tensor = weight.tensor
    if dtype.kind == "packed":
        return tensor.sha256()
    is_encoded = dtype.kind == "quantized" or (tensor.is_quantized and tensor.dtype == dtype)
    return weight.layout.to_standard(cast(tensor, FLOAT32 if is_encoded else dtype)).sha256()


def _matches(
    first: list[Weight], second: list[Weight], digests: dict[Weight, str], first_key: Key, second_key: Key
) -> Iterator[tuple[Weight, Weight]]:
    groups = grouped(filter(digests.__contains__, second), lambda weight: (digests[weight], second_key(weight)))
    waiting = {key: deque(group) for key, group in groups.items()}
    for weight in filter(digests.__contains__, first):
        if (queue := waiting.get((digests[weight], first_key(weight)))) and not shape_misfit(weight, queue[0]):
            yield weight, queue.popleft()
