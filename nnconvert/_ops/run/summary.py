"""What each output looked like over a whole run."""

import math
from dataclasses import dataclass

import numpy as np

from nnconvert._model.brief import brief
from nnconvert._ops.run.sample_axis import Output

_SAMPLES_SHOWN = 10


@brief
@dataclass(frozen=True)
class OutputSummary:
    """`min`, `mean` and `max` are of the finite values."""

    name: str
    dtype: str
    shape: list[int | None]  # of all samples together; None where it differs between them
    min: float
    mean: float
    max: float
    not_finite: int
    largest_at: list[int]  # where each sample's output is one row, as class scores are: for the first few samples


class Tally:
    def __init__(self, name: str, first: Output) -> None:
        self._name, self._dtype = name, first.values.dtype.name
        self._shape: list[int | None] = [0 if n == first.axis else size for n, size in enumerate(first.values.shape)]
        self._low, self._high, self._sum = math.inf, -math.inf, 0.0
        self._finite = self._not_finite = 0
        self._largest_at: list[int] = []

    def add(self, output: Output) -> None:
        values = output.values
        for axis, (known, size) in enumerate(zip(self._shape, values.shape, strict=False)):
            if axis == output.axis:
                self._shape[axis] = (known or 0) + size
            elif known != size:
                self._shape[axis] = None
        finite = values[np.isfinite(values)].real.astype(np.float64)
        self._low, self._high = finite.min(initial=self._low), finite.max(initial=self._high)
        self._sum += finite.sum()
        self._finite += finite.size
        self._not_finite += values.size - finite.size
        if values.ndim == 2 and output.axis == 0 and values.shape[1] > 1:
            self._largest_at += values[: _SAMPLES_SHOWN - len(self._largest_at)].argmax(1).tolist()

    def summary(self) -> OutputSummary:
        low, mean, high = (self._low, self._sum / self._finite, self._high) if self._finite else [math.nan] * 3
        return OutputSummary(
            self._name,
            self._dtype,
            self._shape,
            float(low),
            float(mean),
            float(high),
            self._not_finite,
            self._largest_at,
        )
