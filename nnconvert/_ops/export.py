"""The `export` command: checks its arguments, then hands over to the weights or the ONNX export."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack, overload

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._formats.write.output import names_a_folder
from nnconvert._formats.write.paths import fills_folder, output_path, target_format
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.choices import Device, FloatName, OutputFormat, WeightFormat
from nnconvert._model.dtype import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, INT8, DType
from nnconvert._model.inputs import TypedNames, TypedShapes, parse_dynamic, parse_inputs, parse_names
from nnconvert._progress import Progress
from nnconvert._weights.export import WeightExport, WeightOptions, export_weights
from nnconvert._weights.in_memory import checkpoint_of, is_torch_module
from nnconvert._weights.rename import rename_weights

if TYPE_CHECKING:
    import torch

    from nnconvert._forward.export import OnnxExport
    from nnconvert._forward.images import Numbers
    from nnconvert._forward.sample_inputs import Inputs
    from nnconvert._forward.samples import Input

Source: TypeAlias = "Model | Mapping[Any, Any] | torch.nn.Module"
DTypeChoice: TypeAlias = "FloatName | Literal['int8'] | torch.dtype"

_DTYPES = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16, "f8_e4m3": FLOAT8_E4M3, "f8_e5m2": FLOAT8_E5M2}
_ONLY_FOR_IMAGES = "--mean, --std, --pixel-range and --bgr prepare images for --calibrate. They do not enter the model."
_SIZE_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class _Options(TypedDict, total=False):
    """The keywords of `export`, for its overloads."""

    dtype: "DTypeChoice | None"
    force: bool
    progress: Progress | None
    strip_prefix: str | Sequence[str]
    rename: Mapping[str, str] | None
    tied: Literal["all", "first"]
    max_shard_size: int | str | None
    metadata: Mapping[str, str] | None
    input_shapes: TypedShapes | None
    dynamic: str | Sequence[int] | None
    take_output: TypedNames
    output_names: str | Sequence[str]
    opset: int | None
    simplify: bool
    keep_io_types: bool
    calibrate: "Input | Sequence[Input]"
    mean: "Numbers"
    std: "Numbers"
    pixel_range: int | None
    bgr: bool
    code: PathLike | None
    model: str | None
    args: str | dict[str, Any] | list[Any] | None
    method: str | None
    trust_code: bool
    kv_cache: bool
    reference: PathLike | None
    verify: bool
    device: Device


@overload
def export(
    source: Source, out: PathLike | None = None, *, to: Literal["onnx"], **options: Unpack[_Options]
) -> "OnnxExport": ...
@overload
def export(
    source: Source, out: PathLike | None = None, *, to: WeightFormat, **options: Unpack[_Options]
) -> WeightExport: ...
@overload  # the extension decides, which no type checker can see
def export(source: Source, out: PathLike | None = None, *, to: None = None, **options: Unpack[_Options]) -> Any: ...
def export(
    source: Source,
    out: PathLike | None = None,
    *,
    to: OutputFormat | None = None,
    dtype: "DTypeChoice | None" = None,
    force: bool = False,
    progress: Progress | None = None,
    strip_prefix: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    tied: Literal["all", "first"] = "all",
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    input_shapes: TypedShapes | None = None,
    dynamic: str | Sequence[int] | None = None,
    take_output: TypedNames = (),
    output_names: str | Sequence[str] = (),
    opset: int | None = None,
    simplify: bool = False,
    keep_io_types: bool = False,
    calibrate: "Input | Sequence[Input]" = (),
    mean: "Numbers" = None,
    std: "Numbers" = None,
    pixel_range: int | None = None,
    bgr: bool = False,
    code: PathLike | None = None,
    model: str | None = None,
    args: str | dict[str, Any] | list[Any] | None = None,
    method: str | None = None,
    trust_code: bool = False,
    reference: PathLike | None = None,
    verify: bool = True,
    device: Device = "cpu",
    kv_cache: bool = False,
) -> "WeightExport | OnnxExport":
    """Writes `source` as 'onnx', 'safetensors', 'pth' or 'npz': the format `to`, or that of `out`'s extension.

    `source` may also be a dict of torch tensors or numpy arrays, or an `nn.Module`, which is left as it is.
    The other arguments are the command's flags. Those from `strip_prefix` to `max_shard_size` are for weights,
    and those from `input_shapes` on are for ONNX. A model that code builds takes `strip_prefix` and `rename` too.
    """
    to = target_format(to, out)
    is_built = to == "onnx" and (model is not None or code is not None)
    for_weights = {
        "strip-prefix": not is_built and strip_prefix,
        "rename": not is_built and rename,
        "tied": tied != "all",
        "max-shard-size": max_shard_size,
    }
    samples: list[Any] = list(calibrate) if isinstance(calibrate, list | tuple) else [calibrate]
    for_onnx = {
        "input-shape": input_shapes,
        "dynamic": dynamic,
        "take-output": parse_names(take_output),
        "output-names": output_names,
        "opset": opset,
        "simplify": simplify,
        "keep-io-types": keep_io_types,
        "calibrate": samples,
        "code": code,
        "model": model,
        "args": args,
        "method": method,
        "reference": reference,
        "kv-cache": kv_cache,
    }
    for option, value in (for_weights if to == "onnx" else for_onnx).items():
        if value:
            raise UsageError(f"--{option} does not apply to --{to}. Leave it out.")
    if metadata and to not in ("onnx", "safetensors"):
        raise UsageError(f"--metadata applies to --onnx and --safetensors, and not to --{to}. Leave it out.")
    if not samples and (mean is not None or std is not None or pixel_range or bgr):
        raise UsageError(_ONLY_FOR_IMAGES)
    if tied not in ("all", "first"):
        raise UsageError(f"--tied takes all or first, not {tied!r}.")
    if max_shard_size and to == "npz":
        raise UsageError("npz has no shards. Use --safetensors, or leave --max-shard-size out.")
    shard_bytes = None if max_shard_size is None else _parse_bytes(str(max_shard_size))
    target_dtype = None if dtype is None else _parse_dtype(str(getattr(dtype, "__name__", dtype)), to)
    entries = {str(key): str(value) for key, value in (metadata or {}).items()}
    module = source if is_torch_module(source) else None
    checkpoint, notes = _open(source, out, to, is_built)
    path = output_path(checkpoint, out, to, shard_bytes is not None)

    with blaming(checkpoint.path):
        prefixes = [strip_prefix] if isinstance(strip_prefix, str) else strip_prefix
        if to != "onnx":
            weights = WeightOptions(target_dtype, prefixes, rename or {}, tied == "first", shard_bytes, entries)
            is_whole = fills_folder(checkpoint, out, shard_bytes is not None)
            done = export_weights(checkpoint, path, to, weights, force=force, progress=progress, fills_folder=is_whole)
            return replace(done, notes=[*notes, *done.notes])
        from nnconvert._forward.export import export_onnx
        from nnconvert._forward.forward import OnnxRequest
        from nnconvert._forward.model_code import ModelCode

        if prefixes or rename:
            checkpoint = rename_weights(checkpoint, prefixes, rename or {}, notes)
        request = OnnxRequest(
            inputs=parse_inputs(input_shapes),
            opset=opset,
            dtype=target_dtype,
            verify=verify,
            device=device,
            dynamic=parse_dynamic(dynamic),
            take_outputs=parse_names(take_output),
            output_names=_parse_output_names(output_names),
            simplify=simplify,
            keep_io_types=keep_io_types,
            calibrate=_calibration(samples, checkpoint, notes, mean, std, pixel_range, bgr) if samples else None,
            metadata=entries,
        )
        supplied = ModelCode(model, args, trust_code, code, method, module=module, kv_cache=kv_cache)
        recorded = None if reference is None else Path(reference)
        in_folder = out is not None and names_a_folder(out)
        result = export_onnx(
            checkpoint, path, supplied, request, reference=recorded, force=force, progress=progress, in_folder=in_folder
        )
    return replace(result, notes=[*dict.fromkeys(notes), *result.notes])


def _open(source: Source, out: PathLike | None, to: str, is_built: bool) -> tuple[Checkpoint, list[str]]:
    """The weights of `source`, with notes on what a dict holds besides."""
    if isinstance(source, str | os.PathLike | Checkpoint):
        return as_checkpoint(source), []
    checkpoint = checkpoint_of(source)
    if out is None:
        raise UsageError("a model in memory lies in no folder. Name the file to write, as `out`.")
    if is_built and is_torch_module(source):
        raise UsageError("this nn.Module is the model already. Leave out `model` and `code`.")
    if to == "onnx" and not (is_built or is_torch_module(source)):
        raise UsageError("a dict of tensors has no forward pass. Give the nn.Module, or its class as `model`.")
    return checkpoint, [] if to == "onnx" else checkpoint.contents.notes


def _calibration(samples: "Sequence[Input]", checkpoint: Checkpoint, notes: list[str], *levels: Any) -> "Inputs":
    from nnconvert._forward.images import parse_levels
    from nnconvert._forward.sample_inputs import Inputs

    flags = parse_levels(*levels)
    inputs = Inputs(samples, checkpoint, flags, notes)
    if any(flags) and not inputs.images:
        raise UsageError(_ONLY_FOR_IMAGES)
    return inputs


def _parse_output_names(given: str | Sequence[str]) -> list[str]:
    names = parse_names(given.split(",") if isinstance(given, str) else given)
    if not all(names):
        raise UsageError(f"--output-names takes names such as boxes,scores, not {given!r}.")
    return names


def _parse_dtype(text: str, to: str) -> DType:
    """Also as torch and most training scripts spell it: float16, fp16."""
    name = re.sub(r"^(torch\.)?(b?)(float|fp)", r"\2f", text.strip().lower()).replace("-", "_").removesuffix("fn")
    if to == "onnx" and name.removeprefix("torch.") in ("int8", "i8", "qint8"):
        return INT8
    if name not in _DTYPES:
        raise UsageError(f"--dtype takes {', '.join(_DTYPES)}, or int8 with --onnx, not {text!r}.")
    return _DTYPES[name]


def _parse_bytes(text: str) -> int:
    """GB counts in thousands and GiB in 1024s, as in transformers."""
    parts = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    size = 0
    if parts:
        number, unit, is_binary = parts.groups("")
        size = int(float(number) * (1024 if is_binary else 1000) ** _SIZE_UNITS[unit])
    if size < 1:
        raise UsageError(f"--max-shard-size takes a size such as 2GB, 1.5GB or 500MiB, not {text!r}.")
    return size
