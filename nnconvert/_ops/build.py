"""The `build` command: a model from a JSON spec."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnconvert._errors import NnconvertError, UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._formats.write.output import staged_folder
from nnconvert._formats.write.paths import target_format
from nnconvert._ops.export import export
from nnconvert._weights.export import WeightExport

if TYPE_CHECKING:
    from nnconvert._forward.proof import Proof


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
    init: str = "default",
    seed: int = 0,
    weights: Model | None = None,
    input_shapes: Sequence[Sequence[int]] | None = None,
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
        model = fresh_model(source, init, seed, trust_code)
        notes, proof = [], None
        if checkpoint:
            try:
                with blaming(checkpoint.path):
                    notes = load_weights(model, checkpoint.tensors)
            except UsageError as error:
                error.args = (error.args[0].replace("--model and --args", "the spec and --weights"),)
                raise
        require_sizes(model)
        if to == "pth":
            save(model, path)
        else:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                whole = Path(folder, "model.pth")
                save(model if to == "onnx" else model.state_dict(), whole)
                try:
                    shapes = input_shapes if to == "onnx" else None
                    result = export(whole, path, input_shapes=shapes, trust_code=trust_code)
                except NnconvertError as error:
                    error.file = source if isinstance(source, Path) else None  # the user never saw `whole`
                    raise
            for file in result.files:
                stage.path(file.name)
            notes += result.notes
            proof = None if isinstance(result, WeightExport) else result.proof
    return Build(out, to, sum(parameter.numel() for parameter in model.parameters()), proof, notes)


def _format(out: PathLike) -> str:
    try:
        return target_format(None, out)
    except UsageError:
        raise UsageError(f"{out} must end in .pth for the whole model, .safetensors, .npz or .onnx.") from None
