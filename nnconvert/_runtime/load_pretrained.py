"""Has transformers load a file's tensors, since it renames and fuses some, and so knows places that we do not."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._model.cast import dequantized
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.tensors import to_torch
from nnconvert._wording import listing, plural, shape_text


class Loaded(NamedTuple):
    model: Any
    missing: list[str]  # the tensors that the file lacks
    notes: list[str]


def is_from_transformers(model: nn.Module) -> bool:
    names = {f"{kind.__module__}.{kind.__name__}" for kind in type(model).__mro__}
    return "transformers.modeling_utils.PreTrainedModel" in names


def load_pretrained(model: Any, tensors: Mapping[str, Tensor]) -> tuple[nn.Module, list[str]]:
    """A model of the same class and config that has the file's weights, wherever `model` got its own; and notes."""
    state, advice = torch_state(tensors), "Check --model and --args."
    with guarded("loading the weights"):
        loaded = from_state(type(model), model.config, state, model.dtype, advice)
    if loaded.missing:
        raise lacking_error(model, loaded.missing, advice)
    return loaded.model, loaded.notes


def torch_state(tensors: Mapping[str, Tensor]) -> dict[str, torch.Tensor]:
    if any(tensor.storage is None for tensor in tensors.values()):
        raise UsageError("the file holds the shapes of its tensors, but not their values.")
    return {name: to_torch(dequantized(tensor)) for name, tensor in tensors.items()}


def from_state(kind: Any, config: Any, state: dict[str, torch.Tensor], dtype: torch.dtype, advice: str) -> Loaded:
    """The library is given neither a path nor a name to load."""
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        use_kernels=False,
        ignore_mismatched_sizes=True,  # to be told which
        output_loading_info=True,
    )
    if mismatched := sorted(report["mismatched_keys"]):
        sizes = [f"{key} is {shape_text(a)} in the file, {shape_text(b)} in the model" for key, a, b in mismatched]
        raise UsageError("\n".join([f"the weights do not fit {kind.__name__}:", *sizes[:3], advice]))
    left = sorted(key for key in report["unexpected_keys"] if not key.endswith("num_batches_tracked"))
    note = f"left {plural(len(left), 'tensor')} that {kind.__name__} has no place for: {listing(left, 3)}"
    return Loaded(model, sorted(report["missing_keys"]), [note] if left else [])


def lacking_error(model: nn.Module, names: Sequence[str], advice: str) -> UsageError:
    return UsageError(
        f"the file lacks {plural(len(names), 'tensor')} of {type(model).__name__}, "
        f"which transformers would fill at random: {listing(names, 3)}.\n{advice}"
    )
