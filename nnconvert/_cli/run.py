from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import Line, Styled, heading, print_lines, print_notes, progress_bar, table
from nnconvert._wording import plural, shape_text

if TYPE_CHECKING:
    from nnconvert._ops.run import Run

_MOST_SAMPLES_IN_FULL, _MOST_SAMPLES = 3, 50


def command(
    file: options.File,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Images or their folder, .npy, .npz, or text with one sample a row."),
    ],
    out: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="An .npz, .npy or .png, or FOLDER/ for one file a sample."),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Samples that run together.")] = 32,
    device: options.Device = "auto",
    input_shape: options.InputShapes = None,
    take_output: options.TakeOutputs = None,
    mean: options.Mean = None,
    std: options.Std = None,
    pixel_range: options.PixelRange = None,
    bgr: options.Bgr = False,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Class names: one a line, or JSON.", rich_help_panel=options.IMAGES),
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
    code: options.Code = None,
    model: options.ModelSpec = None,
    args: options.ModelArgs = None,
    method: options.Method = None,
    trust_code: options.TrustCode = False,
    key: options.Key = None,
    module: options.SubModule = None,
    weights: options.Weights = None,
    graph: options.Graph = None,
) -> None:
    """Run a model on your samples, on the CPU or a GPU.

    Example: nnconvert run model.pth images.npy -o scores.npz
    """
    from nnconvert._ops.run import run

    checkpoint = options.open_and_report(file, key=key, module=module, weights=weights, graph=graph)
    with progress_bar("Running") as progress:
        result = run(
            checkpoint,
            *inputs,
            out=out,
            batch_size=batch_size,
            device=device,
            input_shapes=input_shape,
            take_output=take_output or (),
            code=code,
            model=model,
            args=args,
            method=method,
            trust_code=trust_code,
            mean=mean,
            std=std,
            pixel_range=pixel_range,
            bgr=bgr,
            labels=labels,
            force=force,
            progress=progress,
        )
    print_notes(result.notes)
    if as_json:
        print_json(result)
    else:
        print_lines(_report(result))


def _report(result: "Run") -> list[Line]:
    rows = [heading("output", "dtype", "shape", "min", "mean", "max", "")]
    for output in result.outputs:
        shape = shape_text("?" if size is None else size for size in output.shape)
        trouble = Styled(f"{output.not_finite:,} NaN or infinite", "red") if output.not_finite else ""
        rows.append(
            [output.name, output.dtype, shape, *(f"{n:.4g}" for n in (output.min, output.mean, output.max)), trouble]
        )
    work = f"{plural(result.samples, 'sample')} in {plural(result.batches, 'batch', 'batches')}"
    lines: list[Line] = [f"ran {work} on {result.device} ({result.provider})", *table(rows, "<<<>>><")]
    for output in result.outputs:
        if output.largest_at and not result.top:
            more = ", ..." if result.samples > len(output.largest_at) else ""
            lines.append(f"{output.name} is largest at index {', '.join(map(str, output.largest_at))}{more}")
    lines += _classes(result)
    return [*lines, ["wrote ", Styled(str(result.out), "bold")]] if result.out else lines


def _classes(result: "Run") -> list[Line]:
    """The top classes of a few samples; of more, the best of each."""
    if not result.top:
        return []
    rows = [heading("input", "score", "class", "")]
    for origin, classes in islice(zip(result.origins, result.top, strict=True), _MOST_SAMPLES):
        for rank, found in enumerate(classes if len(result.top) <= _MOST_SAMPLES_IN_FULL else classes[:1]):
            rows.append(["" if rank else origin, f"{found.score:.1%}", str(found.index), found.label or ""])
    left = len(result.top) - _MOST_SAMPLES
    return ["", *table(rows, "<>><"), *([f"and {left:,} more (--json)"] if left > 0 else [])]
