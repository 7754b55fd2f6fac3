"""The `diff` command: what changed between two models, tensor by tensor."""

import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._formats.open import Model, as_checkpoint
from nnconvert._model.brief import brief
from nnconvert._model.cast import dequantized
from nnconvert._model.names import without_wrappers
from nnconvert._model.source import CHUNK_BYTES
from nnconvert._model.tensor import Shape
from nnconvert._ops.diff.counterparts import find_counterparts
from nnconvert._ops.diff.distance import AllcloseTolerance, Distance, measure
from nnconvert._progress import Meter, Progress
from nnconvert._weights.dequantize import real_weights
from nnconvert._weights.pairing.layers import grouped, layer_name
from nnconvert._weights.pairing.weights import Weight, adapted, shape_misfit, weights_of
from nnconvert._weights.rename import new_names
from nnconvert._wording import listing

_MOST_THREADS = 4  # beyond that, memory bandwidth is the limit
_MOST_KINDS, _MOST_KINDS_IN_SOME_BLOCKS = 7, 3  # a Llama block has seven matrices


@dataclass(frozen=True)
class TensorDiff:
    """`name`, `shape` and `dtype` are A's, and the `other_` fields B's. What was added goes by B's name."""

    name: str
    other_name: str | None
    status: str  # same, cast, changed, renamed, reshaped, added or removed
    relative: float | None  # |b - a| / |a|; None where the values cannot be compared
    max_abs: float | None
    is_buffer: bool
    shape: Shape | None
    other_shape: Shape | None
    dtype: str | None
    other_dtype: str | None
    _distance: Distance | None = None


@brief
@dataclass(frozen=True)
class DiffReport:
    differs: bool
    tensors: list[TensorDiff]
    notes: list[str]
    pattern: str | None = None  # what the changed tensors have in common, as 'only q_proj and v_proj changed'


