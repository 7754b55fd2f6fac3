"""A model's tensors as pairing sees them, each with its layout, and how one of them becomes another."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from nnconvert._errors import UnsupportedError, blaming
from nnconvert._frontends.facts import TorchForm, stored_layouts, torch_forms, torch_names
from nnconvert._model.cast import dequantized
from nnconvert._model.checkpoint import Checkpoint, Conversion, TensorUses
from nnconvert._model.layout import Layout, permuted, unmoved
from nnconvert._model.module import Module, join
from nnconvert._model.placement import COUNTER
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._weights.pairing.names import numbered_block
from nnconvert._wording import shape_text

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


_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


class Part(NamedTuple):
    """A range along one axis of a weight."""

    whole: "Weight"
    axis: int
    start: int
    stop: int


@dataclass(slots=True, eq=False)
class Weight:
    name: str  # as stored
    alias: str  # what it is matched by
    tensor: Tensor
    layout: Layout
    is_constant: bool  # an ONNX operator's setting, such as a shape or a limit, which the file lists among its weights
    position: int | None  # in the file, where its order means something
    axes: Shape | None = None  # the user's word on how to permute the source, which overrules both layouts
    conversion: Conversion | None = None  # what its format's converter did, which `tensor` has undone
    part: Part | None = None  # for a slice
    is_derived: bool = False  # `tensor` is computed from what is stored, with no way back

    def as_stored(self, values: Tensor) -> Tensor:
        """New values for it, with its converter's changes made again."""
        return self.conversion.redo(values) if self.conversion else values

    @property
    def whole(self) -> "Weight":
        return self.part.whole if self.part else self

    @property
    def is_counter(self) -> bool:
        return self.alias.endswith(COUNTER)

    @property
    def is_whole_numbers(self) -> bool:
        return self.tensor.dtype.kind in ("int", "uint", "bool")


Twins = tuple[Weight, Weight]


def weights_of(
    first: Checkpoint, second: Checkpoint, renamed: Mapping[str, str], *, as_stored: bool = False
) -> tuple[list[Weight], list[Weight]]:
    """`renamed` gives the tensors of `first` the names that they are matched by.

    Unless `as_stored`, a converter's changes are undone on a side whose names the other does not share.
    """
    changed = {name: new for name, new in renamed.items() if new != name}
    ones = _weights(first, changed, _forms(first, second), {} if as_stored else _conversions(first, second))
    others = _weights(second, {}, _forms(second, first), {} if as_stored else _conversions(second, first))
    stored = {(other.name, other.tensor.shape): other for other in others}
    twins = [(a, b) for a in ones if a.name not in changed and (b := stored.get((a.name, a.tensor.shape)))]
    for one, other in _stored_alike(first, second, twins):
        one.alias, one.layout = other.alias, other.layout
    return ones, others


def _conversions(checkpoint: Checkpoint, other: Checkpoint) -> dict[str, Conversion]:
    read = checkpoint.contents.read_conversions
    if read is None or other.contents.read_conversions:
        return {}
    names, other_names = checkpoint.tensors, other.tensors
    if 2 * len(names.keys() & other_names.keys()) > min(len(names), len(other_names)):
        return {}  # an export keeps the stored names and values
    with blaming(checkpoint.path):
        if checkpoint.part:
            raise UnsupportedError("its converter's changes are known by whole names. Use --match, not --module.")
        found = read(names, other_names)
    return {name: c._replace(original_name=name) if name in other_names else c for name, c in found.items()}


def _stored_alike(first: Checkpoint, second: Checkpoint, twins: list[Twins]) -> list[Twins]:
    """Those of `twins`, which have one name and one shape, whose layouts only seem to differ."""
    # An export keeps the layouts and loses the classes that explain them, so that some tensor is read in two ways.
    is_read_twice = any(a.alias != b.alias or a.layout.shape != b.layout.shape for a, b in twins)
    if _is_bare(first) != _is_bare(second) and is_read_twice:
        return twins
    # Outside a graph, only an export of it has a name such as `onnx::MatMul_7`.
    if first.contents.is_exported_graph != second.contents.is_exported_graph:
        return [(a, b) for a, b in twins if not a.name.endswith("weight")]
    return []


def _is_bare(checkpoint: Checkpoint) -> bool:
    return checkpoint.stored_module is None and checkpoint.contents.read_uses is None


def _forms(checkpoint: Checkpoint, other: Checkpoint) -> dict[str, TorchForm]:
    """What torch.nn holds in place of some of the tensors, or beside them; nothing if `other` stores them alike."""
    forms = torch_forms(checkpoint.stored_module)
    stored = forms.keys() & checkpoint.tensors.keys()
    if not stored or (_is_bare(other) and stored <= other.tensors.keys()):
        return {}
    if checkpoint.module.framework == other.module.framework:
        return {}
    layers = {name.rpartition(".")[0] for name in stored}
    return {name: form for name, form in forms.items() if name.rpartition(".")[0] in layers}


