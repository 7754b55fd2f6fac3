"""A model's inputs, as they were typed, found or guessed."""

from collections.abc import Sequence
from typing import NamedTuple

from nnconvert._model.dtype import DType
from nnconvert._model.tensor import Shape


class InputSpec(NamedTuple):
    """An example input. None leaves its name or dtype to the model."""

    name: str | None
    shape: Shape
    dtype: DType | None = None
    dynamic: tuple[int, ...] = ()  # the axes that may take other sizes


class InputHint(NamedTuple):
    """What speaks for an input: whole examples, or only a height and width, or a length."""

    evidence: str  # follows "from" in a note
    inputs: tuple[InputSpec, ...] = ()
    size: Shape = ()


def unnamed(shapes: Sequence[Sequence[int]] | None) -> list[InputSpec] | None:
    return [InputSpec(None, tuple(shape)) for shape in shapes] if shapes else None


def shapes_in(inputs: Sequence[InputSpec] | None) -> list[Shape] | None:
    return [spec.shape for spec in inputs] if inputs else None
