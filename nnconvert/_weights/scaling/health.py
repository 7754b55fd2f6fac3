"""The rules that tell an unhealthy tensor. docs/scaling.md gives the evidence for their limits."""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nnconvert._weights.scaling.roles import MeasuredWeight
from nnconvert._wording import listing, plural

FLOAT16_LARGEST = 65504.0


class Range(NamedTuple):
    low: float
    high: float

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high


_AGAINST_PEERS = Range(1 / 15, 15)
_AGAINST_MODEL = Range(1 / 50, 20)
# A layer with many more inputs than the others starts out so much smaller that only its K stands far out.
_AGAINST_MODEL_BY_K, _LEAST_RATIO_BY_K = Range(0, 50), 3
_AGAINST_KAIMING = Range(0.01, 100)
_AGAINST_GAINS = Range(1 / 50, 50)
_EMBEDDING_RMS = Range(0.001, 100)
_MOST_DEAD_ROWS = 0.5
# A model counts as pruned when this share of its matrices, and two at least, have that share of exact zeros.
_PRUNED_MATRICES, _PRUNED_ZEROS = 1 / 3, 0.1


@dataclass(frozen=True)
class Finding:
    tensor: str
    severity: Literal["error", "warning"]
    kind: str
    message: str


class Health(NamedTuple):
    findings: list[Finding]
    notes: list[str]


def examine(weights: list[MeasuredWeight]) -> Health:
    """Errors come first; otherwise findings are in the order of the tensors."""
    model = _Model(weights)
    findings: list[Finding] = []
    zero_at_start, pruned = [], []
    for weight in weights:
        findings += _bad_values(weight)
        if weight.role not in ("matrix", "adapter", "embedding", "gain"):
            continue
        if weight.is_zero:
            if model.starts_at_zero(weight):
                zero_at_start.append(weight.name)
            else:
                message = f"all {weight.statistics.count:,} values are zero, so the layer ignores its input"
                findings.append(Finding(weight.name, "warning", "zero", message))
        elif problem := model.scale_problem(weight):
            findings.append(Finding(weight.name, "warning", "scale", problem))
        elif problem := _dead_rows(weight):
            if model.is_pruned:
                pruned.append(weight.name)
            else:
                findings.append(Finding(weight.name, "warning", "dead", problem))
    excused = {"all zero, as is usual before training": zero_at_start, "mostly dead, as pruning leaves them": pruned}
    notes = [f"{why}: {listing(names, 3)}" for why, names in excused.items() if names]
    return Health(sorted(findings, key=lambda finding: finding.severity), notes)


def _bad_values(weight: MeasuredWeight) -> Iterator[Finding]:
    found, name = weight.statistics, weight.name
    if found.nan:
        yield Finding(name, "error", "nan", f"NaN in {found.nan:,} of {plural(found.count, 'value')}")
    if weight.role == "mask":
        return
    if found.inf:
        yield Finding(name, "error", "inf", f"infinity in {found.inf:,} of {plural(found.count, 'value')}")
    if weight.role == "variance" and found.min < 0:
        yield Finding(name, "error", "negative_variance", f"a negative variance, {found.min:.3g}, whose root is NaN")
    if found.peak > FLOAT16_LARGEST:
        message = f"reaches {found.peak:.3g}, and float16 holds at most {FLOAT16_LARGEST:,.0f}"
        yield Finding(name, "warning", "float16_overflow", message)


def _dead_rows(weight: MeasuredWeight) -> str | None:
    dead = weight.statistics.dead_rows
    if weight.role == "matrix" and dead and dead > _MOST_DEAD_ROWS * (rows := weight.tensor.shape[0]):
        return f"{dead:,} of {rows:,} output channels are dead: below a thousandth of the layer's scale"
    return None


class LeaveOneOutMedian:
    """Values among which each member is compared with the median of the others."""

    def __init__(self, values: Iterable[float]) -> None:
        self._values = sorted(values)
        self.others = len(self._values) - 1

    def ratio(self, value: float, least_others: int = 2) -> float:
        """Of two middle values the nearer one counts, so that one outlier among three cannot accuse the other two."""
        if self.others < least_others:
            return 1.0
        # The middle of the others lies one place further on where `value` itself comes before it.
        places = (self.others - 1) // 2, self.others // 2
        low, high = (self._values[place + 1 if value <= self._values[place] else place] for place in places)
        nearer = min(max(value, low), high)
        return max(value / nearer, sys.float_info.min)


