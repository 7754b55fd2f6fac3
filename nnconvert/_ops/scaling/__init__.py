"""Is the training layerwise scaled, and is any layer's scale unhealthy?"""

from dataclasses import replace
from typing import Any

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._forward.model_code import ModelCode
from nnconvert._model.inputs import TypedNames, TypedShapes, parse_inputs, parse_names
from nnconvert._ops.scaling.activations import run_activations
from nnconvert._progress import Progress
from nnconvert._weights.dequantize import real_weights
from nnconvert._weights.scaling.assess import Scaling, assess
from nnconvert._weights.scaling.roles import outputs_first
from nnconvert._weights.statistics import measure


def scaling(
    source: Model,
    *,
    activations: bool = False,
    input_shapes: TypedShapes | None = None,
    take_output: TypedNames = (),
    code: PathLike | None = None,
    model: str | None = None,
    args: str | dict[str, Any] | list[Any] | None = None,
    method: str | None = None,
    trust_code: bool = False,
    progress: Progress | None = None,
) -> Scaling:
    """Reads the learning-rate scales that a model file records, and checks each tensor's values.

    `activations` also runs the model on a seeded input. The arguments after it serve that run, as for `export`.
    """
    supplied, inputs = ModelCode(model, args, trust_code, code, method), parse_inputs(input_shapes)
    taken = parse_names(take_output)
    if not activations and (inputs or taken or supplied != ModelCode()):
        raise UsageError(
            "--input-shape, --take-output, --code, --model, --method and --trust-code serve --activations. Add it."
        )
    checkpoint = as_checkpoint(source)
    with blaming(checkpoint.path):
        notes: list[str] = []
        real = real_weights(checkpoint, notes)
        result = assess(real, measure(outputs_first(real), progress))
        result.notes.extend(notes)
        if not activations:
            return result
        run = run_activations(checkpoint, inputs, taken, supplied, progress)
    findings = sorted(result.findings + run.findings, key=lambda finding: finding.severity)
    return replace(result, activations=run.layers, findings=findings, notes=result.notes + run.notes)
