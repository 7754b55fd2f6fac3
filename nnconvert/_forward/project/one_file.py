"""The model that `--model FILE.py:Name` names. A script, or a file that fails to import, is run only in part."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.project.project import Project
from nnconvert._forward.project.report import stand_in_notes
from nnconvert._forward.project.typed import named_object
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._runtime.foreign_code import CodeError, import_named
from nnconvert._runtime.project.fence import fenced
from nnconvert._runtime.project.source import parse_code, read_code
from nnconvert._runtime.project.steps import is_script
from nnconvert._runtime.project.trial import BUILD_SECONDS
from nnconvert._runtime.spec import build_named
from nnconvert._wording import quoted

if TYPE_CHECKING:
    from torch import nn

Builder = Callable[[], tuple["nn.Module", list[str]]]  # gives a model without the checkpoint's weights, and notes


def builder_from_file(checkpoint: Checkpoint, code: ModelCode, file: Path, command: str) -> Builder:
    """The file is imported, or sliced, once."""
    name = str(code.model).strip()
    tree = parse_code(read_code(file))
    factory = None
    if tree is None:
        factory = import_named(name)  # which names the syntax error
    elif file.suffix.lower() == ".py" and not is_script(tree):
        with suppress(CodeError):
            factory = import_named(name)
    project = Project(file, checkpoint, code.trust_code) if factory is None else None
    found = named_object(project, name) if project else factory

    def build() -> tuple["nn.Module", list[str]]:
        try:
            with fenced(Path.cwd(), BUILD_SECONDS) if project else nullcontext():
                model = build_named(name, code.args, code.trust_code, lambda _: found)
        except CodeError as error:
            search = f"{command} --code {quoted(file)} --model {quoted(name)}"
            raise CodeError(f"{error}\nOr let nnconvert look for them:\n  {search}") from error
        if project is None:
            return model, []
        return model, [f"ran only the definitions in {file} that the model needs.", *stand_in_notes(project, model)]

    return build
