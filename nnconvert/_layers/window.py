"""Output size and padding of a sliding window, as each framework computes them."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from nnconvert._errors import UsageError

Op = Literal["conv", "maxpool", "avgpool", "deconv"]
Convention = Literal["torch", "onnx", "tensorflow", "caffe", "bigdl", "bigdl-dnn", "torch7", "cudnn"]
Same = Literal["same", "same_lower"]
Pads = tuple[int, int]


class WindowError(UsageError):
    """The framework rejects this window. `axis` is set where only the input's size on that axis is at fault."""

    def __init__(self, problem: str, axis: int | None = None) -> None:
        super().__init__(problem)
        self.axis = axis


class Axis(NamedTuple):
    """A window along one axis. 'Valid' padding is (0, 0)."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    padding: Pads | Same = (0, 0)
    output_padding: int = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def stated_pads(self) -> Pads:
        return (0, 0) if isinstance(self.padding, str) else self.padding


class Slide(NamedTuple):
    """A convolution, pooling or transposed convolution, with its spatial axes in the order [D,] H, W."""

    op: Op
    axes: tuple[Axis, ...]
    ceil: bool = False
    sets_output_padding: bool = False  # Keras tells an output padding of 0 from none

    @property
    def is_pooling(self) -> bool:
        return self.op in ("maxpool", "avgpool")

    @property
    def is_padded(self) -> bool:
        return any(any(axis.stated_pads) for axis in self.axes)


class Placement(NamedTuple):
    """`pads` are those that the framework states; `exact_pads` give `output` under the plain floor rule.

    They differ only after the input: more where ceil mode overhangs, less (even below 0) where a window is dropped.
    For a transposed convolution both are what is cropped, and below 0 where the output is lengthened.
    """

    output: tuple[int, ...]
    pads: tuple[Pads, ...]
    exact_pads: tuple[Pads, ...]


# Whether a last window that would start past the input is left out.
_DROPS_LAST_WINDOW: dict[Convention, Callable[[Slide], bool]] = {
    "torch": lambda slide: slide.ceil,
    "onnx": lambda slide: slide.ceil,
    "tensorflow": lambda slide: False,
    "caffe": lambda slide: slide.is_pooling and slide.is_padded,
    "bigdl": lambda slide: slide.is_padded,
    "bigdl-dnn": lambda slide: slide.is_padded or any(axis.kernel == 1 for axis in slide.axes),
    "torch7": lambda slide: slide.is_pooling and slide.is_padded,
    "cudnn": lambda slide: False,
}


def place(slide: Slide, sizes: Sequence[int], convention: Convention = "torch") -> Placement:
    """Where the windows fall on an input of `sizes`. Raises WindowError for what the framework rejects."""
    _check_options(slide, convention)
    rule = _place_transposed if slide.op == "deconv" else _place_axis
    placed = [rule(slide, axis, size, convention) for axis, size in zip(slide.axes, sizes, strict=True)]
    for index, (axis, size, (output, _, _)) in enumerate(zip(slide.axes, sizes, placed, strict=True)):
        if problem := _size_problem(slide, axis, size, output, convention):
            raise WindowError(problem, index)
    return Placement(*zip(*placed, strict=True))


def rounds_up(slide: Slide, convention: Convention) -> bool:
    return slide.ceil or (convention == "caffe" and slide.is_pooling)


def drops_last_window(slide: Slide, convention: Convention) -> bool:
    return _DROPS_LAST_WINDOW[convention](slide)


def same_pads(axis: Axis, size: int) -> Pads:
    """The least padding that gives ceil(size / stride) outputs. Its odd element goes last, or first for same_lower."""
    total = max(0, (_ceil_div(size, axis.stride) - 1) * axis.stride + axis.span - size)
    return _split(total, axis)


def transposed_pads(slide: Slide, axis: Axis, convention: Convention) -> Pads:
    """What a transposed convolution crops from its full output. It does not depend on the input's size."""
    overlap = axis.span + axis.output_padding - axis.stride
    if convention == "tensorflow" and not slide.sets_output_padding and overlap < 0:
        return 0, overlap
    if not isinstance(axis.padding, str):
        return axis.padding
    if convention == "tensorflow" and slide.sets_output_padding:
        return axis.span // 2, axis.span // 2
    return _split(max(overlap, 0), axis)


