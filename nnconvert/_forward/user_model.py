"""The torch model that the user's code, or a trusted file, supplies."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nnconvert._errors import UsageError
from nnconvert._forward.model_code import ModelCode
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.inputs import InputHint

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class ModelOrigin:
    """The class or function that built the model, its arguments, and where each of those came from."""

    factory: str
    args: dict[str, Any]
    sources: dict[str, str]


class UserModel(NamedTuple):
    module: "nn.Module"  # it has the file's weights, and has never run
    notes: list[str]
    origin: ModelOrigin | None = None
    hints: tuple[InputHint, ...] = ()  # the best first
    doubts: tuple[str, ...] = ()  # reasons why matching this module would prove nothing


def user_model(checkpoint: Checkpoint, code: ModelCode) -> UserModel:
    from nnconvert._runtime.load_weights import differences, load_unlisted, load_weights
    from nnconvert._runtime.prepare import part_of
    from nnconvert._runtime.trusted import load_trusted

    if code.model is None:
        return UserModel(load_trusted(checkpoint, trust_code=code.trust_code), [])
    model = _built(code.model, code)
    if checkpoint.part and checkpoint.part in dict(model.named_modules()):
        # The class may be the part, or the whole.
        is_the_part = bool(checkpoint.tensors) and checkpoint.tensors.keys() <= model.state_dict().keys()
        model = model if is_the_part else part_of(model, checkpoint.part)
    notes = load_weights(model, checkpoint.tensors) + differences(model, checkpoint.module)
    load_unlisted(model, checkpoint.module)
    return UserModel(model, notes)


def _built(name: str, code: ModelCode) -> "nn.Module":
    from nnconvert._runtime.spec import build_named, build_spec_file

    if not name.lower().endswith(".json"):
        return build_named(name, code.args, code.trust_code)
    if code.args is not None:
        raise UsageError("a JSON spec holds its own arguments. Leave out --args.")
    return build_spec_file(Path(name), code.trust_code)
