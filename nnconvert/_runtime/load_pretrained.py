"""Has transformers load a file's tensors, since it renames and fuses some, and so knows places that we do not."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from nnconvert._errors import UsageError
from nnconvert._model.cast import dequantized
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.tensors import to_torch
from nnconvert._wording import listing, plural


def is_from_transformers(model: nn.Module) -> bool:
    names = {f"{kind.__module__}.{kind.__name__}" for kind in type(model).__mro__}
    return "transformers.modeling_utils.PreTrainedModel" in names


def load_pretrained(model: Any, tensors: Mapping[str, Tensor]) -> tuple[nn.Module, list[str]]:
    """A model of the same class and config that has the file's weights, wherever `model` got its own; and notes."""
    state = {name: to_torch(dequantized(tensor)) for name, tensor in tensors.items()}
    with guarded("loading the weights"):
        loaded, report = type(model).from_pretrained(
            None, config=model.config, state_dict=state, dtype=model.dtype, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"the file lacks {plural(len(missing), 'tensor')} of {type(model).__name__}, "
            f"which transformers would fill at random: {listing(missing, 3)}.\nCheck --model and --args."
        )
    left = sorted(report["unexpected_keys"])
    note = f"left {plural(len(left), 'tensor')} that the model has no place for: {listing(left, 3)}"
    return loaded, [note] if left else []
