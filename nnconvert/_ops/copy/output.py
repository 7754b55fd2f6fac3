"""Writes the result of a copy: DST with new weights, or the weights alone."""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from pathlib import Path

from nnconvert._errors import UnsupportedError, UsageError, blaming
from nnconvert._formats.open import PathLike
from nnconvert._formats.patch import check_patchable, patched_suffixes, write_patched
from nnconvert._formats.write.output import staged_folder
from nnconvert._formats.write.paths import output_path, replace_earlier_weights, target_format
from nnconvert._model.arrays import Array, array_chunks, computed_tensor
from nnconvert._model.cast import cast, cast_array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import DType
from nnconvert._model.tensor import Tensor, find_ties
from nnconvert._ops.copy.plan import Pair
from nnconvert._progress import Meter, Progress
from nnconvert._weights.export import write_weights
from nnconvert._weights.overflows import Overflows
from nnconvert._weights.pairing.weights import adapted

_FORMAT_SUFFIXES = (".safetensors", ".pth", ".pt", ".onnx", ".npz")


def weights_format(target: Checkpoint, out: PathLike | None, to: str | None, notes: list[str]) -> str | None:
    """None keeps DST's format. An extension that names another one asks for the weights alone."""
    suffix = Path(out or "").suffix.lower()
    if to is None and (suffix not in _FORMAT_SUFFIXES or suffix in patched_suffixes(target)):
        if out is not None:
            with blaming(target.path):
                check_patchable(target)
        return None
    if to is None:
        notes.append(f"DST is {target.format} and OUT ends in {suffix}, so OUT holds just the weights")
    to = target_format(to, out)
    if to not in ("safetensors", "pth"):
        raise UsageError(f"copy keeps DST's format ({target.format}), or writes --safetensors or --pth, but not {to}.")
    return to


def new_values(pairs: list[Pair], overflows: Overflows) -> dict[str, Tensor]:
    """Lazy, in DST's layouts and dtypes. Pairs that would get the same bytes get one Tensor."""

    made: dict[Hashable, Tensor] = {}
    values = {}
    for source, target, _, axes in pairs:
        tensor, dtype = adapted(source, target, axes)[0], target.tensor.dtype
        key = tensor.place, dtype
        if tensor.dtype != dtype and dtype.kind in ("int", "uint", "bool"):
            tensor = computed_tensor(dtype, tensor.shape, partial(_exactly, source.name, tensor, dtype))
        elif tensor.dtype != dtype:
            tensor = cast(tensor, dtype, partial(overflows.add, target.name))
        values[target.name] = made.setdefault(key, tensor)
    return values


def _exactly(name: str, tensor: Tensor, dtype: DType) -> Iterator[Array]:
    """Indices and masks are useless once rounded or wrapped."""
    for values in array_chunks(tensor):
        result = cast_array(values, dtype)
        if (result != values).any():
            raise UnsupportedError(f"{name} holds values that DST's {dtype} cannot. Keep that tensor with a --map.")
        yield result


def write_copy(
    target: Checkpoint,
    values: Mapping[str, Tensor],
    out: PathLike,
    to: str | None,
    *,
    force: bool,
    inputs: list[Path],
    progress: Progress | None,
) -> list[Path]:
    if to is None:
        ties = find_ties(target.tensors)
        once = {name: tensor for name, tensor in values.items() if ties.get(name) not in values}
        meter = Meter(progress, sum(tensor.nbytes for tensor in once.values()))
        return write_patched(target, once, out, force=force, inputs=inputs, track=meter.track)
    tensors = {name: values.get(name, tensor) for name, tensor in target.tensors.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.storage is not None}
    if quantized := [name for name, tensor in tensors.items() if tensor.dtype.kind in ("quantized", "packed")]:
        raise UnsupportedError(f"{quantized[0]} is quantized, which --{to} cannot hold. Use a DST with real values.")
    path = output_path(target.path, out, to, is_sharded=False)
    meter = Meter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    with staged_folder(path.parent, force=force, inputs=inputs) as stage:
        staged = stage.path(path.name)
        replace_earlier_weights(stage, path.name, is_sharded=False)
        write_weights(staged, to, tensors, target, meter.track)
    return [path]
