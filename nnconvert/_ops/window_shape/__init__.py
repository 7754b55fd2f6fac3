"""The output size and padding of one convolution or pooling layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from nnconvert._errors import UsageError
from nnconvert._layers.window import Axis, Convention, Op, Pads, Same, Slide
from nnconvert._layers.window_advice import formula
from nnconvert._model.brief import brief
from nnconvert._model.tensor import Shape
from nnconvert._ops.window_shape.answers import (
    USUAL_SIZE,
    WindowAnswer,
    answer_for,
    disagreements,
    padding_tip,
    rejection,
    surprises,
    unread_note,
)
from nnconvert._wording import suggestion

Sizes = int | Sequence[int]
Choice = TypeVar("Choice", bound=str)

_LARGEST_KERNEL = 1_000_000


def choose(option: str, typed: str, choices: Sequence[Choice]) -> Choice:
    for choice in choices:
        if typed.strip().lower() == choice:
            return choice
    raise UsageError(f"--{option} takes {', '.join(choices)}, not {typed!r}.{suggestion(typed, choices)}")


def parse_layer(
    op: Op,
    kernel: Sizes,
    input: Sizes | None,
    stride: Sizes,
    dilation: Sizes,
    padding: Sizes | str,
    ceil: bool,
    output_padding: Sizes | None,
) -> tuple[Slide, Shape | None]:
    if output_padding is not None and op != "deconv":
        raise UsageError("--output-padding belongs to a transposed convolution. Add --op deconv.")
    same: Same | None = None
    if isinstance(padding, str):
        word = choose("padding", padding.replace("-", "_"), ("valid", "same", "same_upper", "same_lower"))
        same = None if word == "valid" else "same_lower" if word == "same_lower" else "same"
        padding = 0
    positive = {"input": 1 if input is None else input, "kernel": kernel, "stride": stride, "dilation": dilation}
    lists = _for_each_axis(positive | {"padding": padding, "output-padding": output_padding or 0})
    for option, numbers in lists.items():
        least = 1 if option in positive else 0
        if min(numbers) < least:
            raise UsageError(f"--{option} must be at least {least}, not {min(numbers)}.")
    if max(lists["kernel"]) > _LARGEST_KERNEL:
        raise UsageError(f"--kernel must be at most {_LARGEST_KERNEL:,}.")
    sizes = lists.pop("input")
    axes = tuple(Axis(k, s, d, same or (p, p), q) for k, s, d, p, q in zip(*lists.values(), strict=True))
    return Slide(op, axes, ceil, output_padding is not None), None if input is None else sizes


def _for_each_axis(options: dict[str, Sizes]) -> dict[str, Shape]:
    lists = {option: tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) for option, sizes in options.items()}
    longest = max(lists, key=lambda option: len(lists[option]))
    rank = len(lists[longest])
    if rank > 3:
        raise UsageError(
            f"--{longest} has {rank} numbers, but a layer has one to three spatial axes.\n"
            "Give only those, as in --input 224,224; the others go in --channels and --batch."
        )
    for option, numbers in lists.items():
        if len(numbers) not in (1, rank):
            raise UsageError(
                f"--{longest} has {rank} numbers and --{option} has {len(numbers)}. "
                "Give one for each spatial axis, or one for all."
            )
    return {option: numbers * (rank // len(numbers)) for option, numbers in lists.items()}


def other_axes(channels: int | None, batch: int | None, layout: str) -> tuple[Shape, Shape]:
    """The axes before and after the spatial ones."""
    layout = choose("layout", layout, ("nchw", "nhwc"))
    if channels is None:
        if batch is not None or layout != "nchw":
            raise UsageError("the full shape needs the output's channels. Add --channels.")
        return (), ()
    leading = () if batch is None else (batch,)
    if min((channels, *leading)) < 1:
        raise UsageError("--channels and --batch must be at least 1.")
    return ((*leading, channels), ()) if layout == "nchw" else (leading, (channels,))


_Item = TypeVar("_Item")

CONVENTIONS: tuple[Convention, ...] = ("torch", "onnx", "tensorflow", "caffe", "bigdl", "bigdl-dnn")
_COMMON_SIZES = (7, 14, 28, 32, 56, 64, 112, 128, 224, 256, 299, 512)
_POOLS_BY_ITS_KERNEL = ("torch", "tensorflow", "all")


@brief
@dataclass(frozen=True)
class WindowShape:
    """Tuples hold one item for each spatial axis. `output`, `pads` and `shape` are None unless there is one answer."""

    convention: str
    op: str
    kernel: Shape
    stride: Shape
    dilation: Shape
    formula: tuple[str, ...] | None
    output: Shape | None
    pads: tuple[Pads, ...] | None
    shape: Shape | None
    answers: list[WindowAnswer]  # for each size and each convention that was asked about
    notes: list[str]


def window_shape(
    *,
    kernel: Sizes,
    input: Sizes | None = None,
    stride: Sizes | None = None,
    dilation: Sizes = 1,
    padding: Sizes | str = 0,
    ceil: bool = False,
    output_padding: Sizes | None = None,
    op: Op = "conv",
    convention: Convention | Literal["all"] = "torch",
    channels: int | None = None,
    batch: int | None = None,
    layout: Literal["nchw", "nhwc"] = "nchw",
) -> WindowShape:
    """Works out one layer's output size and padding, or with no `input` those for a range of common sizes.

    Sizes run [D,] H, W, and a single number serves every axis. `padding` may also be 'same', 'same_lower' or 'valid'.
    `op` is conv, maxpool, avgpool or deconv; `convention` is torch, onnx, tensorflow, caffe, bigdl, bigdl-dnn or all.
    `stride` defaults as in that framework. `channels` (the output's), `batch` and `layout` give the full shape.
    What the framework rejects raises UsageError.
    """
    kind: Op = choose("op", op, get_args(Op))
    convention = choose("convention", convention, (*CONVENTIONS, "all"))
    if stride is None:
        stride = kernel if kind in ("maxpool", "avgpool") and convention in _POOLS_BY_ITS_KERNEL else 1
    slide, sizes = parse_layer(kind, kernel, input, stride, dilation, padding, ceil, output_padding)
    before, after = other_axes(channels, batch, layout)

    inputs = [sizes] if sizes else [(size,) * len(slide.axes) for size in _common_sizes(slide)]
    asked = [name for name in CONVENTIONS if convention in (name, "all")]
    everyone = [answer_for(slide, size, name, before, after) for size in inputs for name in CONVENTIONS]
    answers = [answer for answer in everyone if answer.convention in asked]
    accepted = [answer for answer in answers if not answer.error]
    if not accepted:
        raise rejection(answers, everyone)

    notes = surprises(slide, accepted)
    if convention != "all":
        notes += unread_note(answers[0]) if sizes else []
        notes += padding_tip(slide, accepted) + disagreements(answers, everyone)
    if (before or after) and len(slide.axes) == 1:
        notes.append("This is a layer with one spatial axis. For an image give two sizes, as in --kernel 3,3.")
    return WindowShape(
        convention,
        kind,
        kernel=tuple(axis.kernel for axis in slide.axes),
        stride=tuple(axis.stride for axis in slide.axes),
        dilation=tuple(axis.dilation for axis in slide.axes),
        formula=None if convention == "all" else tuple(formula(slide, axis, asked[0]) for axis in slide.axes),
        output=_agreed([answer.output for answer in accepted]) if sizes else None,
        pads=_agreed([answer.pads for answer in accepted]) if sizes else None,
        shape=_agreed([answer.shape for answer in accepted]) if sizes else None,
        answers=answers,
        notes=notes,
    )


def _common_sizes(slide: Slide) -> list[int]:
    """The usual ones, and some multiples of a window that is too long for those."""
    span = max(axis.span for axis in slide.axes)
    return sorted({*_COMMON_SIZES, *((span, 4 * span, 16 * span) if span > USUAL_SIZE else ())})


def _agreed(values: list[_Item]) -> _Item | None:
    return values[0] if len(set(values)) == 1 else None
