"""Products of two values that are both computed as the model runs."""

import re
from collections.abc import Sequence

from nnconvert._layers import expect
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Dim, known, product, sample
from nnconvert._layers.value import Value

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


def matmul(b: Builder, left: Value, right: Value) -> Value:
    """Over the last two axes of each. Those before them are broadcast."""
    expect.rank_from(b, left, 2)
    expect.rank_from(b, right, 2)
    expect.same_size(b, left, left.rank - 1, right.shape[-2])
    leading: list[Dim] = [1] * (max(left.rank, right.rank) - 2)
    for operand in (left, right):
        for axis in range(operand.rank - 2):
            place = axis - (operand.rank - 2)
            if known(leading[place]) == 1:
                leading[place] = operand.shape[axis]
            elif known(operand.shape[axis]) != 1:
                expect.same_size(b, operand, axis, leading[place])
    shape = (*leading, left.shape[-2], right.shape[-1])
    b.multiply_adds += sample(product(shape)) * sample(left.shape[-1])
    return b.emit("MatMul", b.floats(left), b.floats(right), shape=shape)


def einsum(b: Builder, equation: str, operands: Sequence[Value]) -> Value:
    """For an equation that names its result."""
    equation = equation.replace(" ", "")
    given, _, result = equation.partition("->")
    terms = given.split(",")
    is_sound = len(equation) < 200 and "->" in equation and len(terms) == len(operands)
    if not is_sound or not all(re.fullmatch(_TERM, term) for term in (*terms, result)):
        raise b.unsupported(f"its equation {equation[:40]!r} is not one that nnconvert follows")
    sizes: dict[str, Dim] = {}
    for term, x in zip(terms, operands, strict=True):
        letters = len(term.replace("...", ""))
        if "..." in term:
            expect.rank_from(b, x, letters)
        else:
            expect.rank(b, x, letters)
        for axis, label in enumerate(_labels(term, x.rank - letters)):
            sizes[label] = expect.same_size(b, x, axis, sizes[label]) if label in sizes else x.shape[axis]
    labels = _labels(result, sum(label.isdigit() for label in sizes))
    if not sizes.keys() >= set(labels) or len(set(labels)) < len(labels):
        raise b.unsupported(f"its equation {equation[:40]!r} gives an axis that no input has")
    b.multiply_adds += sample(product(sizes.values()))
    return b.emit("Einsum", *map(b.floats, operands), shape=[sizes[label] for label in labels], equation=equation)


def _labels(term: str, elided: int) -> list[str]:
    """One for each axis. Those of an ellipsis are numbered from its end."""
    before, dots, after = term.partition("...")
    return [*before, *(str(number) for number in range(elided if dots else 0, 0, -1)), *after]
