"""A classifier's likeliest classes for each sample."""

import re
from dataclasses import dataclass

import numpy as np

from nnconvert._errors import UsageError
from nnconvert._forward.batches import Batch
from nnconvert._model.arrays import Array
from nnconvert._ops.run.labels import Labels
from nnconvert._ops.run.sample_axis import Output
from nnconvert._wording import plural, shape_text

_FEATURES = re.compile("embed|hidden|pooler|feature", re.IGNORECASE)
_MOST_CLASSES = 5
_SUM_TOLERANCE = 1e-2  # of probabilities in half precision


@dataclass(frozen=True, slots=True)
class TopClass:
    index: int
    label: str | None
    score: float  # a probability


class Classes:
    """Gathers the top classes of a run, where labels or images suggest that its output is class scores."""

    def __init__(self, labels: Labels, notes: list[str], *, has_images: bool, may_classify: bool) -> None:
        self.top: list[list[TopClass]] = []
        self.origins: list[str] = []
        self._labels, self._notes = labels, notes
        self._is_likely = labels.has_classes and may_classify and (has_images or bool(labels.names))

    def add(self, batch: Batch, outputs: list[Output], output_names: list[str]) -> None:
        index = output_names.index("logits") if "logits" in output_names else 0
        if not self._labels.is_typed and (not self._is_likely or _FEATURES.search(output_names[index])):
            return
        if found := _top_classes(outputs[index], len(batch.blocks), self._labels, self._notes):
            self.top += found
            self.origins += [block.origin.removesuffix(",") for block in batch.blocks]


def _top_classes(output: Output, samples: int, labels: Labels, notes: list[str]) -> list[list[TopClass]]:
    """For each sample of a batch; nothing unless the output is one row of scores a sample."""
    values = output.values
    is_rows = output.axis == 0 and len(values) == samples and sum(size > 1 for size in values.shape[1:]) == 1
    if not is_rows or values.dtype.kind != "f" or 0 in values.shape:
        if labels.is_typed:
            raise UsageError(f"--labels needs one row of scores a sample, two or more, not {shape_text(values.shape)}.")
        return []
    rows = values.reshape(samples, -1).astype(np.float64)
    names = _fitting(labels, rows.shape[1], notes)
    scores = _probabilities(rows, labels.is_multi_label)
    best = np.argsort(-rows, axis=1, kind="stable")[:, :_MOST_CLASSES].tolist()
    return [
        [TopClass(index, names[index] if names else None, float(row[index])) for index in indices]
        for row, indices in zip(scores, best, strict=True)
    ]


def _fitting(labels: Labels, classes: int, notes: list[str]) -> list[str]:
    count = len(labels.names)
    if count in (0, classes):
        return labels.names
    problem = f"{plural(count, 'label')}, and the model gives {plural(classes, 'score')}"
    if not labels.is_typed:
        notes.append(f"config.json has {problem}, so its labels were not used")
        return []
    advice = "Give one label a line, in the order of the classes."
    if 0 < count - classes <= 2:
        advice = f"If it starts with a heading or a background class ({labels.names[0][:40]!r}), remove that."
    raise UsageError(f"--labels gives {problem}. {advice}")


def _probabilities(rows: Array, is_multi_label: bool) -> Array:
    """A row that sums to 1 is taken as it is."""
    with np.errstate(all="ignore"):
        if is_multi_label:
            return np.asarray(1 / (1 + np.exp(-rows)))
        raised = np.exp(rows - rows.max(axis=1, keepdims=True))
        is_finished = (rows.min(axis=1) >= 0) & (np.abs(rows.sum(axis=1) - 1) < _SUM_TOLERANCE)
        return np.where(is_finished[:, None], rows, raised / raised.sum(axis=1, keepdims=True))
