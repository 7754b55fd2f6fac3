"""The output size and padding of one convolution or pooling layer."""

from dataclasses import dataclass
from typing import TypeVar, get_args

from nnconvert._layers.window import Convention, Op, Pads, Slide
from nnconvert._layers.window_advice import formula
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
from nnconvert._ops.window_shape.options import Sizes, choose, other_axes, parse_layer

_Item = TypeVar("_Item")

CONVENTIONS: tuple[Convention, ...] = ("torch", "onnx", "tensorflow", "caffe", "bigdl", "bigdl-dnn")
_COMMON_SIZES = (7, 14, 28, 32, 56, 64, 112, 128, 224, 256, 299, 512)
_POOLS_BY_ITS_KERNEL = ("torch", "tensorflow", "all")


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
    op: str = "conv",
    convention: str = "torch",
    channels: int | None = None,
    batch: int | None = None,
    layout: str = "nchw",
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
