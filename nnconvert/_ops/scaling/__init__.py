"""Is the training layerwise scaled, and is any layer's scale unhealthy?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.open import Model, as_checkpoint
from nnconvert._forward.model_code import ModelCode
from nnconvert._ops.scaling.activations import run_activations
from nnconvert._progress import Progress
from nnconvert._weights.scaling.assess import Scaling, assess
from nnconvert._weights.scaling.roles import outputs_first
from nnconvert._weights.statistics import measure


def scaling(
    source: Model,
    *,
    activations: bool = False,
    input_shapes: Sequence[Sequence[int]] | None = None,
    model: str | None = None,
    args: str | dict[str, Any] | list[Any] | None = None,
    trust_code: bool = False,
    progress: Progress | None = None,
) -> Scaling:
    """Reads the learning-rate scales that a model file records, and checks each tensor's values.

    `activations` also runs the model on a seeded input. `input_shapes`, `model`, `args` and `trust_code` serve that
    run, and are as for `export`.
    """
    code = ModelCode(model, args, trust_code)
    if not activations and (input_shapes or code.is_given):
        raise UsageError("--input-shape, --model, --args and --trust-code serve --activations. Add that flag.")
    checkpoint = as_checkpoint(source)
    with blaming(checkpoint.path):
        result = assess(checkpoint, measure(outputs_first(checkpoint), progress))
        if not activations:
            return result
        run = run_activations(checkpoint, [tuple(shape) for shape in input_shapes] if input_shapes else None, code)
    findings = sorted(result.findings + run.findings, key=lambda finding: finding.severity)
    return replace(result, activations=run.layers, findings=findings, notes=result.notes + run.notes)
