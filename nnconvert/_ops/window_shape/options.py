"""Checks what was typed about one layer, and turns it into a Slide."""

from collections.abc import Sequence
from typing import TypeVar

from nnconvert._errors import UsageError
from nnconvert._layers.window import Axis, Op, Same, Slide
from nnconvert._model.tensor import Shape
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
