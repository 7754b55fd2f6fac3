"""The page's figures: each layer's scale, loss histories wherever a script put them, and the first filters.

Positions are percentages, so a chart fits any width, its text unscaled.
"""

import base64
import math
import re
import struct
import zlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from nnconvert._model.arrays import Array, array_chunks, to_array
from nnconvert._model.cast import dequantized
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._model.rates import number
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._model.traverse import members, walk
from nnconvert._weights.scaling.roles import MeasuredWeight
from nnconvert._weights.statistics import Statistics, real_values

BINS, BAR_HEIGHT = 41, 24
_MOST_SAMPLES = 1 << 18
_MOST_TICKS = 6


class Tick(NamedTuple):
    at: float
    label: str


class Axis:
    """Spans `values` between round numbers: powers of ten if `is_log`."""

    def __init__(self, values: Sequence[float], *, is_log: bool = False, is_whole: bool = False) -> None:
        self._is_log = is_log
        low, high = self._warp(min(values)), self._warp(max(values))
        wanted = max((high - low) / _MOST_TICKS or abs(high) or 1, 1 if is_log or is_whole else 1e-300)
        power = 10.0 ** math.floor(math.log10(wanted))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        self._low, self._span = first * step, (last - first) * step
        self.ticks = [
            Tick(round(100 * i / (last - first), 2), self._label((first + i) * step)) for i in range(last - first + 1)
        ]

    def place(self, value: float) -> float:
        return round(100 * (self._warp(value) - self._low) / self._span, 2)

    def _warp(self, value: float) -> float:
        return math.log10(value) if self._is_log else value

    def _label(self, at: float) -> str:
        if not self._is_log:
            return f"{at:,g}"
        return f"{10.0**at:g}" if -3 <= at <= 3 else f"1e{at:.0f}"


def histogram(tensor: Tensor, found: Statistics) -> str:
    """An SVG path of bars from the least finite value to the greatest. A large tensor is sampled evenly."""
    if math.isnan(found.rms):
        return ""
    counts = np.zeros(BINS, np.int64)
    if found.min / 2 == found.max / 2:
        counts[BINS // 2] = 1
    else:
        stride = 1 + found.count // _MOST_SAMPLES
        while math.gcd(stride, found.count) > 1:  # or the sample would come from a few columns
            stride += 1
        for chunk in array_chunks(dequantized(tensor)):
            values = real_values(chunk[::stride]).astype(np.float64)
            shares = (values[np.isfinite(values)] / 2 - found.min / 2) / (found.max / 2 - found.min / 2)
            counts += np.bincount(np.minimum(shares * BINS, BINS - 1).astype(np.intp), minlength=BINS)
        counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)  # the extremes, which a sample may miss
    tops = BAR_HEIGHT - np.ceil(counts / counts.max() * BAR_HEIGHT).astype(int)
    return f"M0 {BAR_HEIGHT}{''.join(f'V{top}h1' for top in tops)}V{BAR_HEIGHT}z"


_MOST_DOTS = 2000
_KINDS = {"matrix": "matrix", "adapter": "matrix", "embedding": "embedding", "gain": "gain"}


class Dot(NamedTuple):
    x: float
    y: float
    kind: str
    name: str
    rms: float


class DepthChart(NamedTuple):
    y: Axis
    dots: list[Dot]
    kinds: list[str]


def depth_chart(weights: list[MeasuredWeight], flagged: Container[str]) -> DepthChart | None:
    """Of very many layers it shows every few, and those with findings."""
    layers = [weight for weight in weights if weight.role in _KINDS and 0 < weight.statistics.rms < math.inf]
    if len(layers) < 2:
        return None
    axis = Axis([weight.statistics.rms for weight in layers], is_log=True)
    every = math.ceil(len(layers) / _MOST_DOTS)
    dots = [
        Dot(
            round(100 * (place + 0.5) / len(layers), 2),
            axis.place(weight.statistics.rms),
            "finding" if weight.name in flagged else _KINDS[weight.role],
            weight.name,
            weight.statistics.rms,
        )
        for place, weight in enumerate(layers)
        if place % every == 0 or weight.name in flagged
    ]
    return DepthChart(axis, dots, list(dict.fromkeys(dot.kind for dot in dots)))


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
    for place in chain(walk(checkpoint.contents.root), walk(checkpoint.contents.training_state)):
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


_MOST_FILTERS, _WIDEST_KERNEL = 96, 32


class Filters(NamedTuple):
    name: str
    shape: Shape
    is_colour: bool
    pictures: list[str]  # PNG files in base 64


def first_filters(weights: list[MeasuredWeight]) -> Filters | None:
    """Names may be stored in any order, so a convolution that takes a colour image is taken to be the first."""
    convolutions = [weight for weight in weights if _is_convolution(weight)]
    if not convolutions:
        return None
    first = next((weight for weight in convolutions if weight.tensor.shape[1] == 3), convolutions[0])
    tensor = dequantized(first.tensor)
    count, channels, height, width = tensor.shape
    shown = (min(count, _MOST_FILTERS), 3 if channels == 3 else 1, height, width)
    values = to_array(replace(tensor, shape=shown, strides=tensor.element_strides)).astype(np.float64)
    return Filters(first.name, tensor.shape, channels == 3, [_png(_pixels(kernel)) for kernel in values])


def _is_convolution(weight: MeasuredWeight) -> bool:
    shape = weight.tensor.shape
    is_picture = len(shape) == 4 and all(1 < size <= _WIDEST_KERNEL for size in shape[2:])
    return is_picture and weight.role in ("matrix", "adapter") and weight.tensor.dtype.kind != "complex"


def _pixels(kernel: Array) -> Array:
    """Zero is mid-grey, and the largest value of each filter is black or white."""
    kernel = np.nan_to_num(kernel, posinf=0, neginf=0)
    levels = 127.5 + 127.5 * (kernel / (np.abs(kernel).max() or 1))
    return np.broadcast_to(levels.transpose(1, 2, 0), (*kernel.shape[1:], 3)).round().astype(np.uint8)


def _png(pixels: Array) -> str:
    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    data = b"\x89PNG\r\n\x1a\n"
    for kind, body in ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
        data += struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return base64.b64encode(data).decode()
