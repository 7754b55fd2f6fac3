"""A model's inputs, as they were typed, found or guessed."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from nnconvert._errors import UsageError
from nnconvert._model.dtype import BY_NAME, DType
from nnconvert._model.tensor import Shape
from nnconvert._wording import suggestion

BATCH = "batch"
# Which axes may take other sizes: all that the model allows, the first, none, or those listed.
Dynamic = Literal["auto", "batch", "none"] | tuple[int, ...]
# For each input its sizes, or the text of --input-shape.
TypedShapes = Sequence[Sequence[int] | str]
# Names or positions of outputs.
TypedNames = str | int | Sequence[str | int]

_DTYPE_NAMES = {"float": "float32", "f32": "float32", "fp32": "float32", "long": "int64", "int": "int32"}
_DTYPE_NAMES |= {"half": "float16", "f16": "float16", "fp16": "float16", "double": "float64", "i64": "int64"}


class InputSpec(NamedTuple):
    """An example input. None leaves its name or dtype to the model."""

    name: str | None
    shape: Shape
    dtype: DType | None = None
    dynamic: tuple[int, ...] = ()  # the axes that may take other sizes
    index_range: tuple[int, int] | None = None  # the lowest and highest of whole numbers that were recorded for it


class InputHint(NamedTuple):
    """What speaks for an input: whole examples, or only a height and width, or a length.

    An example with a name gives only the width of an input that is named like it.
    """

    evidence: str  # follows "from" in a note
    inputs: tuple[InputSpec, ...] = ()
    size: Shape = ()


def parse_inputs(shapes: TypedShapes | None) -> list[InputSpec] | None:
    if not shapes:
        return None
    if isinstance(shapes, str) or not all(isinstance(shape, Sequence) for shape in shapes):
        raise UsageError(
            f"an input shape is a list of sizes, and each input has one: [[1, 3, 224, 224]], not {shapes!r}."
        )
    specs = [_parse_input(shape) if isinstance(shape, str) else InputSpec(None, tuple(shape)) for shape in shapes]
    if not all(hasattr(size, "__index__") for spec in specs for size in spec.shape):
        raise UsageError(f"an input shape has whole numbers, not {shapes!r}. A real size stays dynamic where it can.")
    names = [spec.name for spec in specs if spec.name]
    if len(set(names)) < len(names):
        raise UsageError("--input-shape gives two inputs one name. Name each once.")
    return specs


def parse_sizes(text: str, option: str) -> tuple[int, ...]:
    """3,3 or 3x3 or (3, 3)."""
    parts = re.split(r"\s*[,xX\u00d7;]\s*|\s+", text.strip(" ()[]").removesuffix(","))
    if not all(re.fullmatch(r"-?[0-9]{1,18}", part) for part in parts):
        raise UsageError(f"{option} takes whole numbers, such as 3,3 or 3x3, not {text!r}.")
    return tuple(map(int, parts))


def parse_dynamic(given: str | Sequence[int] | None) -> Dynamic | None:
    if not isinstance(given, str):
        return None if given is None else tuple(given)
    for word in ("auto", "batch", "none"):
        if given.strip().lower() == word:
            return word
    try:
        return parse_sizes(given, "--dynamic")
    except UsageError:
        raise UsageError(f"--dynamic takes auto, batch, none, or axes such as 0,2,3, not {given!r}.") from None


def parse_names(given: TypedNames) -> list[str]:
    return [str(name).strip() for name in ([given] if isinstance(given, str | int) else given)]


def in_order_of(names: Sequence[str], inputs: Sequence[InputSpec]) -> list[InputSpec]:
    """One that bears the name of a model's input is for that input. The others fill the places left, in order."""
    named = {spec.name: spec for spec in inputs if spec.name in names}
    others = iter([spec for spec in inputs if spec.name not in named])
    return [named.get(name) or next(others) for name in names] if len(inputs) == len(names) else list(inputs)


def shapes_in(inputs: Sequence[InputSpec] | None) -> list[Shape] | None:
    return [spec.shape for spec in inputs] if inputs else None


def _parse_input(text: str) -> InputSpec:
    """[NAME=]SIZES[:DTYPE]. A scalar has empty brackets for its sizes."""
    name, _, rest = text.rpartition("=")
    sizes, _, dtype = rest.partition(":")
    shape = () if sizes.strip() in ("()", "[]") else parse_sizes(sizes, "--input-shape")
    return InputSpec(name.strip() or None, shape, _parse_dtype(dtype) if dtype.strip() else None)


def _parse_dtype(text: str) -> DType:
    name = text.strip().lower().removeprefix("torch.")
    dtype = BY_NAME.get(_DTYPE_NAMES.get(name, name))
    if dtype is None or dtype.onnx is None:
        raise UsageError(
            f"--input-shape ends in a dtype such as float32, int64 or bool, not {text!r}.{suggestion(name, BY_NAME)}"
        )
    return dtype
