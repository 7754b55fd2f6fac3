from typing import Annotated

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import print_lines, print_notes, progress_bar


def command(
    file: options.File,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer with its statistics.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too.")] = False,
    activations: Annotated[
        bool, typer.Option("--activations", help="Also run the model, and check each layer's output.")
    ] = False,
    input_shapes: options.InputShapes = None,
    take_output: options.TakeOutputs = None,
    as_json: options.Json = False,
    key: options.Key = None,
    all_tensors: options.All = False,
    module: options.SubModule = None,
    match: options.Match = None,
    weights: options.Weights = None,
    graph: options.Graph = None,
    code: options.Code = None,
    model: options.ModelSpec = None,
    args: options.ModelArgs = None,
    method: options.Method = None,
    trust_code: options.TrustCode = False,
) -> None:
    """Say whether training was layerwise scaled, and find layers of an unhealthy scale.

    Example: nnconvert scaling checkpoint.pth --strict
    """
    from nnconvert._cli.scaling_view import report
    from nnconvert._ops.scaling import scaling

    checkpoint = options.open_and_report(file, key, all_tensors, module, match, weights, graph)
    with progress_bar("Measuring") as progress:
        result = scaling(
            checkpoint,
            activations=activations,
            input_shapes=input_shapes,
            take_output=take_output or (),
            code=code,
            model=model,
            args=args,
            method=method,
            trust_code=trust_code,
            progress=progress,
        )
    print_notes(result.notes)
    if as_json:
        print_json(result)
    else:
        print_lines(report(result, layers))
    if any(strict or finding.severity == "error" for finding in result.findings):
        raise typer.Exit(1)
