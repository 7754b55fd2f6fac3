"""Lets torch load a file itself. This is the only place where a file's code can run."""

import copy
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_unflatten

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.inputs import InputSpec
from nnconvert._runtime.foreign_code import allow_local_imports, guarded
from nnconvert._runtime.old_releases import bring_tree_up_to_date
from nnconvert._runtime.prepare import in_float32, part_of
from nnconvert._wording import plural

_ADVICE = "Name the model's class with --model FILE.py:Class in place of --trust-code."


def load_trusted(checkpoint: Checkpoint, *, trust_code: bool) -> nn.Module:
    """The model in a TorchScript file, a .pt2 file, or a pickle, narrowed as the checkpoint is."""
    if trust_code is not True:
        raise UsageError("letting torch load this file would run its code. If you trust the file, add --trust-code.")
    if checkpoint.is_changed:
        raise UsageError("--trust-code loads the file as it is, and its tensors were changed. Name the class instead.")
    path, key = checkpoint.contents.main_file, checkpoint.key
    allow_local_imports(Path.cwd())
    allow_local_imports(path.absolute().parent)
    with guarded("loading it with torch", _ADVICE):
        entries = _entry_names(path)
        if entries & {"constants.pkl", "model.json"}:
            found = torch.jit.load(path, map_location="cpu")  # type: ignore[no-untyped-call]
        elif entries & {"archive_format", "serialized_exported_program.json"}:
            if checkpoint.part:
                raise UsageError("a .pt2 program is one graph, so --module cannot take a part of it. Leave it out.")
            with path.open("rb") as file:  # by name it would insist on the extension
                return FlatProgram(torch.export.load(file))
        else:
            found = torch.load(path, map_location="cpu", weights_only=False)
        for step in key.split(".") if key else ():
            found = _member(found, step)
    if not isinstance(found, nn.Module):
        raise UnsupportedError(f"torch finds a {type(found).__name__} in it, not a model. Name the class with --model.")
    model = part_of(found, checkpoint.part or "")
    with guarded("preparing the model"):
        bring_tree_up_to_date(model, checkpoint.module)
    return model


def _entry_names(path: Path) -> set[str]:
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist() if name.count("/") <= 1}


def _member(holder: Any, step: str) -> Any:
    if isinstance(holder, dict):
        return {str(key): value for key, value in holder.items()}[step]
    return holder[int(step)] if isinstance(holder, list | tuple) else getattr(holder, step)


class FlatProgram(nn.Module):
    """A .pt2 program that takes its tensors as ONNX does: one after another, however they were nested or named."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.program = program
        self._saved = tree_leaves(program.example_inputs or ())
        tensors = [x for x in (*self._saved, *program.state_dict.values()) if isinstance(x, torch.Tensor)]
        self.was_float32 = all(x.dtype == torch.float32 for x in tensors if x.is_floating_point())
        self.graph = in_float32(program.module())

    def __deepcopy__(self, memo: dict[int, Any]) -> "FlatProgram":
        """A program cannot be copied, but gives a new module each time."""
        fresh = copy.copy(self)
        fresh._modules = {"graph": in_float32(self.program.module())}
        for _, module in fresh.named_modules():
            module._buffers = {name: None if x is None else x.clone() for name, x in module._buffers.items()}
        return fresh

    def inputs_like(self, typed: Sequence[InputSpec] | None) -> list[InputSpec]:
        """Its inputs as it declares them, with the names and sizes that were typed, or else those of its example."""
        names = self.program.graph_signature.user_inputs
        nodes = [node for node in self.program.graph.find_nodes(op="placeholder") if node.name in names]
        declared = [node.meta["val"] for node in nodes if isinstance(node.meta["val"], torch.Tensor)]
        if typed and len(typed) != len(declared):
            raise UsageError(f"the model has {plural(len(declared), 'input')}, and --input-shape gives {len(typed)}.")
        saved = [list(x.shape) for x in self._saved if isinstance(x, torch.Tensor)]
        sizes = saved or [[size if isinstance(size, int) else 2 for size in value.shape] for value in declared]
        return [
            spec._replace(
                dtype=BY_NAME["float32" if value.is_floating_point() else str(value.dtype).removeprefix("torch.")],
                dynamic=tuple(axis for axis, size in enumerate(value.shape) if not isinstance(size, int)),
            )
            for spec, value in zip(typed or [InputSpec(None, tuple(shape)) for shape in sizes], declared, strict=True)
        ]

    def forward(self, *inputs: torch.Tensor) -> Any:
        rest = iter(inputs)
        leaves = [next(rest) if isinstance(value, torch.Tensor) else value for value in self._saved] or inputs
        positional, named = tree_unflatten(leaves, self.program.call_spec.in_spec)
        return self.graph(*positional, **named)