def _check_options(slide: Slide, convention: Convention) -> None:
    """Raises WindowError for options that the framework rejects at every input size."""
    for axis in slide.axes:
        if min(axis.kernel, axis.stride, axis.dilation) < 1:
            raise WindowError("kernel, stride and dilation must be at least 1")
        if min(*axis.stated_pads, axis.output_padding) < 0:
            raise WindowError("padding cannot be negative")
        if problem := _padding_problem(slide, axis, convention) or _output_padding_problem(axis, convention):
            raise WindowError(problem)


def _place_axis(slide: Slide, axis: Axis, size: int, convention: Convention) -> tuple[int, Pads, Pads]:
    if isinstance(axis.padding, str):
        pads = same_pads(axis, size)
        return _ceil_div(size, axis.stride), pads, pads
    before, after = axis.padding
    room = size + before + after - axis.span
    output = _count_windows(slide, room, axis.stride, convention)
    if drops_last_window(slide, convention) and (output - 1) * axis.stride >= size + before:
        output -= 1
    reach = (output - 1) * axis.stride + axis.span - size - before
    exact = (before, after if output == room // axis.stride + 1 else reach)
    if convention == "bigdl-dnn":
        after = max(after, reach - axis.span + axis.kernel)
    return output, (before, after), exact


def _count_windows(slide: Slide, room: int, stride: int, convention: Convention) -> int:
    """The frameworks written with C's division round toward zero, which shows when the kernel does not fit."""
    if rounds_up(slide, convention):
        return _ceil_div(room, stride) + 1
    if convention == "tensorflow":
        return _truncating_div(room + stride, stride)
    if convention in ("onnx", "caffe"):
        return _truncating_div(room, stride) + 1
    return room // stride + 1


def _place_transposed(slide: Slide, axis: Axis, size: int, convention: Convention) -> tuple[int, Pads, Pads]:
    full = (size - 1) * axis.stride + axis.span + axis.output_padding
    pads = transposed_pads(slide, axis, convention)
    return full - sum(pads), pads, pads


def _padding_problem(slide: Slide, axis: Axis, convention: Convention) -> str | None:
    if isinstance(axis.padding, str):
        return _same_problem(slide, axis, convention)
    pad = max(axis.padding)
    if slide.is_pooling and convention in ("torch", "torch7") and pad > axis.kernel // 2:
        return f"a pooling's padding ({pad}) may be at most half its kernel ({axis.kernel})"
    if slide.is_pooling and convention in ("onnx", "tensorflow", "caffe") and pad >= axis.kernel:
        return f"a pooling's padding ({pad}) must be smaller than its kernel ({axis.kernel})"
    return None


def _same_problem(slide: Slide, axis: Axis, convention: Convention) -> str | None:
    if axis.padding == "same_lower" and convention != "onnx":
        return "only ONNX has 'same_lower' padding"
    if convention == "caffe":
        return "there is no 'same' padding"
    if convention == "torch" and slide.op != "conv":
        return "only a convolution takes 'same' padding"
    if convention == "torch" and axis.stride > 1:
        return f"'same' padding needs a stride of 1, not {axis.stride}"
    return None


def _output_padding_problem(axis: Axis, convention: Convention) -> str | None:
    if convention == "caffe" and axis.output_padding:
        return "there is no output padding"
    counts_dilation = convention in ("torch", "onnx", "torch7") and axis.dilation > axis.stride
    name, bound = ("dilation", axis.dilation) if counts_dilation else ("stride", axis.stride)
    if axis.output_padding >= bound:
        return f"the output padding ({axis.output_padding}) must be smaller than the {name} ({bound})"
    return None


def _size_problem(slide: Slide, axis: Axis, size: int, output: int, convention: Convention) -> str | None:
    if slide.op == "deconv":
        return f"the padding crops the output to {output} cells" if output < 1 else None
    if isinstance(axis.padding, str):
        return None
    if convention == "torch" and slide.op == "avgpool" and len(slide.axes) == 3 and size < axis.kernel:
        return f"3-D average pooling needs an input ({size}) as large as its kernel ({axis.kernel}), padded or not"
    padded = size + sum(axis.padding)
    may_be_empty = convention == "tensorflow" or (convention == "onnx" and slide.is_pooling)
    must_fit = convention == "onnx" and slide.op == "conv"
    if output < (0 if may_be_empty else 1) or (must_fit and padded < axis.span):
        return f"the window spans {axis.span} cells, but the {'padded ' if padded > size else ''}input has {padded}"
    return None


def _split(total: int, axis: Axis) -> Pads:
    half = total // 2
    return (total - half, half) if axis.padding == "same_lower" else (half, total - half)


def _ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _truncating_div(number: int, divisor: int) -> int:
    return number // divisor if number >= 0 else _ceil_div(number, divisor)
