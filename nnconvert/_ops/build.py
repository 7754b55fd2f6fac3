"""The `build` command: a model from a JSON spec."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nnconvert._errors import NnconvertError, UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._formats.write.output import staged_folder
from nnconvert._formats.write.paths import replace_earlier_weights, target_format
from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.inputs import TypedShapes
from nnconvert._weights.export import WeightOptions, export_weights

if TYPE_CHECKING:
    from nnconvert._forward.proof import Proof


@brief
@dataclass(frozen=True)
class Build:
    file: Path
    format: str
    parameters: int
    proof: "Proof | None"  # for ONNX
    notes: list[str]


def build(
    spec: PathLike | dict[str, Any],
    out: PathLike,
    *,
    init: Literal["default", "xavier"] = "default",
    seed: int = 0,
    weights: Model | None = None,
    input_shapes: TypedShapes | None = None,
    trust_code: bool = False,
    force: bool = False,
) -> Build:
    """Makes the model that `spec` describes, and writes it whole (.pth), as weights, or as ONNX.

    Its weights are seeded, by torch's `default` rule or by `xavier`; or they are loaded, strictly, from `weights`.
    """
    from nnconvert._runtime.fresh_model import fresh_model, require_sizes
    from nnconvert._runtime.load_weights import load_weights
    from nnconvert._runtime.state import save

    out, to = Path(out), _format(out)
    if init not in ("default", "xavier"):
        raise UsageError(f"--init takes default or xavier, not {init!r}.")
    source = spec if isinstance(spec, dict) else Path(spec)
    checkpoint = None if weights is None else as_checkpoint(weights)
    inputs = [*([source] if isinstance(source, Path) else []), *(checkpoint.contents.files if checkpoint else [])]
    with staged_folder(out.parent, force=force, inputs=inputs) as stage:
        path = stage.path(out.name)
        replace_earlier_weights(stage, out.name, is_sharded=False)
        model = fresh_model(source, init, seed, trust_code)
        notes, proof = [], None
        if checkpoint:
            with blaming(checkpoint.path):
                notes = load_weights(model, checkpoint.tensors, "Check the spec and --weights.")
        require_sizes(model)
        if to == "pth":
            save(model, path)
        else:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                whole = Path(folder, "model.pth")
                save(model if to == "onnx" else model.state_dict(), whole)
                try:
                    files, more_notes, proof = _convert(as_checkpoint(whole), path, to, input_shapes, trust_code)
                except NnconvertError as error:
                    error.file = source if isinstance(source, Path) else None  # the user never saw `whole`
                    raise
            for file in files:
                stage.path(file.name)
            notes += more_notes
    return Build(out, to, sum(parameter.numel() for parameter in model.parameters()), proof, notes)


def _convert(
    saved: Checkpoint, path: Path, to: str, input_shapes: TypedShapes | None, trust_code: bool
) -> tuple[list[Path], list[str], "Proof | None"]:
    """The files written, the notes, and for ONNX the proof."""
    if to != "onnx":
        weights = export_weights(saved, path, to, WeightOptions(), force=False, progress=None)
        return weights.files, weights.notes, None
    from nnconvert._forward.export import export_onnx
    from nnconvert._forward.forward import OnnxRequest
    from nnconvert._forward.model_code import ModelCode
    from nnconvert._model.inputs import parse_inputs

    result = export_onnx(saved, path, ModelCode(trust_code=trust_code), OnnxRequest(parse_inputs(input_shapes)))
    return result.files, result.notes, result.proof


def _format(out: PathLike) -> str:
    try:
        return target_format(None, out)
    except UsageError:
        raise UsageError(f"{out} must end in .pth for the whole model, .safetensors, .npz or .onnx.") from None
