"""Real values from quantized checkpoints: float8 gets its scales, and what cannot be decoded is named."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from nnconvert._errors import UnsupportedError, blaming
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.names import without_numbers
from nnconvert._model.source import CHUNK_BYTES
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import listing, shape_text

if TYPE_CHECKING:
    from nnconvert._model.arrays import Array

Tensors = Mapping[str, Tensor]

# What stands in place of `weight` in the name of its scale. Each multiplies, `_inv` too.
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight", "scale")
# These only serve a loader that computes in float8.
_FLOAT8_LEFTOVERS = ("input_scale", "scale_input", "activation_scale", "qscale_act", "comfy_quant")
# Each packing, with the ends of two names in one of its layers: one that marks it, and that of the packed values.
_PACKINGS = (
    ("GPTQ", "g_idx", "qweight"),
    ("GPTQ or AWQ", "qweight", "qweight"),
    ("bitsandbytes", "weight.absmax", "weight"),
    ("bitsandbytes", "SCB", "weight"),
    ("compressed-tensors", "weight_packed", "weight_packed"),
    ("EXL2", "q_scale", "q_weight"),
    ("HQQ", "W_q", "W_q"),
    ("MLX", "scales", "weight"),
    ("quanto", "weight._scale", "weight._data"),
    ("AQLM", "codebooks", "codes"),
    ("MXFP4", "_scales", "_blocks"),
    *(("integers with scales", scale, "weight") for scale in _SCALES[:2]),
)
_LEAF = re.compile(r"(?<![^.])(?:weight\..*|(?![^.]+_(?:blocks|scales)$)[^.]*)$|_(?:blocks|scales)$")


class Packing(NamedTuple):
    method: str
    names: list[str]  # all the tensors of its layers, apart from biases

    @property
    def problem(self) -> str:
        return f"its weights are packed ({self.method}), which nnconvert does not decode: {listing(self.names, 2)}"


def real_weights(checkpoint: Checkpoint, notes: list[str], *, keep_scales: bool = False) -> Checkpoint:
    """The checkpoint in which `dequantized` gives each tensor's real values. What has none is refused or noted."""
    with blaming(checkpoint.path):
        check_placeholders(checkpoint.tensors, notes)
        if packing := find_packing(checkpoint):
            notes.append(f"{checkpoint.path.name}: {packing.problem}. They are taken as they are stored")
        return with_scales(checkpoint, keep_scales=keep_scales)


def check_placeholders(tensors: Tensors, notes: list[str]) -> None:
    """Sharded training leaves an empty vector in the place of each weight that lies with another process."""
    weights = {name: tensor for name, tensor in tensors.items() if name.endswith("weight")}
    empty = [name for name, tensor in weights.items() if tensor.shape == (0,)]
    if len(empty) > sum(len(tensor.shape) > 1 for tensor in weights.values()):
        raise UnsupportedError(
            f"its weights are empty ({listing(empty, 2)}), as DeepSpeed's ZeRO-3 and FSDP leave them in each process. "
            "Gather them first: for DeepSpeed, run the zero_to_fp32.py that it saves beside the checkpoint."
        )
    if empty:
        notes.append(f"these weights are empty, as sharded training leaves those of other processes: {listing(empty)}")


def find_packing(checkpoint: Checkpoint) -> Packing | None:
    """The layers whose weights are packed into several plain tensors, in a way that we do not decode."""
    everything = checkpoint.unnarrowed or checkpoint.tensors
    layers: dict[str, str] = {}
    for name, tensor in everything.items():
        if tensor.dtype.kind in ("int", "uint") or tensor.shape[1:] == (1,) or name.endswith("._data"):
            layers |= _packed_layer(name, tensor, everything)
    if not layers:
        return None
    packed = {id(t) for name, t in everything.items() if not name.endswith("bias") and _LEAF.sub("", name) in layers}
    names = [name for name, tensor in checkpoint.tensors.items() if id(tensor) in packed]
    method = _settings(checkpoint).get("quant_method")
    return Packing(method if isinstance(method, str) else next(iter(layers.values())), names) if names else None


def _packed_layer(name: str, tensor: Tensor, tensors: Tensors) -> dict[str, str]:
    """The start of its layer's names with the packing, if the tensor holds packed weights."""
    for method, mark, values in _PACKINGS:
        start = name.removesuffix(values)
        # bitsandbytes may store its bytes as a column of floats.
        is_plain = tensor.dtype.kind == "float" and values == "weight" and method != "bitsandbytes"
        if name.endswith(values) and start + mark in tensors and not is_plain:
            return {start: method}
    return {}


