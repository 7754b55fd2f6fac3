"""Each tensor's layout: what its frontend states, or else what the shapes show."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

from nnconvert._frontends.facts import stored_layouts
from nnconvert._model.layout import Layout, permuted, unmoved
from nnconvert._model.module import Module, join
from nnconvert._model.tensor import Shape
from nnconvert._weights.pairing.names import numbered_block

_TRANSPOSED_CLASSES = {"Conv1D": True, "Linear": False}  # Conv1D is GPT-2's
_SQUARE_DOUBT = "it is square, in a model that stores some matrices transposed"


def _plain_layout(name: str, shape: Shape) -> Layout:
    return _unmoved(shape, name.endswith("weight"))


@lru_cache(maxsize=1024)
def _unmoved(shape: Shape, is_weight: bool) -> Layout:
    """A 1x1 kernel is a matrix, and a vector is one however it is broadcast. Other axes of 1 tell shapes apart."""
    if is_weight:
        return unmoved(shape)
    if sum(size != 1 for size in shape) <= 1:
        shape = (math.prod(shape),)
    return Layout(shape, tuple(range(len(shape))), shape)


def find_layouts(shapes: Mapping[str, Shape], module: Module | None, stated: Mapping[str, bool]) -> dict[str, Layout]:
    """`stated` says of some matrices whether they are stored transposed."""
    layouts = {name: _plain_layout(name, shape) for name, shape in shapes.items()}
    layers = {join(path, "weight"): layer for path, layer in module.named_modules()} if module else {}
    by_class = {name: _TRANSPOSED_CLASSES[m.type] for name, m in layers.items() if m.type in _TRANSPOSED_CLASSES}
    layouts |= _matrix_layouts(shapes, {**by_class, **stated})
    return layouts | {name: layout for name, layout in stored_layouts(module).items() if name in shapes}


def _matrix_layouts(shapes: Mapping[str, Shape], stated: dict[str, bool]) -> dict[str, Layout]:
    """A bias shows which axis holds the outputs. A square matrix follows the others of its numbered block."""
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    biases = {name: shapes.get(name.removesuffix("weight") + "bias") for name in matrices if name.endswith("weight")}
    shown = {
        name: bias[0] == matrices[name][1]
        for name, bias in biases.items()
        if bias and len(bias) == 1 and matrices[name].count(bias[0]) == 1
    }
    is_transposed = {name: value for name, value in stated.items() if name in matrices} | shown
    if not any(is_transposed.values()):
        return {}
    votes: defaultdict[str | None, set[bool]] = defaultdict(set)
    for name, value in is_transposed.items():
        votes[numbered_block(name)].add(value)
    doubts = {}
    for name, bias in biases.items():
        block = numbered_block(name)
        if name in is_transposed or len(set(matrices[name])) > 1 or (block and votes[block] == {False}):
            continue
        if block and bias and votes[block] == {True}:
            is_transposed[name] = True
        elif bias or (block and votes[block]):  # what has no bias, outside such blocks, is an embedding
            doubts[name] = _plain_layout(name, matrices[name])._replace(doubt=_SQUARE_DOUBT)
    return doubts | {name: permuted(matrices[name], (1, 0)) for name, value in is_transposed.items() if value}
