"""What part each tensor plays, as far as its name, its shape and its layer's class tell."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from nnconvert._frontends.facts import LayerRole, layer_role, stored_layouts
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import Module, join
from nnconvert._model.names import without_numbers
from nnconvert._model.tensor import Shape, Tensor, find_ties
from nnconvert._weights.statistics import Statistics

# An "adapter" is a matrix whose scale is set elsewhere. A "mask" holds infinities and huge values on purpose.
Role = Literal["matrix", "adapter", "embedding", "gain", "variance", "mask", "other"]

_MASK = re.compile(r"(^|_)mask$|^masked_bias$|^(min|max)_vals?$")
_VARIANCE = re.compile(r"(running|moving)_var(iance)?(:0)?$")
_WEIGHT = re.compile(r"weight|kernel|matmul|conv|(^|[/_])w[_\d]*$")
_COMPANION = re.compile(r"scale|zero_point|bias|_g$")
_ADAPTER = re.compile(r"lora|adapter|weight_v$")
_EMBEDDING = re.compile(r"emb|wte|wpe|shared|lookup|relative_attention_bias")
_SLOPE = re.compile(r"relu|(^|_)act")
_FRESH_EMBEDDING_RMS = (0.8, 1.25)


@dataclass(frozen=True)
class MeasuredWeight:
    name: str
    role: Role
    tensor: Tensor
    statistics: Statistics
    bias: Statistics | None

    @cached_property
    def family(self) -> tuple[str, Shape]:
        """Equal for the same layer of each repeated block."""
        return without_numbers(self.name), self.tensor.shape

    @property
    def is_zero(self) -> bool:
        return self.statistics.zeros == self.statistics.count

    @cached_property
    def scale(self) -> float:
        """The rms of the values other than zero, which pruning hardly moves."""
        kept = self.statistics.count - self.statistics.zeros
        return self.statistics.rms * math.sqrt(self.statistics.count / max(kept, 1))

    @property
    def kaiming(self) -> float:
        """The scale over that of Kaiming's initialisation, sqrt(2 / fan_in)."""
        return self.scale * math.sqrt(math.prod(self.tensor.shape[1:]) / 2)


def outputs_first(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors, each kernel seen as [out, in, height, width] however its framework stores it."""
    tensors = dict(checkpoint.tensors)
    for name, layout in stored_layouts(checkpoint.stored_module).items():
        if name in tensors:
            tensors[name] = layout.to_standard(tensors[name]).reshape(layout.shape)
    return tensors


def _owners(checkpoint: Checkpoint) -> dict[str, Module]:
    """The module that holds each tensor, where one does."""
    named = ((join(path, leaf), module) for path, module in checkpoint.named_modules() for leaf in module.own_tensors())
    return {name: module for name, module in named if name in checkpoint.tensors}


def classify(checkpoint: Checkpoint, statistics: dict[str, Statistics]) -> list[MeasuredWeight]:
    """The measured tensors that hold real numbers. A tied one appears under its first name only."""
    tensors, modules = outputs_first(checkpoint), _owners(checkpoint)
    has_usual_names = any(_WEIGHT.search(name.rpartition(".")[2].lower()) for name in tensors)
    weights = []
    for name, found in statistics.items():
        tensor = tensors[name]
        if tensor.dtype.kind in ("float", "complex") or tensor.is_quantized:
            role = _role(name, tensors, layer_role(modules[name]) if name in modules else None, has_usual_names)
            if role in ("matrix", "adapter") and name in checkpoint.buffer_names and not tensor.is_quantized:
                role = "other"
            if checkpoint.contents.is_exported_graph and _is_constant_mask(found):
                role = "mask"
            weights.append(MeasuredWeight(name, role, tensor, found, statistics.get(_sibling(name, "bias"))))
    ties = find_ties(checkpoint.tensors)
    return [weight for weight in _with_unnamed_embeddings(weights, modules) if weight.name not in ties]


def _is_constant_mask(found: Statistics) -> bool:
    """A graph's constants have no telling names: a bound is a lone infinity, and a mask has zeros beside its own."""
    return found.inf > 0 and found.inf + found.zeros == found.count and (found.zeros > 0 or found.count == 1)


def _role(name: str, tensors: dict[str, Tensor], owner: LayerRole | None, has_usual_names: bool) -> Role:
    tensor = tensors[name]
    *_, layer, leaf = f".{name.lower()}".split(".")
    long_axes = sum(size > 1 for size in tensor.shape)
    if _MASK.search(leaf):
        return "mask"
    if _VARIANCE.search(leaf):
        return "variance"
    if len(tensor.shape) == long_axes == 1 or owner == "norm":
        is_gain = leaf == "weight" or (leaf == "gamma" and _sibling(name, "beta") in tensors)
        is_norm = owner == "norm" if owner else not _SLOPE.search(layer)
        if is_gain and is_norm:
            return "gain"
    is_weight = _WEIGHT.search(leaf) or tensor.is_quantized or not has_usual_names
    bias = tensors.get(_sibling(name, "bias"))
    is_thin_layer = long_axes == 1 and len(tensor.shape) > 1 and bias is not None and bias.shape == tensor.shape[:1]
    if not (long_axes > 1 or is_thin_layer) or not is_weight or _COMPANION.search(leaf):
        return "other"
    is_float8 = tensor.dtype.name.startswith("float8")  # usually stored beside a scale of its own
    if is_float8 or _ADAPTER.search(name.lower()):
        return "adapter"
    is_table = len(tensor.shape) == 2 and bias is None
    return "embedding" if owner == "embedding" or (is_table and _EMBEDDING.search(layer)) else "matrix"


def _with_unnamed_embeddings(weights: list[MeasuredWeight], modules: dict[str, Module]) -> list[MeasuredWeight]:
    """An output layer may copy an embedding. And a fresh nn.Embedding is N(0, 1), which no fresh Linear is."""
    tables = {weight.statistics for weight in weights if weight.role == "embedding"}
    low, high = _FRESH_EMBEDDING_RMS
    result, may_be_input = [], True
    for weight in weights:
        if weight.role == "matrix":
            has_class = weight.name in modules and modules[weight.name].type
            is_table = len(weight.tensor.shape) == 2 and weight.bias is None and not has_class
            if weight.statistics in tables or (may_be_input and is_table and low < weight.scale < high):
                weight = replace(weight, role="embedding")
            else:
                may_be_input = False
        result.append(weight)
    return result


def _sibling(name: str, leaf: str) -> str:
    return join(name.rpartition(".")[0], leaf)
