"""The torch model that the user's code, or a trusted file, supplies."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nnconvert._errors import UsageError
from nnconvert._forward.built_model import ModelOrigin, UserModel
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.project.build import build_from_project
from nnconvert._forward.project.one_file import Builder, builder_from_file
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.inputs import InputSpec
from nnconvert._progress import Progress
from nnconvert._runtime.chance import drawn_at_random
from nnconvert._runtime.load_pretrained import is_from_transformers, load_pretrained
from nnconvert._runtime.load_weights import differences, load_unlisted, load_weights
from nnconvert._runtime.prepare import own_copy, part_of
from nnconvert._runtime.project.source import CODE_SUFFIXES
from nnconvert._runtime.spec import build_named, build_spec_file, parsed_arguments
from nnconvert._runtime.trusted import load_trusted
from nnconvert._wording import listing

if TYPE_CHECKING:
    from torch import nn


def user_model(
    checkpoint: Checkpoint, code: ModelCode, inputs: Sequence[InputSpec] | None, command: str, progress: Progress | None
) -> UserModel:
    """`command` starts the commands that a refusal prints."""
    if code.module is not None:
        return UserModel(own_copy(code.module), [])
    if code.code is not None:
        return build_from_project(checkpoint, code, inputs, command, progress)
    if code.model is None:
        return UserModel(load_trusted(checkpoint, trust_code=code.trust_code), [])
    name = code.model.strip()
    build = _builder(checkpoint, code, name, command)

    def loaded() -> tuple["nn.Module", list[str]]:
        model, notes = build()
        model = _narrowed(model, checkpoint)
        try:
            notes += load_weights(model, checkpoint.tensors) + differences(model, checkpoint.module)
        except UsageError:
            if not (name.endswith(".from_pretrained") and is_from_transformers(model)):
                raise
            return load_pretrained(model, checkpoint.tensors)
        load_unlisted(model, checkpoint.module)
        return model, notes

    model, notes = loaded()
    random = drawn_at_random(model, lambda: loaded()[0])
    doubts = (f"the class draws {listing(random, 3)} at random, and the file does not hold that",) if random else ()
    return UserModel(model, notes, _origin(code.model, code.args), doubts=doubts)


def _builder(checkpoint: Checkpoint, code: ModelCode, name: str, command: str) -> Builder:
    file = Path(name.rpartition(":")[0]).expanduser()
    if file.suffix.lower() in CODE_SUFFIXES and file.is_file():
        return builder_from_file(checkpoint, code, file, command)
    if not name.lower().endswith(".json"):
        return lambda: (build_named(name, code.args, code.trust_code), [])
    if code.args is not None:
        raise UsageError("a JSON spec holds its own arguments. Leave out --args.")
    return lambda: (build_spec_file(Path(name), code.trust_code), [])


def _narrowed(model: "nn.Module", checkpoint: Checkpoint) -> "nn.Module":
    """With --module, the class may be the part, or the whole."""
    if not checkpoint.part or checkpoint.part not in dict(model.named_modules()):
        return model
    is_the_part = bool(checkpoint.tensors) and checkpoint.tensors.keys() <= model.state_dict().keys()
    return model if is_the_part else part_of(model, checkpoint.part)


def _origin(name: str, args: object) -> ModelOrigin:
    """Arguments that were given by position go by their position."""
    given = json.loads(json.dumps(parsed_arguments(args), default=lambda value: f"<{type(value).__name__}>"))
    named = given if isinstance(given, dict) else {str(position): value for position, value in enumerate(given)}
    return ModelOrigin(name, named, dict.fromkeys(named, "--args"))
