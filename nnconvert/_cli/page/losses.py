"""Loss histories, wherever a training script put them."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from nnconvert._cli.page.charts import Axis
from nnconvert._model.arrays import Array, to_array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._model.rates import number
from nnconvert._model.tensor import Tensor
from nnconvert._model.walk import members, walk

_LOSS = re.compile(r"loss[^.]*(\.(train|val|test|eval|dev)[^.]*)?$", re.IGNORECASE)
_SETTING = re.compile(r"weight|scale|coef|lambda", re.IGNORECASE)
_CLOCKS = ("step", "global_step", "iteration", "iter", "epoch")
_MOST_CURVES, _MOST_POINTS, _LONGEST_TENSOR = 6, 600, 1 << 22
_LARGEST = 1e300  # so that an axis's span is finite
_LOG_AXIS_FROM = 100


class Curve(NamedTuple):
    name: str
    x: Axis
    y: Axis
    points: str  # for an SVG polyline
    length: int
    broken: int  # how many values are not finite
    last: float
    lowest: float


def loss_curves(checkpoint: Checkpoint) -> list[Curve]:
    curves = (_curve(name, pairs) for name, pairs in _histories(checkpoint))
    return list(islice(filter(None, curves), _MOST_CURVES))


def _histories(checkpoint: Checkpoint) -> Iterator[tuple[str, Array]]:
    """Each as rows of (step, loss)."""
    # The weights of a module that is named "loss" are no history.
    seen = {id(tensor) for name, tensor in checkpoint.tensors.items() if "." in name}
    for place in walk(checkpoint.contents.root):
        if id(place.value) in seen:
            continue
        seen.add(id(place.value))
        entries = members(place.value)
        is_loss = _is_loss(place.key)
        if is_loss and isinstance(place.value, Tensor):
            yield place.key, _from_tensor(place.value)
        elif entries and all(isinstance(position, int | float) for position in entries):
            if is_loss:
                yield place.key, _from_numbers(entries, isinstance(place.value, dict))
            yield from _from_log(place.key, list(entries.values()))


def _is_loss(key: object) -> bool:
    ending = key[-100:] if isinstance(key, str) else ""
    found = _LOSS.search(ending)
    return found is not None and not _SETTING.search(ending[ending.rfind(".", 0, found.start()) + 1 :])


def _from_tensor(tensor: Tensor) -> Array:
    is_series = tensor.storage and tensor.dtype.kind == "float" and tensor.numel in tensor.shape
    values = to_array(tensor).ravel() if is_series and tensor.numel <= _LONGEST_TENSOR else np.zeros(0)
    return np.column_stack([np.arange(1, len(values) + 1), values.astype(np.float64)])


def _from_numbers(entries: dict[Any, Any], has_own_steps: bool) -> Array:
    """A list of losses or of (step, loss), or a dict of losses by step."""
    pairs = [
        members(entry).values() if len(members(entry)) == 2 else (step if has_own_steps else step + 1, entry)
        for step, entry in entries.items()
    ]
    return _rows([tuple(pair) for pair in pairs])


def _from_log(key: str, entries: list[Any]) -> Iterator[tuple[str, Array]]:
    """A list with one dict for each step or epoch."""
    series: dict[str, list[tuple[object, ...]]] = {}
    for position, entry in enumerate(map(members, entries), 1):
        step = next((entry[clock] for clock in _CLOCKS if clock in entry), position)
        for name in filter(_is_loss, entry):
            series.setdefault(join(key, name), []).append((step, entry[name]))
    return ((name, _rows(pairs)) for name, pairs in series.items())


def _rows(pairs: list[tuple[object, ...]]) -> Array:
    numbers = [row for pair in pairs if None not in (row := [number(value) for value in pair])]
    rows = np.array(numbers, np.float64).reshape(-1, 2)
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _curve(name: str, rows: Array) -> Curve | None:
    finite = rows[(np.abs(rows) < _LARGEST).all(axis=1)]
    if len(finite) < 2:
        return None
    runs = np.array_split(finite, min(len(finite), _MOST_POINTS))
    steps, losses = np.array([run.mean(axis=0) for run in runs]).T.tolist()
    x = Axis(steps, is_whole=all(math.floor(step) == step for step in finite[:2, 0]))
    y = Axis(losses, is_log=0 < min(losses) < max(losses) / _LOG_AXIS_FROM)
    points = " ".join(f"{x.place(step)},{100 - y.place(loss):.2f}" for step, loss in zip(steps, losses, strict=True))
    return Curve(name, x, y, points, len(rows), len(rows) - len(finite), rows[-1, 1], finite[:, 1].min())
