"""The interfaces that generation needs: a causal model with its cache, and an encoder apart from its decoder."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.dtype import FLOAT32, INT64
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH
from nnconvert._model.random_inputs import random_inputs
from nnconvert._runtime.call import Call
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.hub.calls import CACHE_ARGUMENTS, PAST, CachedCall, DecoderCall, EncoderCall
from nnconvert._runtime.hub.inputs import vocabulary
from nnconvert._runtime.hub.library_model import Interface
from nnconvert._runtime.hub.ports import EXAMPLE_LENGTH, SEQUENCE, mask_port, token_port
from nnconvert._runtime.stated_axes import PAST_SEQUENCE, TOTAL_SEQUENCE

DECODER_SEQUENCE, _ENCODER_SEQUENCE = "decoder_sequence_length", "encoder_sequence_length"
_EXAMPLE_PAST, _DECODER_LENGTH = 5, 7
_CACHE_TOLERANCE = 1e-3  # of the largest output; a cache that is misread gives other numbers altogether


def has_decoder(call: Call) -> bool:
    """Whether the caller feeds a decoder. A classifier on top of one feeds it itself, and so does DETR."""
    model: Any = call.module
    takes_both = {"decoder_input_ids", "encoder_outputs"} <= call.parameters().keys()
    return takes_both and (model.can_generate() or model.base_model is model)


def with_decoder_input(interface: Interface) -> Interface:
    tokens = _decoder_tokens("decoder_input_ids", interface)
    first_step = {DECODER_SEQUENCE: 1}
    return interface._replace(ports=[*interface.ports, tokens], further_sizes=(first_step,), has_decoder=True)


def halves(whole: Interface) -> tuple[Interface, Interface]:
    """The encoder and the decoder, at the sizes of the whole."""
    model, ports = whole.call.module, {port.name: port for port in whole.ports}
    tokens = ports.pop("decoder_input_ids")._replace(name="input_ids")
    encoder = Interface(EncoderCall(model, keys=tuple(ports)), list(ports.values()), whole.guessed)
    shape = encoder.call.fresh().run(random_inputs(encoder.ports))["last_hidden_state"].shape
    inputs = [tokens, Port("encoder_hidden_states", FLOAT32, shape, (BATCH, _ENCODER_SEQUENCE, *shape[2:]))]
    if "attention_mask" in ports and "input_ids" in ports:
        mask = mask_port("encoder_attention_mask", shape[:2], (BATCH, _ENCODER_SEQUENCE))
        inputs.append(mask._replace(dtype=ports["attention_mask"].dtype))
    call = DecoderCall(model, keys=tuple(port.name for port in inputs))
    return encoder, Interface(call, inputs, (), whole.further_sizes)


def with_cache(plain: Interface) -> Interface:
    """The same model, taking the keys and values of earlier tokens and giving them on."""
    model: Any = plain.call.module
    parameters = plain.call.parameters()
    attends = "attention_mask" in parameters and parameters.keys() & CACHE_ARGUMENTS
    if not attends or has_decoder(plain.call) or not _is_causal(plain):
        raise UsageError(
            f"--kv-cache is for causal language models that attend, and this is a {type(model).__name__}. Leave it out."
        )
    tokens = plain.ports[0]
    batch, length = tokens.shape
    ports = [tokens, mask_port("attention_mask", (batch, _EXAMPLE_PAST + length), (BATCH, TOTAL_SEQUENCE))]
    if "position_ids" in parameters:
        ports.append(Port("position_ids", INT64, tokens.shape, tokens.axes, (0, EXAMPLE_LENGTH - 1)))
    for layer, cached in enumerate(_cache_layers(plain)):
        for kind, (_, heads, _, width) in (("key", cached.keys.shape), ("value", cached.values.shape)):
            shape, axes = (batch, heads, _EXAMPLE_PAST, width), (BATCH, heads, PAST_SEQUENCE, width)
            ports.append(Port(f"{PAST}.{layer}.{kind}", FLOAT32, shape, axes))
    call = CachedCall(model, keys=tuple(port.name for port in ports))
    steps = ({SEQUENCE: 1}, {PAST_SEQUENCE: 0}, {SEQUENCE: 1, PAST_SEQUENCE: 0})
    cached = Interface(call, ports, plain.guessed, steps)
    _require_same_results(plain, cached)
    return cached


def _decoder_tokens(name: str, interface: Interface) -> Port:
    known = vocabulary(interface.call.module.config)._replace(padding=None, end=None)
    return token_port(name, (1, _DECODER_LENGTH), (BATCH, DECODER_SEQUENCE), known)


def _is_causal(plain: Interface) -> bool:
    """Whether it reads text alone, and the first token's result is the same whatever follows."""
    if plain.ports[0].name != "input_ids" or any(len(port.shape) != 2 for port in plain.ports):
        return False
    tokens = random_inputs(plain.ports[:1])[0]
    whole, start = (_uncached(plain, given) for given in (tokens, tokens[:, :2]))
    return whole.ndim == 3 and _are_close(start, whole[:, :2])


def _uncached(plain: Interface, tokens: Any) -> Any:
    call = replace(plain.call, keys=("input_ids", "attention_mask"))
    return next(iter(call.fresh().run([tokens, np.ones_like(tokens)]).values()))


def _cache_layers(plain: Interface) -> list[Any]:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    model = plain.call.fresh().module
    with guarded("running the model with a cache", "Leave out --kv-cache."), torch.no_grad():
        outputs = model(input_ids=torch.tensor(random_inputs(plain.ports[:1])[0]), use_cache=True)
    layers: list[Any] = next((cache.layers for cache in outputs.values() if isinstance(cache, DynamicCache)), [])
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    layers = [layer for layer in layers if is_plain and layer.keys is not None]
    if not layers or any(layer.keys.ndim != 4 for layer in layers):
        raise UnsupportedError(f"{type(model).__name__} keeps other state than keys and values. Leave out --kv-cache.")
    return layers


def _require_same_results(plain: Interface, cached: Interface) -> None:
    """The export is compared with `cached`, so that must itself compute what the model does without a cache."""
    tokens = random_inputs(plain.ports[:1], [(1, EXAMPLE_LENGTH)])[0]
    past_ports = [port for port in cached.ports if port.name.startswith(PAST)]
    past = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in past_ports]
    steps = []
    for start, stop in ((0, _EXAMPLE_PAST), (_EXAMPLE_PAST, EXAMPLE_LENGTH - 1), (EXAMPLE_LENGTH - 1, EXAMPLE_LENGTH)):
        text = [tokens[:, start:stop], np.ones((1, stop), np.int64), np.arange(start, stop)[None]]
        first, *past = cached.call.fresh().run([*text[: len(cached.ports) - len(past_ports)], *past]).values()
        steps.append(first)
    if not _are_close(np.concatenate(steps, 1), _uncached(plain, tokens)):
        raise UnsupportedError(
            f"{type(plain.call.module).__name__} gives other results step by step than at once. Leave out --kv-cache."
        )


def _are_close(found: Any, wanted: Any) -> bool:
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return found.shape == wanted.shape and np.allclose(found, wanted, rtol=0, atol=_CACHE_TOLERANCE * scale)
