"""The chart of each layer's scale, from the first layer to the last."""

import math
from collections.abc import Container
from typing import NamedTuple

from nnconvert._cli.page.charts import Axis
from nnconvert._weights.scaling.roles import MeasuredWeight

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
