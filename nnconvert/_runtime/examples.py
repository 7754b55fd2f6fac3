"""Finds inputs that a model of unknown code accepts, by trying them."""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._model.inputs import InputHint, InputSpec, shapes_in
from nnconvert._model.tensor import Shape
from nnconvert._runtime.foreign_code import CodeError, guarded
from nnconvert._runtime.trace import flatten
from nnconvert._wording import shape_text

# Usual sizes for one, two and three spatial axes, the likeliest first.
_SIZES = {
    1: (128, 256, 512, 1024, 64, 32, 16, 100, 1000, 16000),
    2: (224, 32, 28, 64, 128, 256, 96, 48, 16, 8, 112, 227, 299, 384, 512),
    3: (32, 16, 8, 64),
}
_SEQUENCE_LENGTH = 16
_INPUT_TYPES = (torch.float32, torch.int64, torch.bool)
_MOST_TYPE_TRIALS = 81
_ASK = "Give each input's whole shape with --input-shape, as in --input-shape 1,3,224,224."


class Examples(NamedTuple):
    tensors: list[torch.Tensor]
    highest_index: int  # that every embedding of the model takes
    has_free_batch: bool


def find_examples(model: nn.Module, typed: Sequence[InputSpec] | None, hints: Sequence[InputHint] = ()) -> Examples:
    """Without `typed` it guesses: first from `hints`, then from the first layer that has a matrix."""
    shapes, likely = shapes_in(typed), [hint.inputs[0].shape for hint in hints if hint.inputs]
    tables = [len(weight) for kind, _, weight in _weighted(model) if "Embedding" in kind]
    highest = min(tables, default=2) - 1
    failure = None
    for trial in [shapes] if shapes else ([shape] for shape in (*likely, *_guesses(model))):
        for dtypes in dict.fromkeys(_dtypes(len(trial))):
            tensors = [
                torch.full(shape, min(highest, 1), dtype=dtype) for shape, dtype in zip(trial, dtypes, strict=True)
            ]
            problem = _problem(model, tensors)
            if problem is None:
                return Examples(tensors, highest, _problem(model, with_larger_batch(tensors)) is None)
            failure = failure or problem
    if not shapes:
        raise UsageError("\n".join(filter(None, ["cannot work out the input shape.", failure, _ASK])))
    raise UsageError(f"{failure}\nCheck --input-shape: it takes the whole shape, batch included, once per input.")


def batched(tensors: Sequence[torch.Tensor]) -> list[bool]:
    """Which inputs have the batch as their first axis: those that start like the first."""
    return [tensor.ndim > 0 and tensor.shape[:1] == tensors[0].shape[:1] for tensor in tensors]


def with_larger_batch(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.cat([x, x[:1]]) if grows else x for x, grows in zip(tensors, batched(tensors), strict=True)]


def _problem(model: nn.Module, tensors: Sequence[torch.Tensor]) -> str | None:
    doing = f"running the model in float32 on {' and '.join(shape_text(tensor.shape) for tensor in tensors)}"
    try:
        with guarded(doing), torch.no_grad():
            outputs = flatten(model(*(tensor.clone() for tensor in tensors)))
    except CodeError as error:
        return str(error)
    return None if outputs else f"{doing} gave no tensor."


def _dtypes(count: int) -> Iterator[tuple[torch.dtype, ...]]:
    """Any input may hold numbers, indices or a mask. Inputs of one type are the likeliest."""
    yield from ((dtype,) * count for dtype in _INPUT_TYPES[:2])
    yield from islice(product(_INPUT_TYPES, repeat=count), 1, _MOST_TYPE_TRIALS)


def _weighted(model: nn.Module) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """Each layer that has a matrix, with its class name, which TorchScript keeps apart."""
    for module in model.modules():
        for name in ("weight", "weight_ih_l0", "weight_ih", "in_proj_weight"):
            if isinstance(weight := getattr(module, name, None), torch.Tensor) and weight.ndim > 1:
                yield getattr(module, "original_name", type(module).__name__), module, weight


def _guesses(model: nn.Module) -> list[Shape]:
    for kind, module, weight in _weighted(model):
        if "Embedding" in kind:
            return [(1, _SEQUENCE_LENGTH), (1,)]
        if weight.ndim == 2:
            shapes: list[Shape] = [(1, weight.shape[1]), (1, _SEQUENCE_LENGTH, weight.shape[1])]
            return shapes if hasattr(module, "weight") else shapes[::-1]  # recurrent layers and attention have others
        channels = getattr(module, "in_channels", weight.shape[0 if "Transpose" in kind else 1])
        return [(1, channels, *[size] * (weight.ndim - 2)) for size in _SIZES.get(weight.ndim - 2, ())]
    return []
