"""What either way of timing a model gives, and the repetition that both share."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nnconvert._model.graph import Graph
from nnconvert._model.tensor import Shape
from nnconvert._progress import Progress

WARM_UP_RUNS = 2
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 5, 50, 3.0


class Measurement(NamedTuple):
    """Median seconds. The layers are in running order."""

    engine: str
    device: str
    input_shapes: list[Shape]
    runs: int
    forward: float
    backward: float | None
    types: dict[str, str]
    layer_forward: dict[str, float]
    layer_backward: dict[str, float]
    multiply_adds: dict[str, int]
    notes: list[str]


def repeat(runs: int | None, progress: Progress | None) -> Iterator[int]:
    """The warm-up, then `runs` turns; by default as many as fit a few seconds."""
    yield from range(-WARM_UP_RUNS, 0)
    deadline = time.monotonic() + _SECONDS
    for turn in range(runs or _MOST_RUNS):
        if runs is None and turn >= _FEWEST_RUNS and time.monotonic() > deadline:
            return
        yield turn
        if progress:
            progress(turn + 1, runs or _MOST_RUNS)


def medians(turns: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """By name, over all turns but the warm-up."""
    timed = turns[WARM_UP_RUNS:]
    return {name: statistics.median(turn.get(name, 0) for turn in timed) for name in timed[-1]}


def graph_multiply_adds(graph: Graph) -> dict[str, int]:
    counts: dict[str, int] = {}
    for layer in graph.layers:
        counts[layer.name] = counts.get(layer.name, 0) + layer.multiply_adds
    return counts
