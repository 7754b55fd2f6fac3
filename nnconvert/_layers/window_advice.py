"""What there is to say about one sliding window: its formula, the elements it skips, and each framework's catches."""

from collections.abc import Sequence

from nnconvert._layers.window import (
    Axis,
    Convention,
    Pads,
    Slide,
    drops_last_window,
    rounds_up,
    transposed_pads,
)
from nnconvert._model.tensor import Shape

_BIGDL = ("bigdl", "bigdl-dnn")


def missing_option(slide: Slide, convention: Convention) -> str | None:
    """An option that the framework's layer does not have at all."""
    dilated = any(axis.dilation > 1 for axis in slide.axes)
    same = isinstance(slide.axes[0].padding, str)
    transposed, average = slide.op == "deconv", slide.op == "avgpool"
    bigdl, tensorflow = convention in _BIGDL, convention == "tensorflow"
    missing = {
        "there is no ceil mode": slide.ceil and tensorflow,
        "only pooling has a ceil mode": slide.ceil and (transposed or not (slide.is_pooling or bigdl)),
        "average pooling has no dilation": dilated and average and convention == "torch",
        "pooling has no dilation": dilated and slide.is_pooling and convention == "caffe",
        "'same' padding cannot be dilated": dilated and same and bigdl,
        "a transposed convolution has no dilation": dilated and transposed and bigdl,
        "a transposed convolution has no 'same' padding": same and transposed and bigdl,
        "this layer takes only 'same' or 'valid' padding": slide.is_padded and (transposed or average) and tensorflow,
    }
    return next((problem for problem, applies in missing.items() if applies), None)


def catches(slide: Slide, sizes: Shape, outputs: Shape, padding: Sequence[Pads], convention: Convention) -> list[str]:
    """Notes for where the answer is right, but would still surprise."""
    axes = list(zip(slide.axes, sizes, outputs, padding, strict=True))
    past_the_input = any((output - 1) * axis.stride >= size + pads[0] for axis, size, output, pads in axes)
    layer_refuses = any(pads[0] > axis.kernel // 2 or size < axis.kernel for axis, size, _, pads in axes)
    dilated_same = any(axis.dilation > 1 and isinstance(axis.padding, str) for axis in slide.axes)
    found = {
        "The output is empty: the window is larger than the input.": 0 in outputs,
        "The last window starts past the input, so it reads only padding.": past_the_input and slide.op != "deconv",
        "BigDL's formula gives this size, but its pooling layer may refuse padding above half the kernel, "
        "or an input smaller than the kernel.": layer_refuses and slide.is_pooling and convention == "bigdl",
        "This is what the ONNX standard says. With dilation and 'same' padding, onnxruntime refuses a convolution "
        "and gives a smaller pooling.": dilated_same and convention == "onnx" and slide.op != "deconv",
    }
    return [catch for catch, applies in found.items() if applies]


def formula(slide: Slide, axis: Axis, convention: Convention) -> str:
    """The output size as an expression in `in`."""
    if slide.op == "deconv":
        extra = axis.span + axis.output_padding - axis.stride - sum(transposed_pads(slide, axis, convention))
        return _plus("in" if axis.stride == 1 else f"in * {axis.stride}", extra)
    if isinstance(axis.padding, str):
        return "in" if axis.stride == 1 else f"ceil(in / {axis.stride})"
    room = sum(axis.padding) - axis.span
    if axis.stride == 1:
        windows = _plus("in", room + 1)
    else:
        rounding = "ceil" if rounds_up(slide, convention) else "floor"
        dividend = f"({_plus('in', room)})" if room else "in"
        windows = f"{rounding}({dividend} / {axis.stride}) + 1"
    overhang = axis.stride - 1 if rounds_up(slide, convention) else 0
    if drops_last_window(slide, convention) and axis.padding[1] + overhang >= axis.span:
        return f"{windows}, less 1 if the last window starts past the input"
    return windows


def unread_elements(axis: Axis, size: int, output: int, pads: Pads) -> int:
    """How many of the input's elements no window reads."""
    read = 0
    counted_up_to: dict[int, int] = {}
    # One tap reads every stride-th element, so only taps with the same remainder can read an element twice.
    for tap in range(axis.kernel):
        first, remainder = divmod(tap * axis.dilation - pads[0], axis.stride)
        start = max(first, counted_up_to.get(remainder, 0))
        stop = min(first + output, len(range(remainder, size, axis.stride)))
        if start < stop:
            read += stop - start
            counted_up_to[remainder] = stop
    return size - read


def _plus(term: str, number: int) -> str:
    return f"{term} {'-' if number < 0 else '+'} {abs(number)}" if number else term