class _Model:
    """What is usual in this model."""

    def __init__(self, weights: list[MeasuredWeight]) -> None:
        live = [weight for weight in weights if 0 < weight.scale < math.inf]
        matrices = [weight for weight in live if weight.role == "matrix"]
        peers: dict[Hashable, list[float]] = defaultdict(list)
        for weight in live:
            peers[weight.family].append(weight.scale)
        self._peers = {key: LeaveOneOutMedian(scales) for key, scales in peers.items()}
        self._scales = LeaveOneOutMedian(weight.scale for weight in matrices)
        self._kaimings = LeaveOneOutMedian(weight.kaiming for weight in matrices)
        self._gains = LeaveOneOutMedian(weight.scale for weight in live if weight.role == "gain")

        every_matrix = [weight for weight in weights if weight.role == "matrix"]
        self._last_matrix = every_matrix[-1].name if every_matrix else None
        self._zero_matrices = sum(weight.is_zero for weight in every_matrix)
        gains = [weight.statistics for weight in weights if weight.role == "gain"]
        self._is_untrained = bool(gains) and all(gain.min == gain.max for gain in gains)
        sparse = sum(weight.statistics.zeros > _PRUNED_ZEROS * weight.statistics.count for weight in matrices)
        self.is_pruned = sparse >= max(2, _PRUNED_MATRICES * len(matrices))

    def starts_at_zero(self, weight: MeasuredWeight) -> bool:
        """LoRA's B; and before training a gain, a head along with its bias, or several matrices at once."""
        if weight.role == "gain":
            return self._is_untrained
        if weight.family in self._peers:  # the same layer of another block is not zero
            return False
        is_head = weight.name == self._last_matrix or "head" in weight.name
        has_zero_bias = weight.bias is not None and weight.bias.zeros == weight.bias.count
        is_on_purpose = (is_head and has_zero_bias) or self._zero_matrices > 1
        return weight.role == "adapter" or (self._is_untrained and is_on_purpose)

    def scale_problem(self, weight: MeasuredWeight) -> str | None:
        scale = weight.scale
        if not 0 < scale < math.inf:
            return None
        for ratio, allowed, against in self._comparisons(weight):
            if not allowed.holds(ratio):
                return f"{times_text(ratio)} than {against} (rms {scale:.3g} against {scale / ratio:.3g})"
        return None

    def _comparisons(self, weight: MeasuredWeight) -> Iterator[tuple[float, Range, str]]:
        if weight.role == "gain":
            yield self._gains.ratio(weight.scale), _AGAINST_GAINS, "this model's typical norm gain"
        elif weight.role == "embedding":
            yield weight.scale, _EMBEDDING_RMS, "a fresh embedding"
        else:
            peers = self._peers[weight.family]
            yield peers.ratio(weight.scale), _AGAINST_PEERS, f"the same layer in {peers.others:,} other blocks"
        if weight.role != "matrix":
            return
        if not _AGAINST_MODEL.holds(self._kaimings.ratio(weight.kaiming)):
            yield self._scales.ratio(weight.scale), _AGAINST_MODEL, "this model's typical layer"
        by_k = self._kaimings.ratio(weight.kaiming, least_others=1)
        is_the_odd_one = weight.kaiming > math.sqrt(by_k)  # it is further from Kaiming's than the others are
        if is_the_odd_one and self._scales.ratio(weight.scale, least_others=1) > _LEAST_RATIO_BY_K:
            yield by_k, _AGAINST_MODEL_BY_K, "is typical in this model for its number of inputs"
        yield weight.kaiming, _AGAINST_KAIMING, "Kaiming's initialisation of such a layer"


def times_text(ratio: float) -> str:
    """0.00102 as 'about 980x smaller'."""
    factor = float(f"{max(ratio, 1 / ratio):.2g}")
    return f"about {factor:,g}x {'larger' if ratio > 1 else 'smaller'}"
