"""The route for a forward pass that is code: the user's model, or the file's own, exported by torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nnconvert._errors import UsageError
from nnconvert._formats.onnx.proto import take_weights
from nnconvert._forward.architectures import match_architecture
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.onnx_model import BATCH, Draft, at_shapes, axes_text, from_proto
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import FLOAT16, DType
from nnconvert._model.tensor import Shape
from nnconvert._runtime import torch_export
from nnconvert._runtime.examples import Examples, find_examples
from nnconvert._runtime.load_weights import differences, load_unlisted, load_weights
from nnconvert._runtime.prepare import part_of, prepared
from nnconvert._runtime.spec import build_named, build_spec_file
from nnconvert._runtime.trusted import FlatProgram, load_trusted
from nnconvert._wording import shape_text

if TYPE_CHECKING:
    from torch import nn


def from_code(
    checkpoint: Checkpoint, code: ModelCode, shapes: Sequence[Shape] | None, opset: int, dtype: DType
) -> Draft:
    model, notes = torch_model(checkpoint, code)
    if isinstance(model, FlatProgram):
        shapes = shapes or model.saved_shapes
    if isinstance(model, FlatProgram) and model.was_float32:
        exported = torch_export.export_program(model.program, opset, dtype == FLOAT16)
        return _draft(exported, model, opset, shapes, notes, highest_index=1)
    examples = examples_for(model, checkpoint, shapes)
    found = [tuple(tensor.shape) for tensor in examples.tensors]
    if shapes is None:
        notes.append(f"guessed the input {shape_text(found[0])}; --input-shape sets another.")

    def traced(free_batch: bool) -> Draft:
        given = examples._replace(has_free_batch=free_batch)
        exported = torch_export.export_module(model, given, opset, dtype == FLOAT16)
        return _draft(exported, model, opset, found, list(notes), examples.highest_index)

    draft = traced(examples.has_free_batch)
    return replace(draft, with_fixed_batch=partial(traced, False)) if _has_free_batch(draft) else draft


def torch_model(checkpoint: Checkpoint, code: ModelCode) -> tuple["nn.Module", list[str]]:
    """The model that `code` supplies, with the file's weights, in float32 and evaluation mode; and notes."""
    notes = []
    if code.model is None:
        model = load_trusted(checkpoint, trust_code=code.trust_code)
    else:
        model = _built(code.model, code)
        if checkpoint.part and checkpoint.part in dict(model.named_modules()):
            # The class may be the part, or the whole.
            is_the_part = bool(checkpoint.tensors) and checkpoint.tensors.keys() <= model.state_dict().keys()
            model = model if is_the_part else part_of(model, checkpoint.part)
        notes = load_weights(model, checkpoint.tensors) + differences(model, checkpoint.module)
        load_unlisted(model, checkpoint.module)
    return (model if isinstance(model, FlatProgram) else prepared(model)), notes


def examples_for(model: "nn.Module", checkpoint: Checkpoint, shapes: Sequence[Shape] | None) -> Examples:
    """Without `shapes`, a model with the tensors of a torchvision classifier is first tried at that one's size."""
    architecture = match_architecture(checkpoint.tensors)
    return find_examples(model, shapes, [architecture.input_shape] if architecture else [])


def _built(name: str, code: ModelCode) -> "nn.Module":
    if not name.lower().endswith(".json"):
        return build_named(name, code.args, code.trust_code)
    if code.args is not None:
        raise UsageError("a JSON spec holds its own arguments. Leave out --args.")
    return build_spec_file(Path(name), code.trust_code)


def _draft(
    exported: torch_export.Exported,
    model: "nn.Module",
    opset: int,
    shapes: Sequence[Shape] | None,
    notes: list[str],
    highest_index: int,
) -> Draft:
    draft = from_proto(exported.proto, take_weights(exported.proto), opset)
    inputs = [
        port._replace(index_range=(0, highest_index)) if port.dtype.kind == "int" else port for port in draft.inputs
    ]
    draft = replace(draft, inputs=inputs, layers=exported.layers, notes=notes, witness=lambda: model)
    if inputs and not _has_free_batch(draft):
        notes.append(f"the model fixes its input at {axes_text(inputs[0].axes)}, batch included.")
    return at_shapes(draft, shapes)


def _has_free_batch(draft: Draft) -> bool:
    return any(BATCH in port.axes for port in draft.inputs[:1])
