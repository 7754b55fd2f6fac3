"""`nnconvert shapes`: for one layer described by options, or for every layer of a file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import print_lines, print_notes
from nnconvert._errors import UsageError
from nnconvert._model.inputs import parse_sizes

_LAYER = "One layer"


def _layer_option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=_LAYER)


def command(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A model, to follow shapes through its layers.")
    ] = None,
    input_shapes: options.InputShapes = None,
    take_output: options.TakeOutputs = None,
    kernel: Annotated[str | None, _layer_option("--kernel", "K", "3, or one for each axis: 3x5.")] = None,
    stride: Annotated[
        str | None, _layer_option("--stride", "S", "Default 1; for pooling in torch or tensorflow, the kernel.")
    ] = None,
    input: Annotated[str | None, _layer_option("--input", "224x224", "Spatial sizes. Default: a table.")] = None,
    padding: Annotated[str | None, _layer_option("--padding", "P", "Numbers, same, same_lower or valid.")] = None,
    dilation: Annotated[str | None, _layer_option("--dilation", "D", "Default 1.")] = None,
    ceil: Annotated[bool, _layer_option("--ceil", None, "Round the output size up.")] = False,
    output_padding: Annotated[str | None, _layer_option("--output-padding", "Q", "For --op deconv.")] = None,
    op: Annotated[str | None, _layer_option("--op", "OP", "conv (default), maxpool, avgpool or deconv.")] = None,
    convention: Annotated[
        str | None,
        _layer_option("--convention", "NAME", "torch (default), onnx, tensorflow, caffe, bigdl, bigdl-dnn or all."),
    ] = None,
    channels: Annotated[int | None, _layer_option("--channels", "C", "Output channels, for the full shape.")] = None,
    batch: Annotated[int | None, _layer_option("--batch", "N", "Batch size, for the full shape.")] = None,
    layout: Annotated[str | None, _layer_option("--layout", "ORDER", "nchw (default) or nhwc.")] = None,
    code: options.Code = None,
    model: options.ModelSpec = None,
    args: options.ModelArgs = None,
    method: options.Method = None,
    trust_code: options.TrustCode = False,
    key: options.Key = None,
    module: options.SubModule = None,
    weights: options.Weights = None,
    graph: options.Graph = None,
    as_json: options.Json = False,
) -> None:
    """Work out output sizes and padding, for one layer or through a whole model.

    Example: nnconvert shapes --kernel 3 --stride 2
    """
    sizes = {"kernel": kernel, "stride": stride, "input": input, "dilation": dilation, "output_padding": output_padding}
    layer: dict[str, Any] = {name: parse_sizes(text, _flag(name)) for name, text in sizes.items() if text is not None}
    if padding is not None:
        layer["padding"] = padding if padding.strip()[:1].isalpha() else parse_sizes(padding, "--padding")
    layer |= _given(ceil=ceil or None, op=op, convention=convention, channels=channels, batch=batch, layout=layout)
    supplied: dict[str, Any] = _given(
        take_output=take_output, code=code, model=model, args=args, method=method, trust_code=trust_code or None
    )
    if file is None:
        _show_layer(
            layer,
            _given(input_shape=input_shapes, key=key, module=module, weights=weights, graph=graph) | supplied,
            as_json,
        )
        return
    if layer:
        raise UsageError(
            f"{_flag(next(iter(layer)))} describes one layer, so it cannot go with a FILE ({file}).\n"
            "A model takes --input-shape 1,3,224,224; one layer takes lists such as --kernel 3,3."
        )

    from nnconvert._cli.shapes_view import model_lines
    from nnconvert._ops.shapes import shapes

    checkpoint = options.open_and_report(file, key=key, module=module, weights=weights, graph=graph)
    result = shapes(checkpoint, input_shapes=input_shapes, **supplied)
    if as_json:
        print_json(result)
    else:
        print_lines(model_lines(result))
    print_notes(result.notes)


def _show_layer(layer: dict[str, Any], file_options: dict[str, object], as_json: bool) -> None:
    from nnconvert._cli.window_view import window_lines
    from nnconvert._ops.window_shape import window_shape

    if file_options:
        raise UsageError(
            f"{_flag(next(iter(file_options)))} needs a model FILE. One layer's input size goes in --input 224,224."
        )
    if "kernel" not in layer:
        raise UsageError("give a model FILE, or one layer: nnconvert shapes --kernel 3 --stride 2")
    result = window_shape(**layer)
    if as_json:
        print_json(result)
    else:
        print_lines(window_lines(result))
    print_notes(result.notes)


def _given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
