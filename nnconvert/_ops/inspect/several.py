"""Several checkpoints side by side: how far each was trained, and how well it did."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nnconvert._errors import NnconvertError, SeveralModelsError, UsageError
from nnconvert._formats.open import Model
from nnconvert._formats.safety import folder_risks, unreadable_risks
from nnconvert._model.address import as_path, source_of
from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.metadata import describe_metadata
from nnconvert._model.names import naturally_sorted
from nnconvert._model.risks import Risk, within
from nnconvert._model.tensor import find_ties
from nnconvert._ops.inspect import stored_bytes
from nnconvert._ops.inspect.counts import count_parameters
from nnconvert._ops.inspect.safety import Safety, checkpoint_risks, judge
from nnconvert._progress import Meter, Progress

Opener = Callable[..., Checkpoint]

# The likeliest name first.
_EPOCH_KEYS = ("epoch", "current_epoch", "cur_epoch", "ss_epoch", "start_epoch", "epochs")
_STEP_KEYS = ("global_step", "step", "steps", "ss_steps", "iter", "iter_num", "iteration", "num_updates", "updates")
_METRIC = re.compile(
    r"(?<![a-z])(loss|acc|accuracy|prec|precision|recall|score|metrics?|fitness|err|error|top|f1|auc|m?ap|m?iou|dice|"
    r"psnr|ssim|fid|bleu|rouge|wer|cer|ppl|perplexity|mse|rmse|mae|reward|best|val|valid|eval|test)(?![a-z])"
)
# Settings hold numbers such as `loss_weight`, and schedulers counters of their own.
_NOT_RESULTS = re.compile(r"arg|config|cfg|hparam|hyper|opt|sched|scaler|loops|history|setting|param")
_DEEPEST = 3
_MOST_METRICS = 50


@brief
@dataclass(frozen=True)
class FileSummary:
    file: Path
    safety: Safety
    format: str | None = None
    bytes: int | None = None
    key: str | None = None
    parameters: int | None = None
    epoch: float | None = None
    step: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None  # why the file, or else its parameters, could not be read


@brief
@dataclass(frozen=True)
class InspectionTable:
    files: list[FileSummary]
    safety: Safety  # of them all, with the other files of each folder


def tabulate(sources: Sequence[Model], open_file: Opener, progress: Progress | None) -> InspectionTable:
    """One row a model. A file that cannot be read gets a row too, so that it hides no other."""
    if not sources:
        raise UsageError("the list of files is empty. Name at least one.")
    rows, risks = [], []
    meter = Meter(progress, len(sources))
    for source in sources:
        for row, row_risks in _rows(source if isinstance(source, Checkpoint) else as_path(source), open_file, []):
            rows += [row] if row else []
            risks += row_risks
        meter.advance(1)
    return InspectionTable(rows, judge(risks))


def _rows(
    source: Path | Checkpoint, open_file: Opener, judged: list[Path]
) -> Iterator[tuple[FileSummary | None, list[Risk]]]:
    """Each row with its risks. What else a folder of models holds has risks and no row. `judged` gets the files."""
    path = source.path if isinstance(source, Checkpoint) else source
    judged.append(path)
    try:
        checkpoint, problem = (source, None) if isinstance(source, Checkpoint) else _open(path, open_file)
        risks = checkpoint_risks(checkpoint)
        row = _summary(checkpoint, judge(risks))
        row = replace(row, parameters=None, error=problem) if problem else row
        judged += checkpoint.contents.files
    except NnconvertError as error:
        if isinstance(error, SeveralModelsError) and error.file == path:
            by_name = {model.name: model for model in error.models}
            for name in naturally_sorted(by_name):
                yield from _rows(by_name[name], open_file, judged)
            yield None, list(within(str(path), folder_risks(source_of(path), judged)))
            return
        risks = list(unreadable_risks(source_of(path), error))
        row = FileSummary(path, judge(risks), error=error.args[0])
    yield row, list(within(str(path), risks))


def _open(path: Path, open_file: Opener) -> tuple[Checkpoint, str | None]:
    """Where no one set of weights can be taken, the file still has its size, its epoch and its verdict."""
    try:
        return open_file(path), None
    except UsageError as error:
        if isinstance(error, SeveralModelsError):
            raise
        return open_file(path, key=None, all_tensors=True, module=None, match=None), error.args[0]


def _summary(checkpoint: Checkpoint, safety: Safety) -> FileSummary:
    parameters = sum(count_parameters(checkpoint, find_ties(checkpoint.tensors)).parameters.values())
    numbers = dict(_numbers(describe_metadata(checkpoint), ()))
    epoch, step = (_first(numbers, keys) for keys in (_EPOCH_KEYS, _STEP_KEYS))
    metrics = [(_metric_name(path), value) for path, value in numbers.items() if _is_metric(path)]
    return FileSummary(
        checkpoint.path,
        safety,
        checkpoint.format,
        stored_bytes(checkpoint),
        checkpoint.key,
        parameters,
        epoch,
        step,
        dict(metrics[:_MOST_METRICS]),
    )


def _numbers(table: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    """Each number that may be a result, by its keys. A safetensors header holds them as text."""
    for key, value in table.items():
        if isinstance(value, dict) and len(path) < _DEEPEST and not _NOT_RESULTS.search(key.partition("{")[0].lower()):
            yield from _numbers(value, (*path, key))
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield (*path, key), value
        elif isinstance(value, str) and not path:
            with suppress(ValueError):
                number = float(value)
                yield (key,), int(number) if math.isfinite(number) and number.is_integer() else number


def _first(numbers: dict[tuple[str, ...], float], keys: Sequence[str]) -> float | None:
    found = [path for path in numbers if _leaf(path) in keys]
    return numbers[min(found, key=lambda path: (len(path), keys.index(_leaf(path))))] if found else None


def _leaf(path: tuple[str, ...]) -> str:
    return path[-1].rpartition(".")[2].lower()


def _is_metric(path: tuple[str, ...]) -> bool:
    if _leaf(path) in (*_EPOCH_KEYS, *_STEP_KEYS) or path[0].startswith(("ss_", "tokenizer.")):
        return False
    named = path[-1:] if path[0] == "callbacks" else path
    return any(_METRIC.search(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", key).lower()) for key in named)


def _metric_name(path: tuple[str, ...]) -> str:
    """Lightning keys a callback by all its settings, of which only the metric that it watches matters."""
    if path[0] == "callbacks" and len(path) > 2:
        watched = re.search(r"'monitor': '([^']+)'", path[1])
        return f"{watched[1]}.{path[-1]}" if watched else path[-1]
    return ".".join(path[1:] if path[0] == "metrics" and path[1:] else path)
