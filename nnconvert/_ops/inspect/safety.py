"""The verdict on what loading a file with its own framework would run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from nnconvert._errors import MismatchError, NnconvertError
from nnconvert._formats.open import Model
from nnconvert._formats.safety import named_risks, unreadable_risks
from nnconvert._model.address import as_path, source_of
from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.risks import Risk
from nnconvert._wording import listing

_MOST_REASONS = 100


@brief
@dataclass(frozen=True)
class Safety:
    verdict: Literal["safe", "unknown", "dangerous"]
    reasons: list[str]  # the dangerous ones first; none for a safe file


def checkpoint_risks(checkpoint: Checkpoint) -> list[Risk]:
    """Of the whole file, whichever weights were taken from it; and of a folder, those of every file."""
    return list(named_risks(source_of(checkpoint.path), checkpoint.contents))


def judge(risks: Iterable[Risk]) -> Safety:
    worst_first = sorted(dict.fromkeys(risks), key=lambda risk: risk.verdict != "dangerous")
    reasons = [risk.reason for risk in worst_first]
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS:,} more"]
    return Safety(worst_first[0].verdict if worst_first else "safe", reasons)


@contextmanager
def warning_of_danger(model: Model) -> Iterator[None]:
    """Adds to an error in opening `model` what a loader would have run before it met the same problem."""
    try:
        yield
    except NnconvertError as error:
        if not isinstance(model, Checkpoint):
            safety = judge(unreadable_risks(source_of(as_path(model)), error))
            if safety.verdict == "dangerous":
                error.args = (f"{error.args[0]}\nIt is dangerous to load: {safety.reasons[0]}.",)
        raise


def require_safe(safety: Safety) -> None:
    if safety.verdict != "safe":
        raise MismatchError(f"the safety verdict is {safety.verdict}: {listing(safety.reasons, 1)}.")
