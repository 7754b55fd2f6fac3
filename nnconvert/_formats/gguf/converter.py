"""What llama.cpp's convert_hf_to_gguf.py does to a transformers model, for the architectures checked against it."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnconvert._errors import UnsupportedError
from nnconvert._model.arrays import Array, array_bytes, array_chunks, byte_blocks, computed_tensor
from nnconvert._model.cast import dequantized
from nnconvert._model.checkpoint import Conversion
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor

_OUTSIDE_BLOCKS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LLAMA = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_GEMMA2 = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_INTERLEAVING = ("llama", "granite", "smollm3")
_BLOCK_LAYERS = dict.fromkeys(_INTERLEAVING, _LLAMA) | {
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | _HEAD_NORMS,
    "gemma": _LLAMA,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA2 | _HEAD_NORMS,
    "phi3": _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}
_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?(\w+)\.(weight|bias)")
_WAY_OUT = "To take the values as they are stored, export them with --dtype f32 first."


def conversions(metadata: Mapping[str, Any], names: Collection[str], others: Collection[str]) -> dict[str, Conversion]:
    """For each of `names`, how it differs from the same tensor in a model whose tensors are named `others`."""
    architecture = str(metadata.get("general.architecture"))
    if architecture not in _BLOCK_LAYERS:
        raise UnsupportedError(
            f"llama.cpp's converter may have changed the weights of a {architecture!r} model. "
            f"nnconvert undoes that only for {', '.join(_BLOCK_LAYERS)}. {_WAY_OUT}"
        )
    # Meta's and Mistral's own code, which has `wq`, keeps the rows in llama.cpp's order.
    interleaves = architecture in _INTERLEAVING and not any(name.endswith("wq.weight") for name in others)
    found = {}
    for name in names:
        block, layer, role = parts.groups() if (parts := _NAME.fullmatch(name)) else (None, "", "")
        if block is not None and layer in _BLOCK_LAYERS[architecture]:
            original = f"model.layers.{block}.{_BLOCK_LAYERS[architecture][layer]}.{role}"
        elif name.startswith("blk."):
            raise UnsupportedError(f"nnconvert does not know what llama.cpp's converter did to {name}. {_WAY_OUT}")
        elif layer in _OUTSIDE_BLOCKS:
            original = f"{_OUTSIDE_BLOCKS[layer]}.{role}"
        else:
            continue  # such as rope_freqs, which the converter adds
        found[name] = Conversion(original)
        if interleaves and layer in ("attn_q", "attn_k"):
            reorder = partial(_reordered, name, _head_count(metadata, architecture, layer))
            found[name] = Conversion(original, partial(reorder, (-1, 2)), partial(reorder, (2, -1)))
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            found[name] = Conversion(original, partial(_shifted, -1), partial(_shifted, 1))
    return found


def _head_count(metadata: Mapping[str, Any], architecture: str, layer: str) -> int:
    key = f"{architecture}.attention.head_count"
    heads = metadata.get(f"{key}_kv", metadata.get(key)) if layer == "attn_k" else metadata.get(key)
    if type(heads) is not int or heads < 1:
        raise UnsupportedError(f"the order of the rows of {layer} depends on {key}, which is no one number. {_WAY_OUT}")
    return heads


def _reordered(name: str, heads: int, grid: tuple[int, int], tensor: Tensor) -> Tensor:
    """Each head's rows, laid out as `grid` and read by columns. A row is whole blocks, so nothing is decoded."""
    rows = tensor.shape[0] if tensor.shape else 1
    if not tensor.numel or rows % (2 * heads) or tensor.numel // rows % tensor.dtype.block:
        raise UnsupportedError(f"the {rows:,} rows of {name} do not make {heads:,} heads of two halves. {_WAY_OUT}")

    def produce() -> Iterator[Bytes]:
        for head in byte_blocks(tensor, tensor.nbytes // heads):
            yield array_bytes(head.reshape(*grid, tensor.nbytes // rows).swapaxes(0, 1))

    return replace(Tensor.computed(tensor.dtype, tensor.shape, produce), decoder=tensor.decoder)


def _shifted(amount: int, tensor: Tensor) -> Tensor:
    """Gemma's norms multiply by 1 + weight, and GGUF stores that sum."""
    values = dequantized(tensor)

    def produce() -> Iterator[Array]:
        return (chunk.astype(np.float32) + amount for chunk in array_chunks(values))

    return computed_tensor(values.dtype, values.shape, produce)
