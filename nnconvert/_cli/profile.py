from typing import TYPE_CHECKING, Annotated

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import (
    Cell,
    Line,
    Styled,
    bar,
    end_of,
    heading,
    print_lines,
    print_notes,
    progress_bar,
    screen_width,
    table,
)
from nnconvert._wording import count_text, plural, shape_text

if TYPE_CHECKING:
    from nnconvert._ops.profile import Profile

_BAR_WIDTH = 6
_FIGURES_WIDTH = 44  # of all that follows the name and the type
_SHORTEST_NAME = 16


def command(
    file: options.File,
    input_shape: options.InputShapes = None,
    take_output: options.TakeOutputs = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time the backward pass too (PyTorch models).")] = False,
    device: options.Device = "auto",
    runs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Timed runs. By default, as many as fit a few seconds.")
    ] = None,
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
    """Time each layer of a model, forward and backward.

    Example: nnconvert profile model.pth --backward --input-shape 8,3,224,224
    """
    from nnconvert._ops.profile import profile

    checkpoint = options.open_and_report(file, key=key, module=module, weights=weights, graph=graph)
    with progress_bar("Timing") as progress:
        result = profile(
            checkpoint,
            input_shapes=input_shape,
            take_output=take_output or (),
            backward=backward,
            device=device,
            runs=runs,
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
        print_lines(_report(result))


def _report(result: "Profile") -> list[Line]:
    def times(forward: float, backward: float | None) -> list[Cell]:
        return [f"{forward:.3f}", "" if result.backward_ms is None else f"{backward:.3f}"]

    layers = result.layers
    largest = max((layer.share for layer in layers), default=0) or 1
    work = sum(layer.multiply_adds or 0 for layer in layers)
    backward_title = "" if result.backward_ms is None else "bwd ms"
    room = max(screen_width() - _FIGURES_WIDTH, _SHORTEST_NAME)
    widest_type = max((len(layer.type) for layer in layers), default=0)
    has_types = all(len(layer.name) + widest_type + 2 <= room for layer in layers)
    rows = [heading("layer", "", "MACs" if work else "", "fwd ms", backward_title, "share", "")]
    for layer in layers:
        rows.append(
            [
                end_of(layer.name or "(model)", room),
                Styled(layer.type if has_types else "", "cyan"),
                count_text(layer.multiply_adds) if layer.multiply_adds else "",
                *times(layer.forward_ms, layer.backward_ms),
                f"{layer.share:.0%}",
                Styled(bar(layer.share / largest, _BAR_WIDTH), "blue"),
            ]
        )
    sums = times(sum(layer.forward_ms for layer in layers), sum(layer.backward_ms or 0 for layer in layers))
    rows.append([Styled("all layers", "bold"), "", count_text(work) if work else "", *sums, "", ""])
    rows.append([Styled("whole model", "bold"), "", "", *times(result.forward_ms, result.backward_ms), "", ""])
    shapes = " and ".join(map(shape_text, result.input_shapes))
    how = f"{shapes} on {result.device}, in {result.engine}; medians of {plural(result.runs, 'run')}"
    return [how, *table(rows, "<<>>>><")]
