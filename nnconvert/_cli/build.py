from pathlib import Path
from typing import Annotated, Literal

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import Styled, print_lines, print_notes
from nnconvert._wording import count_text


def command(
    spec: Annotated[Path, typer.Argument(metavar="SPEC.json", help='Nested {"class": ..., "args": ...} objects.')],
    out: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="A whole .pth model, or .safetensors, .npz or .onnx.")
    ],
    init: Annotated[
        Literal["default", "xavier"], typer.Option(case_sensitive=False, help="How to draw the weights.")
    ] = "default",
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same weights.")] = 0,
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="Load these weights, strictly.")] = None,
    input_shape: options.InputShapes = None,
    force: options.Force = False,
    as_json: options.Json = False,
    trust_code: options.TrustCode = False,
    key: options.Key = None,
    module: options.SubModule = None,
) -> None:
    """Make a model from a JSON spec, with new weights or with a file's.

    Example: nnconvert build lenet.json -o lenet.pth --init xavier
    """
    from nnconvert._ops.build import build

    result = build(
        spec,
        out,
        init=init,
        seed=seed,
        weights=options.open_and_report(weights, key=key, module=module) if weights else None,
        input_shapes=input_shape,
        trust_code=trust_code,
        force=force,
    )
    print_notes(result.notes)
    if as_json:
        print_json(result)
        return
    print_lines([["wrote ", Styled(str(result.file), "bold"), f": {count_text(result.parameters)} parameters"]])
    if result.proof:
        print_lines([Styled(result.proof.wording, "bold green")])
