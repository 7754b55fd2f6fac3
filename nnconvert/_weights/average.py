"""The weighted mean of several models, as a transform."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from nnconvert._errors import UsageError, blaming
from nnconvert._model.arrays import Array, array_blocks, computed_tensor, numpy_dtype
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import BY_NAME, FLOAT32, FLOAT64, DType
from nnconvert._model.tensor import Tensor
from nnconvert._weights.pairing.names import comparable_names
from nnconvert._weights.pairing.weights import Weight, adapted, shape_misfit, weights_of
from nnconvert._wording import listing

_BLOCK_VALUES = 1 << 18
_ADVICE = "Models are averaged by name: see --rename, --match and --module, or copy this one into BASE first."


def averaged(base: Checkpoint, others: Sequence[Checkpoint], shares: Sequence[float]) -> Checkpoint:
    """`base` with each float tensor the mean of all models', in float32 or better. `shares` add up to 1."""
    counterparts = []
    for other in others:
        with blaming(other.path):
            counterparts.append(_counterparts(base, other))
    made: dict[Hashable, Tensor] = {}  # by places, so that ties survive
    means = {}
    for name in [name for name in base.tensors if all(name in found for found in counterparts)]:
        tensors = [base.tensors[name], *(found[name] for found in counterparts)]
        terms = [(share, tensor) for share, tensor in zip(shares, tensors, strict=True) if share]
        dtype = _working_dtype(terms)
        mean = computed_tensor(dtype, tensors[0].shape, partial(_weighted_sum, terms, dtype))
        means[name] = made.setdefault(tuple(tensor.place for tensor in tensors), mean)
    return base.with_tensors(base.tensors | means)


def _counterparts(base: Checkpoint, other: Checkpoint) -> dict[str, Tensor]:
    """For each float tensor of `base`, the other's in the same layout. Neither may have one that the other lacks."""
    theirs, ours = ({w.alias: w for w in side if _is_averaged(w)} for side in weights_of(other, base, {}))
    their_names, our_names = comparable_names(theirs, ours, strictly=True)
    pairs = {ours[our_names[name]]: theirs[their_names[name]] for name in our_names if name in their_names}
    by_place: dict[Hashable, Tensor] = {}
    values = {}
    for target, source in pairs.items():
        if misfit := shape_misfit(source, target):
            raise UsageError(f"{source.name} does not fit BASE: {misfit.partition(';')[0]}. Leave it out with --match.")
        if target.is_derived:
            raise UsageError(f"BASE stores {target.name} in a form that cannot be averaged. Leave it out with --match.")
        values[target.name] = target.as_stored(adapted(source, target)[0])
        by_place.setdefault(target.tensor.place, values[target.name])
    if missing := _unpaired(ours, list(pairs)):
        raise UsageError(f"it lacks BASE's {listing(missing, 3)}. {_ADVICE}")
    if extra := _unpaired(theirs, list(pairs.values())):
        raise UsageError(f"BASE lacks its {listing(extra, 3)}. {_ADVICE}")
    return {weight.name: by_place[weight.tensor.place] for weight in ours.values()} | values


def _is_averaged(weight: Weight) -> bool:
    return not (weight.is_whole_numbers or weight.is_constant)


def _unpaired(weights: Mapping[str, Weight], paired: list[Weight]) -> list[str]:
    """One file may list a tied tensor once, and the other twice."""
    places = {weight.tensor.place for weight in paired}
    return [weight.name for weight in weights.values() if weight.tensor.place not in places]


def _working_dtype(terms: list[tuple[float, Tensor]]) -> DType:
    """Halves are exact in float32. Other shares get float64, so that the mean of equal values is that value."""
    if any(tensor.dtype.kind == "complex" for _, tensor in terms):
        return BY_NAME["complex128"]
    return FLOAT32 if all(share == 0.5 and tensor.dtype != FLOAT64 for share, tensor in terms) else FLOAT64


def _weighted_sum(terms: list[tuple[float, Tensor]], dtype: DType) -> Iterator[Array]:
    wide = numpy_dtype(dtype)
    for blocks in zip(*(array_blocks(tensor, _BLOCK_VALUES) for _, tensor in terms), strict=True):
        with np.errstate(all="ignore"):
            products = (block.astype(wide, copy=False) * share for (share, _), block in zip(terms, blocks, strict=True))
            total = next(products)
            for product in products:
                total += product
        yield total
