"""How `shapes` shows one layer."""

from collections.abc import Callable, Sequence
from itertools import groupby

from nnconvert._cli.terminal import Cell, Line, Styled, heading, table
from nnconvert._layers.window import Pads
from nnconvert._ops.window_shape import WindowShape
from nnconvert._ops.window_shape.answers import WindowAnswer, sizes_text
from nnconvert._wording import shape_text


def window_lines(result: WindowShape) -> list[Line]:
    answers = result.answers
    if len(answers) == 1:
        body = _single(answers[0])
    elif result.convention != "all":
        body = _rows(answers, "input", lambda answer: sizes_text(answer.input))
    elif answers[0].input == answers[-1].input:
        body = _rows(answers, "convention", lambda answer: answer.convention)
    else:
        body = _grid(answers)
    return [_title(result), *_formulas(result.formula or ()), "", *body]


def pads_text(pads: Sequence[Pads]) -> str:
    """'1' for one cell on every side, '0+1' for before and after, and an item for each axis where they differ."""
    return ", ".join(_fold([str(before) if before == after else f"{before}{after:+}" for before, after in pads]))


def _fold(items: Sequence[str]) -> Sequence[str]:
    return items[:1] if len(set(items)) == 1 else items


def _title(result: WindowShape) -> Line:
    facts = [f"kernel {sizes_text(result.kernel)}", f"stride {sizes_text(result.stride)}"]
    facts += [f"dilation {sizes_text(result.dilation)}"] if max(result.dilation) > 1 else []
    source = "" if result.convention == "all" else f"  ({result.convention})"
    return [Styled(result.op, "bold"), "  ", ", ".join(facts), Styled(source, "dim")]


def _formulas(formulas: Sequence[str]) -> list[Line]:
    distinct = _fold(formulas)
    labels = ("depth:  ", "height: ", "width:  ")[3 - len(distinct) :] if len(distinct) > 1 else ("",)
    return [[label, Styled(f"out = {text}", "cyan")] for label, text in zip(labels, distinct, strict=False)]


def _single(answer: WindowAnswer) -> list[Line]:
    rows: list[list[Cell]] = [
        [*heading("input"), sizes_text(answer.input)],
        [*heading("output"), Styled(_output(answer), "bold")],
        [*heading("padding"), ", ".join(f"({before}, {after})" for before, after in answer.pads or ())],
    ]
    if answer.shape:
        rows.append([*heading("shape"), shape_text(answer.shape)])
    return table(rows, "<<")


def _rows(answers: list[WindowAnswer], first_title: str, label: Callable[[WindowAnswer], str]) -> list[Line]:
    has_shapes = any(answer.shape for answer in answers)
    has_unread = any(any(answer.unread or ()) for answer in answers)
    rows = [heading(first_title, "output", "padding", "cells never read" * has_unread, "shape" * has_shapes)]
    for answer in answers:
        unread = ", ".join(_fold([str(count) for count in answer.unread or ()])) * has_unread
        shape = shape_text(answer.shape) if answer.shape else ""
        rows.append([label(answer), Styled(_output(answer), "bold"), pads_text(answer.pads or ()), unread, shape])
    reasons = [f"- {label(answer)}: {answer.error}" for answer in answers if answer.error]
    return [*table(rows, ">>>><"), *(Styled(reason, "dim") for reason in reasons)]


def _grid(answers: list[WindowAnswer]) -> list[Line]:
    """A row for each size and a column for each convention. Rows where they differ stand out."""
    rows = [heading("input", *dict.fromkeys(answer.convention for answer in answers))]
    for sizes, group in groupby(answers, key=lambda answer: answer.input):
        outputs = [_output(answer) for answer in group]
        style = "yellow" if len(set(outputs) - {"-"}) > 1 else ""
        rows.append([sizes_text(sizes), *(Styled(output, style) for output in outputs)])
    reasons = {answer.convention: answer.error for answer in answers if answer.error}
    return [*table(rows, ">" * len(rows[0])), *(Styled(f"- {name}: {why}", "dim") for name, why in reasons.items())]


def _output(answer: WindowAnswer) -> str:
    return sizes_text(answer.output) if answer.output else "-"