def diff(
    a: Model,
    b: Model,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    rename: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compares two models' values. Two values are the same if |b - a| <= atol + rtol * |a|, or both are NaN.

    `rename` changes A's names first, by regular expressions.
    """
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise UsageError("--rtol and --atol take finite numbers from 0 up, such as 1e-5.")
    notes: list[str] = []
    checkpoints = real_weights(as_checkpoint(a), notes), real_weights(as_checkpoint(b), notes)
    names = new_names(checkpoints[0].tensors, (), rename or {}, notes)
    try:
        first, second = weights_of(*checkpoints, names)
    except UnsupportedError as error:
        notes.append(f"compared as stored, so a layer may seem changed that is not. {str(error).rstrip('.')}")
        first, second = weights_of(*checkpoints, names, as_stored=True)
    if not (first or second):
        raise UsageError("neither file holds weights, so there is nothing to compare. See inspect for what they hold.")
    pairs = find_counterparts(first, second)
    tolerance = AllcloseTolerance(rtol, atol)
    distances = dict(_measure_all(pairs, tolerance, progress))

    statuses = {
        one: _status(names.get(one.name, one.name), one, other, distances[one], tolerance)
        for one, other in pairs.items()
    }
    taken = set(pairs.values())
    buffers = checkpoints[0].buffer_names | checkpoints[1].buffer_names
    tensors = [_entry(one, pairs.get(one), statuses.get(one, "removed"), distances.get(one), buffers) for one in first]
    tensors += [_entry(None, other, "added", None, buffers) for other in second if other not in taken]
    without_values = [a.name for a, b in pairs.items() if a.tensor.storage is None or b.tensor.storage is None]
    if without_values:
        notes.append(f"not compared, as they were saved with no values (on the meta device): {listing(without_values)}")
    return DiffReport(any(tensor.status != "same" for tensor in tensors), tensors, notes, _pattern(tensors))


def _pattern(tensors: list[TensorDiff]) -> str | None:
    """A sentence, if all that changed are biases, or some kinds of layer in repeated blocks."""
    if any(tensor.status in ("added", "removed", "reshaped") for tensor in tensors):
        return None
    parameters = [tensor for tensor in tensors if not tensor.is_buffer]
    changed = {tensor.name for tensor in parameters if tensor.status == "changed"}
    if not 1 < len(changed) < len(parameters):
        return None
    among = "among the parameters, " if any(t.is_buffer and t.status == "changed" for t in tensors) else ""
    if all(name.endswith("bias") for name in changed):
        return f"{among}only biases changed"
    changed_layers = set(map(layer_name, changed))
    kinds = grouped(dict.fromkeys(layer_name(tensor.name) for tensor in parameters), _kind)
    touched = {kind: layers for kind, layers in kinds.items() if not changed_layers.isdisjoint(layers)}
    possible = sum(map(len, touched.values()))
    most = _MOST_KINDS if possible == len(changed_layers) else _MOST_KINDS_IN_SOME_BLOCKS
    if len(touched) == len(kinds) or len(touched) > most or possible == len(touched):
        return None
    *others, last = touched
    share = "" if possible == len(changed_layers) else f" ({len(changed_layers):,} of {possible:,} such layers)"
    return f"{among}only {', '.join(others)}{' and ' if others else ''}{last} changed{share}"


def _kind(layer: str) -> str:
    """The end of a layer's name, from its last word on: 'q_proj', or 'to_out.0'."""
    steps = layer.split(".")
    last_word = max((index for index, step in enumerate(steps) if not step.isdigit()), default=0)
    return ".".join(steps[last_word:])


def _measure_all(
    pairs: dict[Weight, Weight], tolerance: AllcloseTolerance, progress: Progress | None
) -> Iterator[tuple[Weight, Distance | None]]:
    """Reading, CRCs and numpy all release the interpreter's lock, so large tensors go to threads."""
    meter = Meter(progress, sum(one.tensor.nbytes for one in pairs))
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        jobs = {one: partial(_measure_pair, one, other, tolerance) for one, other in pairs.items()}
        futures = {one: threads.submit(job) for one, job in jobs.items() if one.tensor.nbytes >= CHUNK_BYTES}
        for one, job in jobs.items():
            yield one, futures[one].result() if one in futures else job()
            meter.advance(one.tensor.nbytes)
    finally:
        threads.shutdown(cancel_futures=True)


def _measure_pair(one: Weight, other: Weight, tolerance: AllcloseTolerance) -> Distance | None:
    """Where the layouts differ and the shapes do not, the reading that changes less is the right one."""
    first, second = dequantized(one.tensor), dequantized(other.tensor)
    readings = [measure(one.name, first, second, tolerance)] if first.shape == second.shape else []
    if not shape_misfit(one, other):
        relaid, transform = adapted(one, other)
        if transform:
            readings.append(replace(measure(one.name, relaid, second, tolerance), is_relaid=True))
    return min(readings, key=lambda distance: distance.change, default=None)


def _entry(
    one: Weight | None, other: Weight | None, status: str, distance: Distance | None, buffers: frozenset[str]
) -> TensorDiff:
    names = [weight.name for weight in (one, other) if weight]
    measured = distance if distance and distance.is_measured else None
    return TensorDiff(
        name=names[0],
        other_name=other.name if other else None,
        status=status,
        relative=measured.relative if measured else None,
        max_abs=measured.max_abs if measured else None,
        is_buffer=not buffers.isdisjoint(names),
        shape=one.tensor.shape if one else None,
        other_shape=other.tensor.shape if other else None,
        dtype=one.tensor.dtype.name if one else None,
        other_dtype=other.tensor.dtype.name if other else None,
        _distance=measured,
    )


def _status(name: str, one: Weight, other: Weight, distance: Distance | None, tolerance: AllcloseTolerance) -> str:
    """`name` is that of `one` after the user's renaming."""
    if distance is None:
        return "reshaped"
    is_equal = distance.is_close or distance.is_cast
    names = [side.alias if side.conversion else stored for side, stored in ((one, name), (other, other.name))]
    if is_equal and without_wrappers(names[0]) != without_wrappers(names[1]):
        return "renamed"
    if distance.is_relaid:
        return "reshaped"
    if distance.is_close and (any(tolerance) or one.tensor.dtype == other.tensor.dtype):
        return "same"
    return "cast" if is_equal else "changed"
