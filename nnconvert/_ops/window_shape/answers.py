"""Each convention's answer about one layer, and the notes that compare them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nnconvert._errors import UsageError
from nnconvert._layers.window import Convention, Pads, Slide, WindowError, place
from nnconvert._layers.window_advice import catches, missing_option, unread_elements
from nnconvert._model.tensor import Shape
from nnconvert._wording import plural

USUAL_SIZE = 224


@dataclass(frozen=True)
class WindowAnswer:
    """One convention's answer for one input size. Where it rejects the layer, `error` says why."""

    convention: Convention
    input: Shape
    output: Shape | None = None
    pads: tuple[Pads, ...] | None = None
    unread: Shape | None = None  # how many input cells no window reads
    shape: Shape | None = None  # with channels and batch, if those were given
    error: str | None = None


def sizes_text(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def answer_for(slide: Slide, sizes: Shape, convention: Convention, before: Shape, after: Shape) -> WindowAnswer:
    if problem := missing_option(slide, convention):
        return WindowAnswer(convention, sizes, error=problem)
    try:
        output, pads, _ = place(slide, sizes, convention)
    except WindowError as error:
        return WindowAnswer(convention, sizes, error=str(error))
    unread = None if slide.op == "deconv" else tuple(map(unread_elements, slide.axes, sizes, output, pads))
    shape = (*before, *output, *after) if before or after else None
    return WindowAnswer(convention, sizes, output, pads, unread, shape)


def rejection(asked: list[WindowAnswer], everyone: list[WindowAnswer]) -> UsageError:
    own = min(asked, key=_unusualness)
    others = _verdicts([answer for answer in everyone if answer.input == own.input and not answer.error])
    way_out = f"\nWith another --convention, for an input of {sizes_text(own.input)}: {others}." if others else ""
    return UsageError(f"{own.convention} rejects this layer: {own.error}.{way_out}")


def disagreements(own: list[WindowAnswer], everyone: list[WindowAnswer]) -> list[str]:
    """Each convention that answers differently, at the size nearest to the usual one where it does."""
    notes = []
    told: set[str] = set()
    for mine in sorted(own, key=_unusualness):
        differing = [
            other
            for other in everyone
            if other.input == mine.input and other.output != mine.output and other.convention not in told
        ]
        if differing:
            notes.append(f"For an input of {sizes_text(mine.input)}, {_verdicts(differing)} (--convention all).")
            told |= {other.convention for other in differing}
    return notes


def surprises(slide: Slide, answers: list[WindowAnswer]) -> list[str]:
    """Each catch once, with the first answer that it applies to if there are several."""
    first: dict[str, WindowAnswer] = {}
    for answer in sorted(answers, key=_unusualness):
        if answer.output and answer.pads:
            for catch in catches(slide, answer.input, answer.output, answer.pads, answer.convention):
                first.setdefault(catch, answer)
    if len(answers) == 1:
        return list(first)
    return [f"{answer.convention}, input {sizes_text(answer.input)}: {catch}" for catch, answer in first.items()]


def unread_note(answer: WindowAnswer) -> list[str]:
    if not answer.unread or not any(answer.unread):
        return []
    nouns = ("plane", "row", "column")[-len(answer.input) :] if len(answer.input) > 1 else ("cell",)
    counts = zip(answer.unread, answer.input, nouns, strict=True)
    skipped = [f"{count:,} of the {plural(size, noun)}" for count, size, noun in counts if count]
    return [f"No window reads {' or '.join(skipped)}."]


def padding_tip(slide: Slide, answers: list[WindowAnswer]) -> list[str]:
    """For an unpadded convolution, the padding that most networks give it."""
    if slide.op != "conv" or slide.is_padded or isinstance(slide.axes[0].padding, str):
        return []
    half = [axis.span // 2 for axis in slide.axes]
    if not any(half) or any(axis.span % 2 == 0 for axis in slide.axes):
        return []
    usual = min(answers, key=_unusualness)
    padded = Slide("conv", tuple(axis._replace(padding=(p, p)) for axis, p in zip(slide.axes, half, strict=True)))
    output = place(padded, usual.input).output
    effect = "keeps the size" if all(axis.stride == 1 for axis in slide.axes) else "divides the size by the stride"
    typed = half[0] if len(set(half)) == 1 else ",".join(map(str, half))
    return [f"--padding {typed} {effect}: {sizes_text(usual.input)} -> {sizes_text(output)}."]


def _unusualness(answer: WindowAnswer) -> int:
    return abs(answer.input[0] - USUAL_SIZE)


def _verdicts(answers: list[WindowAnswer]) -> str:
    """'caffe, bigdl give 3x3; tensorflow rejects it'."""
    by_output: dict[Shape | None, list[str]] = defaultdict(list)
    for answer in answers:
        by_output[answer.output].append(answer.convention)
    parts = []
    for output, names in by_output.items():
        ending = "s" if len(names) == 1 else ""
        parts.append(
            f"{', '.join(names)} " + (f"give{ending} {sizes_text(output)}" if output else f"reject{ending} it")
        )
    return "; ".join(parts)