def with_scales(checkpoint: Checkpoint, *, keep_scales: bool = False) -> Checkpoint:
    """The checkpoint with a decoder on each float8 weight that has a scale, and without those scales."""
    if not any(map(_is_float8, checkpoint.tensors.values())):
        return checkpoint
    everything = checkpoint.unnarrowed or checkpoint.tensors  # --match may have left a scale behind
    settings = _settings(checkpoint)
    scales = {name: _scale_name(name, everything) for name, tensor in everything.items() if _is_float8(tensor)}
    scaled_kinds = {without_numbers(name) for name, scale in scales.items() if scale}
    chosen = {id(tensor) for tensor in checkpoint.tensors.values()}
    scaled, spent = {}, set()
    for name, scale in scales.items():
        weight, layer = everything[name], name.removesuffix("weight")
        if scale:
            spent |= {scale, f"{layer}weight_zero_point", *(layer + leaf for leaf in _FLOAT8_LEFTOVERS)}
        if id(weight) not in chosen:
            continue
        if scale:
            block = _block_shape(name, weight.shape, everything[scale], settings)
            scaled[id(weight)] = replace(weight, decoder=partial(_scaled_rows, everything[scale], block))
            _require_no_zero_point(f"{layer}weight_zero_point", everything)
        elif name.endswith("weight") and (settings or without_numbers(name) in scaled_kinds):
            raise UnsupportedError(f"{name} is float8, and its scale is missing. Name the whole model, not one shard.")
    dropped = set() if keep_scales else {id(everything[name]) for name in spent if name in everything}
    tensors = {name: scaled.get(id(t), t) for name, t in checkpoint.tensors.items() if id(t) not in dropped}
    return checkpoint.with_tensors(tensors) if scaled else checkpoint


def _settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    settings = checkpoint.contents.config.get("quantization_config")
    return settings if isinstance(settings, dict) else {}


def _is_float8(tensor: Tensor) -> bool:
    return tensor.dtype.name.startswith(("float8_e4", "float8_e5")) and len(tensor.shape) > 1 and not tensor.decoder


def _scale_name(name: str, tensors: Tensors) -> str | None:
    spellings = [f"{name}_scale", f"{name}_scale_inv"]
    if name.endswith("weight"):
        spellings += [name.removesuffix("weight") + leaf for leaf in _SCALES]
    return next((spelling for spelling in spellings if spelling in tensors), None)


def _require_no_zero_point(name: str, tensors: Tensors) -> None:
    if name in tensors and any(tensors[name].read()):
        raise UnsupportedError(f"{name} is not zero, and nnconvert decodes float8 only with a scale.")


def _block_shape(name: str, shape: Shape, scale: Tensor, settings: Mapping[str, Any]) -> Shape:
    """How many values along each axis share one scale. The last block may be partial."""
    counts = (1,) * len(shape) if scale.numel == 1 else scale.shape + (1,) * (len(shape) - len(scale.shape))
    stated = settings.get("weight_block_size")
    sizes = stated if isinstance(stated, list) and len(stated) == 2 else []
    block = []
    for axis, (size, count) in enumerate(zip(shape, counts, strict=False)):
        # At most one power of two cuts an axis into that many blocks.
        step = size if count <= 1 else 1 << (math.ceil(size / count) - 1).bit_length()
        if sizes and axis >= len(shape) - 2 and 1 < count < size:
            step = sizes[axis - len(shape)]
        if type(step) is int and step > 0 and math.ceil(size / step) == count:
            block.append(step)
    is_number = scale.dtype.kind == "float" or scale.dtype.name == "uint8"
    if not len(block) == len(shape) == len(counts) or not is_number:
        raise UnsupportedError(
            f"{name} is {shape_text(shape)}, and its {scale.dtype} scales of {shape_text(scale.shape)} fit no blocks "
            "that nnconvert knows. If a config.json gives weight_block_size, name the folder that holds both."
        )
    return tuple(block)


def _scaled_rows(scale: Tensor, block: Shape, weight: Tensor) -> Iterator["Array"]:
    import numpy as np

    from nnconvert._model.arrays import array_blocks, to_array

    stored = to_array(scale).astype(np.float32)
    factors = np.exp2(stored - 127) if scale.dtype.kind == "uint" else stored  # MXFP8 stores exponents
    factors = factors.reshape([math.ceil(size / step) for size, step in zip(weight.shape, block, strict=True)])
    *outer, width = weight.shape
    columns, first = np.arange(width) // block[-1], 0
    for values in array_blocks(weight, width * math.ceil(CHUNK_BYTES / 4 / width)):
        rows = values.astype(np.float32).reshape(-1, width)
        positions = np.unravel_index(np.arange(first, first + len(rows)), outer)
        by_row = factors[tuple(position // step for position, step in zip(positions, block, strict=False))]
        yield rows * by_row[:, columns]
        first += len(rows)
