from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer

from nnconvert._cli import options
from nnconvert._cli.json_output import print_json
from nnconvert._cli.terminal import Styled, print_lines, print_notes, progress_bar
from nnconvert._errors import UsageError
from nnconvert._wording import bytes_text, plural

_FORMAT, _WEIGHTS, _ONNX = "Format", "Weights", "ONNX"


def command(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="The model. By default, the one in this folder.")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="A graph that runs, verified.", rich_help_panel=_FORMAT)] = False,
    safetensors: Annotated[bool, typer.Option("--safetensors", help="The weights.", rich_help_panel=_FORMAT)] = False,
    pth: Annotated[bool, typer.Option("--pth", help="A PyTorch state dict.", rich_help_panel=_FORMAT)] = False,
    npz: Annotated[bool, typer.Option("--npz", help="numpy arrays.", rich_help_panel=_FORMAT)] = False,
    out: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="A file or folder. By default, FILE with a new extension."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Cast floats to f32, f16, bf16, f8_e4m3 or f8_e5m2; ONNX also to int8."),
    ] = None,
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Store this, in ONNX or safetensors; repeatable.")
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
    strip_prefix: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX", help="Remove this from names.", rich_help_panel=_WEIGHTS)
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="REGEX=NEW", help="Change names; repeatable.", rich_help_panel=_WEIGHTS)
    ] = None,
    tied: Annotated[
        Literal["all", "first"],
        typer.Option(case_sensitive=False, help="Which names of a tied tensor to write.", rich_help_panel=_WEIGHTS),
    ] = "all",
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="2GB", help="Write Hugging Face shards.", rich_help_panel=_WEIGHTS)
    ] = None,
    input_shape: options.InputShapes = None,
    take_output: options.TakeOutputs = None,
    output_names: options.OutputNames = None,
    dynamic: Annotated[
        str | None,
        typer.Option(
            metavar="AXES",
            help="Axes that take other sizes: auto (all that can), batch, none, or a list such as 0,2,3.",
            rich_help_panel=_ONNX,
        ),
    ] = None,
    opset: Annotated[
        int | None, typer.Option(metavar="N", help="Exactly this opset, from 11 up.", rich_help_panel=_ONNX)
    ] = None,
    simplify: Annotated[
        bool, typer.Option("--simplify", help="Fold constants and norms, and drop dead nodes.", rich_help_panel=_ONNX)
    ] = False,
    keep_io_types: Annotated[
        bool, typer.Option("--keep-io-types", help="With f16, inputs and outputs stay float32.", rich_help_panel=_ONNX)
    ] = False,
    calibrate: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="INPUT", help="Samples, so that int8 takes in the activations; repeatable.", rich_help_panel=_ONNX
        ),
    ] = None,
    kv_cache: Annotated[
        bool,
        typer.Option(
            "--kv-cache", help="A causal language model takes and gives its keys and values.", rich_help_panel=_ONNX
        ),
    ] = False,
    mean: options.Mean = None,
    std: options.Std = None,
    pixel_range: options.PixelRange = None,
    bgr: options.Bgr = False,
    reference: Annotated[
        Path | None,
        typer.Option(metavar="IO.npz", help="Compare with your own input0.. and output0..", rich_help_panel=_ONNX),
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Skip the comparison.", rich_help_panel=_ONNX)] = False,
    device: options.Device = "cpu",
    code: options.Code = None,
    model: options.ModelSpec = None,
    args: options.ModelArgs = None,
    method: options.Method = None,
    trust_code: options.TrustCode = False,
    key: options.Key = None,
    all_tensors: options.All = False,
    module: options.SubModule = None,
    match: options.Match = None,
    weights: options.Weights = None,
    graph: options.Graph = None,
) -> None:
    """Convert a model to ONNX, or its weights to safetensors, .pth or .npz.

    Example: nnconvert export model.pth --safetensors --dtype bf16
    """
    from nnconvert._formats.write.paths import FORMATS, default_source, target_format
    from nnconvert._ops.export import export
    from nnconvert._weights.export import WeightExport

    chosen = [name for name, wanted in zip(FORMATS, (onnx, safetensors, pth, npz), strict=True) if wanted]
    if len(chosen) > 1:
        raise UsageError(f"--{chosen[0]} and --{chosen[1]} exclude each other. Export one at a time.")
    to = target_format(chosen[0] if chosen else None, out)
    if to == "onnx" and match:
        raise UsageError("--match picks tensors, and a graph needs all of its own. Use --module for a part.")
    if file is None:
        file = default_source(Path(), to)
        print_notes([f"exporting {file}"])
    checkpoint = options.open_and_report(file, key, all_tensors, module, match, weights, graph)
    with progress_bar("Exporting") as progress:
        result = export(
            checkpoint,
            out,
            to=to,
            dtype=cast(Any, dtype),  # `export` checks it, and takes more spellings than its type lists
            force=force,
            progress=progress,
            strip_prefix=strip_prefix or (),
            rename=options.parse_renames(rename),
            tied=tied,
            max_shard_size=max_shard_size,
            input_shapes=input_shape,
            take_output=take_output or (),
            output_names=output_names or (),
            dynamic=dynamic,
            opset=opset,
            simplify=simplify,
            keep_io_types=keep_io_types,
            calibrate=calibrate or (),
            mean=mean,
            std=std,
            pixel_range=pixel_range,
            bgr=bgr,
            metadata=_parse_metadata(metadata or []),
            code=code,
            model=model,
            args=args,
            method=method,
            trust_code=trust_code,
            reference=reference,
            verify=not no_verify,
            device=device,
            kv_cache=kv_cache,
        )
    print_notes(result.notes)
    if as_json:
        print_json(result)
    elif isinstance(result, WeightExport):
        where, summary = result.files[-1], f": {plural(result.tensors, 'tensor')}, {bytes_text(result.bytes)}"
        if len({file.parent for file in result.files}) > 1:
            where, summary = where.parent.parent, f"{summary} in {len(result.files)} files"
        elif len(result.files) > 1:
            summary += f" in {len(result.files) - 1} shards"
        print_lines([["wrote ", Styled(str(where), "bold"), summary]])
    else:
        from nnconvert._cli.export_onnx_view import show

        show(result)


def _parse_metadata(texts: list[str]) -> dict[str, str]:
    """Each KEY=VALUE, split at its first '=', since a value may hold one."""
    for text in texts:
        if "=" not in text or not text.partition("=")[0].strip():
            raise UsageError(f"--metadata takes KEY=VALUE, such as license=MIT, not {text!r}.")
    return {key.strip(): value for key, _, value in (text.partition("=") for text in texts)}
