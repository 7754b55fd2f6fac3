"""How many parameters each tensor stands for, which is not always how many values it stores."""

import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.tensor import Tensor

Tensors = Mapping[str, Tensor]

# Buffers that transformers and timm save, or once did. A state dict does not tell them from parameters.
_BUFFER_ENDINGS = (
    *("masked_bias", "position_ids", "inv_freq", "causal_mask", "attn_mask"),
    *("relative_position_index", "relative_coords_table"),
)
_MASK_ENDINGS = ("attn.bias", "attention.bias")  # a causal mask where it has four axes
_PACKED_DTYPES = {"int32", "uint32", "uint8", "int8", "int16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"}
# What a quantized layer stores beside its values, in place of `weight` in the name.
_QUANTIZER_STATE = (
    r"(?:^|\.)(?:qzeros|scales|biases|g_idx|SCB|weight_format|input_scale|scale_(?:weight|input)|"
    r"weight_(?:scale|scale_inv|scale_2|global_scale|zero_point|shape|g_idx)|"
    r"weight\.(?:absmax|quant_map|nested_\w+|quant_state\.\w+))$|_scales$"
)


class Counts(NamedTuple):
    parameters: dict[str, int]  # by tensor; a tied one counts under its first name only
    buffers: frozenset[str]
    notes: list[str]


def count_parameters(checkpoint: Checkpoint, ties: Mapping[str, str]) -> Counts:
    tensors = checkpoint.tensors
    notes: list[str] = []
    buffers = set(checkpoint.buffer_names)
    if checkpoint.stored_module is None:
        buffers.update(name for name, tensor in tensors.items() if _is_known_buffer(name, tensor))
    config = checkpoint.contents.config
    dtypes = {tensor.dtype.name for tensor in tensors.values()}
    unpacked: dict[str, int] = {}
    if dtypes & _PACKED_DTYPES:
        unpacked = _unpacked_counts(tensors, config, notes)
        buffers.update(_quantizer_state(tensors))
    if "float4_e2m1fn_x2" in dtypes:
        unpacked |= {name: 2 * t.numel for name, t in tensors.items() if t.dtype.name == "float4_e2m1fn_x2"}
    left_out = {*buffers, *ties, *_transposed_ties(tensors), *_stored_twice(tensors, ties, config, notes)}
    counts = {name: tensor.numel for name, tensor in tensors.items() if name not in left_out}
    counts |= {name: count for name, count in unpacked.items() if name in counts}
    return Counts(counts, frozenset(buffers), notes)


def _is_known_buffer(name: str, tensor: Tensor) -> bool:
    if tensor.expanded_bytes:  # a graph's adjacency or a broadcast mask, unless it is a pruned weight
        return not (tensor.requires_grad or name.endswith(("weight", "bias")))
    return name.endswith(_BUFFER_ENDINGS) or (len(tensor.shape) == 4 and name.endswith(_MASK_ENDINGS))


def _transposed_ties(tensors: Tensors) -> list[str]:
    """The names whose values an earlier name holds too, with the axes in another order."""
    if all(tensor.strides is None for tensor in tensors.values()):
        return []
    first: dict[Hashable, str] = {}
    places = {
        name: (id(t.storage), t.offset, t.dtype.name, *sorted(zip(t.element_strides, t.shape, strict=True)))
        for name, t in tensors.items()
        if t.storage is not None
    }
    return [name for name, place in places.items() if first.setdefault(place, name) != name]


def _stored_twice(tensors: Tensors, ties: Mapping[str, str], config: dict[str, Any], notes: list[str]) -> list[str]:
    """The output layer, where the config ties it to the embedding and the file holds a copy."""
    head = tensors.get("lm_head.weight")
    if config.get("tie_word_embeddings") is not True or head is None or "lm_head.weight" in {*ties, *ties.values()}:
        return []
    embeddings = (t for name, t in tensors.items() if re.search(r"(embed\w*|wte|shared)\.weight$", name))
    if not any((t.shape, t.dtype) == (head.shape, head.dtype) for t in embeddings):
        return []
    notes.append("lm_head.weight is not counted: the config ties it to the embedding")
    return ["lm_head.weight"]


def _quantizer_state(tensors: Tensors) -> list[str]:
    """The scales and the like of each layer that holds integers or float8."""
    quantized = {name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.dtype.name in _PACKED_DTYPES}
    found = ((name, re.search(_QUANTIZER_STATE, name)) for name in tensors)
    return [
        name
        for name, end in found
        if end and (name[: end.start()] in quantized or f"{name[: end.start()]}_blocks" in tensors)
    ]


def _unpacked_counts(tensors: Tensors, config: dict[str, Any], notes: list[str]) -> dict[str, int]:
    """The number of weights in each tensor that packs several into one integer."""
    settings = config.get("quantization_config") or config.get("quantization")
    settings = settings if isinstance(settings, dict) else {}
    counts, uncounted = {}, []
    for name, tensor in tensors.items():
        if tensor.dtype.name in _PACKED_DTYPES:
            if count := _packed_weights(name, tensor, tensors, _stated_bits(settings)):
                counts[name] = count
            elif (
                name.endswith(("qweight", "q_weight", "weight_packed", "W_q", "codes")) or tensor.dtype.name == "uint32"
            ):
                uncounted.append(name)
    method = f" ({settings['quant_method'][:40]})" if isinstance(settings.get("quant_method"), str) else ""
    if counts:
        notes.append(f"its weights are packed{method}, and are counted as they would be unpacked")
    if uncounted:
        notes.append(f"{uncounted[0]} looks packed{method} and is counted as stored, so the true count may be higher")
    return counts


def _stated_bits(settings: dict[str, Any]) -> int | None:
    """The bits of a weight, if the config gives one number for all layers."""
    groups = settings.get("config_groups")
    sections = [settings, *settings.values(), *(groups.values() if isinstance(groups, dict) else ())]
    sections = [section.get("weights", section) for section in sections if isinstance(section, dict)]
    stated = (section.get(key) for section in sections if isinstance(section, dict) for key in ("bits", "num_bits"))
    bits = {number for number in stated if type(number) is int and 0 < number <= 8}
    return bits.pop() if len(bits) == 1 else None


def _packed_weights(name: str, tensor: Tensor, tensors: Tensors, bits: int | None) -> int | None:
    if name.endswith("qweight"):  # GPTQ and AWQ pack their zero points as they do their weights
        scales, zeros = (tensors.get(name.removesuffix("qweight") + leaf) for leaf in ("scales", "qzeros"))
        if scales is not None and zeros is not None and zeros.numel:
            return tensor.numel * scales.numel // zeros.numel
    is_bitsandbytes = f"{name}.absmax" in tensors
    if is_bitsandbytes or (name.endswith("_blocks") and f"{name.removesuffix('blocks')}scales" in tensors):
        return 2 * tensor.nbytes
    is_mlx = tensor.dtype.name == "uint32" and f"{name.removesuffix('weight')}scales" in tensors
    if bits and (is_mlx or name.endswith(("qweight", "weight_packed"))):
        return tensor.nbytes * 8 // bits
    return None
