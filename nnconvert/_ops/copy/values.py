"""The values that a plan's pairs give to DST's tensors."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from nnconvert._errors import UnsupportedError
from nnconvert._model.arrays import Array, array_chunks, computed_tensor
from nnconvert._model.cast import cast, cast_array
from nnconvert._model.dtype import DType
from nnconvert._model.rows import cut
from nnconvert._model.tensor import Tensor
from nnconvert._ops.copy.parts import concatenated, gaps
from nnconvert._ops.copy.plan import Pair
from nnconvert._weights.overflows import Overflows
from nnconvert._weights.pairing.weights import adapted


def new_values(pairs: list[Pair], overflows: Overflows) -> dict[str, Tensor]:
    """Lazy, in DST's layouts and dtypes. Pairs that would get the same bytes get one Tensor."""
    made: dict[Hashable, Tensor] = {}
    values = {}
    for pair in pairs:
        target = pair.target
        tensor = _joined(pair, made, overflows) if pair.parts else _converted(pair, made, overflows)
        values[target.name] = target.as_stored(tensor)
    return values


def _converted(pair: Pair, made: dict[Hashable, Tensor], overflows: Overflows) -> Tensor:
    source, target, dtype = pair.source, pair.target, pair.target.tensor.dtype
    if target.tensor.decoder:  # the source is stored alike, and its scales are copied too
        return replace(source.tensor, decoder=None)
    tensor = adapted(source, target, pair.axes)[0]
    key = tensor.place, dtype
    if tensor.dtype != dtype and dtype.kind in ("int", "uint", "bool"):
        tensor = computed_tensor(dtype, tensor.shape, partial(_exactly, source.name, tensor, dtype))
    elif tensor.dtype != dtype:
        tensor = cast(tensor, dtype, partial(overflows.add, target.whole.name))
    return made.setdefault(key, tensor)


def _joined(pair: Pair, made: dict[Hashable, Tensor], overflows: Overflows) -> Tensor:
    """The slices that are filled, with DST's own values between them."""
    pieces = {piece.target.part: _converted(piece, made, overflows) for piece in pair.parts if piece.target.part}
    pieces |= {gap: cut(pair.target.tensor, gap.axis, gap.start, gap.stop) for gap in gaps(list(pieces))}
    in_order = sorted(pieces, key=lambda part: part.start)
    return concatenated([pieces[part] for part in in_order], in_order[0].axis)


def _exactly(name: str, tensor: Tensor, dtype: DType) -> Iterator[Array]:
    """Indices and masks are useless once rounded or wrapped."""
    for values in array_chunks(tensor):
        result = cast_array(values, dtype)
        if (result != values).any():
            raise UnsupportedError(f"{name} holds values that DST's {dtype} cannot. Keep that tensor with a --map.")
        yield result
