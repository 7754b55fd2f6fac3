"""Checks of what a layer receives. Those that call for one size fix the input axes behind it."""

from collections.abc import Sequence

from nnconvert._layers.builder import Builder
from nnconvert._layers.errors import Wanted
from nnconvert._layers.size import Dim, Dims, Size, free_axes, known, sample
from nnconvert._layers.value import Data, Value
from nnconvert._model.tensor import Tensor
from nnconvert._wording import shape_text

_RANKS_OFFERED = 4


def tensor(b: Builder, data: Data) -> Value:
    if not isinstance(data, Value):
        raise b.misfit(None, f"takes one tensor, but gets {len(data)}", Wanted(inputs=1))
    return data


def table(b: Builder, data: Data, at_least: int = 1) -> tuple[Data, ...]:
    if isinstance(data, Value) or len(data) < at_least:
        found = "a bare one" if isinstance(data, Value) else len(data)
        raise b.misfit(None, f"takes a table of {at_least} or more tensors, but gets {found}", Wanted(inputs=at_least))
    return data


def tensors(b: Builder, data: Data, at_least: int = 1) -> list[Value]:
    return [tensor(b, item) for item in table(b, data, at_least)]


def rank(b: Builder, x: Value, *ranks: int) -> None:
    """Give the usual rank first."""
    if x.rank not in ranks:
        raise b.misfit(x, f"needs {' or '.join(map(str, sorted(ranks)))} axes", Wanted(ranks=ranks))


def rank_from(b: Builder, x: Value, least: int) -> None:
    if x.rank < least:
        raise b.misfit(x, f"needs {least} or more axes", Wanted(ranks=tuple(range(least, least + _RANKS_OFFERED))))


def axis(b: Builder, x: Value, index: int) -> int:
    """`index` counts from 0, or from the end if negative. The result counts from 0."""
    rank_from(b, x, index + 1 if index >= 0 else -index)
    return index % x.rank


def channel_axis(b: Builder, x: Value) -> int:
    """Where no setting names it. Torch7 and BigDL take an odd number of axes for one sample, even if it is a batch."""
    rank(b, x, 2, 4, 3, 1)
    return 1 - x.rank % 2


def size(b: Builder, x: Value, index: int, wanted: int) -> None:
    index = axis(b, x, index)
    _require(b, x, x.shape[index], index, wanted, f"needs size {wanted} on axis {index}")


def count(b: Builder, x: Value, elements: Dim, wanted: int) -> None:
    """`elements` is the product of some of the axes of `x`."""
    _require(b, x, elements, None, wanted, f"needs {wanted:,} elements in place of {sample(elements):,}")


def multiple(b: Builder, x: Value, index: int, factor: int) -> None:
    """The axis stays free, since the original model takes no size that does not divide either."""
    index = axis(b, x, index)
    dim = x.shape[index]
    if sample(dim) % factor:
        wanted = Wanted(axis=index, multiple_of=factor, found=sample(dim), input_axes=_origins(dim))
        raise b.misfit(x, f"needs a multiple of {factor} on axis {index}", wanted)


def at_least(b: Builder, x: Value, index: int, least: int) -> None:
    index = axis(b, x, index)
    dim = x.shape[index]
    if sample(dim) < least:
        wanted = Wanted(axis=index, found=sample(dim), too_small=True, input_axes=_origins(dim))
        raise b.misfit(x, f"needs a size of {least} or more on axis {index}", wanted)


def same_size(b: Builder, x: Value, index: int, other: Dim) -> Dim:
    """The size of an axis that must be as long as `other`. If just one of the two is fixed, both become so."""
    dim = x.shape[index]
    if known(other) is not None or sample(other) != sample(dim):
        size(b, x, index, sample(other))
    elif known(dim) is not None:
        b.pin(other)
    return other


def same_shape(b: Builder, x: Value, shape: Dims) -> Dims:
    rank(b, x, len(shape))
    return tuple(same_size(b, x, index, dim) for index, dim in enumerate(shape))


def weight_shape(b: Builder, weight: Tensor | None, role: str, shape: Sequence[int]) -> None:
    if weight is not None and weight.shape != tuple(shape):
        raise b.unsupported(f"its {role} is {shape_text(weight.shape)}, where its options call for {shape_text(shape)}")


def name_axes(dims: Sequence[Dim], roles: Sequence[str]) -> None:
    """Tells what the input axes behind `dims` are, for the graph's symbols and notes."""
    for dim, role in zip(dims, roles, strict=True):
        if len(axes := free_axes(dim)) == 1:
            (source,) = axes
            source.role = source.role or role


def _require(b: Builder, x: Value, dim: Dim, index: int | None, wanted: int, problem: str) -> None:
    if sample(dim) != wanted:
        raise b.misfit(x, problem, Wanted(axis=index, size=wanted, found=sample(dim), input_axes=_origins(dim)))
    is_channels = (isinstance(dim, Size) and dim.input_axis is not None) or (index == 1 and x.rank > 2)
    if is_channels and len(axes := list(free_axes(dim))) == 1 and not axes[0].role:
        axes[0].is_fixed = True  # without a note, since nobody expects channels or features to vary
    b.pin(dim)


def _origins(dim: Dim) -> tuple[tuple[int, int], ...]:
    return tuple(sorted((axis.input, axis.axis) for axis in free_axes(dim)))