def _weights(
    checkpoint: Checkpoint,
    renamed: Mapping[str, str],
    forms: Mapping[str, TorchForm],
    conversions: Mapping[str, Conversion],
) -> list[Weight]:
    tensors = checkpoint.tensors | {name: form.tensor for name, form in forms.items()}
    is_graph, read_uses = checkpoint.contents.is_exported_graph, checkpoint.contents.read_uses
    uses = read_uses(checkpoint) if read_uses else TensorUses({}, {}, set())
    implied = uses.implied_names | torch_names(checkpoint.stored_module) | _modern_norm_names(checkpoint.tensors)
    implied |= {name: form.name for name, form in forms.items()}
    implied |= {name: conversion.original_name for name, conversion in conversions.items()}
    claims = Counter([*implied.values(), *checkpoint.tensors])
    aliases = {name: name for name in tensors}
    aliases |= {name: new for name, new in implied.items() if claims[new] == 1 and name in aliases}
    aliases |= renamed
    # Classes are found under the stored names. Without classes the aliases say more, as a `kernel` renamed does.
    known_as = {name: name for name in aliases} if checkpoint.stored_module else aliases
    layouts = find_layouts(
        {known_as[name]: tensor.shape for name, tensor in tensors.items()},
        checkpoint.stored_module,
        {known_as[name]: value for name, value in uses.transposed.items() if name in known_as},
    )
    weights = []
    for index, (name, tensor) in enumerate(tensors.items()):
        is_constant = is_graph and _is_constant(name, tensor, uses)
        position = index if checkpoint.contents.keeps_order else None
        weight = Weight(name, aliases[name], tensor, layouts[known_as[name]], is_constant, position)
        weight.is_derived = tensor is not checkpoint.tensors.get(name)
        if conversion := conversions.get(name):
            with blaming(checkpoint.path):
                weight.tensor, weight.conversion = conversion.undo(tensor), conversion
        weights.append(weight)
    return weights


def _is_constant(name: str, tensor: Tensor, uses: TensorUses) -> bool:
    if name in uses.transposed or name.lower().endswith(("weight", "bias", "mean", "var")):
        return False
    return name in uses.settings or tensor.dtype.name in ("int64", "bool") or tensor.numel <= 1


def _modern_norm_names(names: Mapping[str, Tensor]) -> dict[str, str]:
    layers = [name.removesuffix("gamma") for name in names if name.endswith(".gamma")]
    return {
        layer + old: layer + new for layer in layers if f"{layer}beta" in names for old, new in _OLD_NORM_NAMES.items()
    }


def shape_misfit(source: Weight, target: Weight, axes: Shape | None = None) -> str | None:
    """Why the source's values cannot be put in the target's layout, if they cannot."""
    have, want = source.tensor.shape, target.tensor.shape
    if axes := axes or source.axes or target.axes:
        if len(axes) != len(have):
            return f"{shape_text(have)} has no {len(axes)} axes to permute"
        permuted = tuple(have[axis] for axis in axes)
        fits = _is_regrouping(permuted, want)
        return None if fits else f"{shape_text(permuted)} once permuted, against {shape_text(want)}"
    is_vector = len(have) == 1 or len(want) == 1
    if _is_same_form(source, target) or (is_vector and _without_ones(have) == _without_ones(want)):
        return None
    is_packed = any(dequantized(side.tensor).dtype.kind == "packed" for side in (source, target))
    if source.layout.shape != target.layout.shape or is_packed:
        return f"{shape_text(have)} against {shape_text(want)}{_hint(have, want)}"
    if doubt := source.layout.doubt or target.layout.doubt:
        return f"{doubt}; settle it with --transpose, or with --permute NAME=0,1 to take it as it is"
    return None


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _hint(have: Shape, want: Shape) -> str:
    if len(have) == 2 and have == want[::-1]:
        return "; if it is the transpose, add --transpose"
    return "; if the values lie in the same order, use a map's as-is" if _is_regrouping(have, want) else ""


def _is_regrouping(have: Shape, want: Shape) -> bool:
    """True if merging neighbouring axes of one shape gives the other."""
    one, other = ({1, *accumulate(shape, mul)} for shape in (have, want))
    return math.prod(have) == math.prod(want) and (one <= other or other <= one)


def _is_same_form(source: Weight, target: Weight) -> bool:
    """Layouts that disagree about one stored shape mean that a side has lost its classes, as an export does."""
    one, other = source.layout, target.layout
    return source.tensor.shape == target.tensor.shape and (one == other or one.shape != other.shape)


def adapted(source: Weight, target: Weight, axes: Shape | None = None) -> tuple[Tensor, str | None]:
    """The source's values in the target's layout, and what was done to them. They must fit."""
    tensor, shape = dequantized(source.tensor), target.tensor.shape
    if axes := axes or source.axes or target.axes:
        tensor, order = tensor.permute(axes), None if list(axes) == sorted(axes) else axes
    elif _is_same_form(source, target):
        return tensor, None
    else:
        tensor = target.layout.to_stored(source.layout.to_standard(tensor))
        moves = [side.layout.axes for side in (source, target) if side.layout.moves_values]
        order = None if moves == [(1, 0), (1, 0)] else next(iter(moves), None)
    if order:
        return tensor.reshape(shape), "transpose" if order == (1, 0) else "permute"
    return (tensor, None) if tensor.shape == shape else (tensor.reshape(shape), "reshape")
