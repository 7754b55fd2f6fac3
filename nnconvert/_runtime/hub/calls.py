"""A transformers model, or one half of it, called with plain tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nnconvert._runtime.call import Call, flatten
from nnconvert._runtime.replacing import replacing

PAST = "past_key_values"
CACHE_ARGUMENTS = ("cache", PAST)  # the library has renamed it, and not in every model
_TOPK = torch.topk


@dataclass(frozen=True)
class ModelCall(Call):
    """Inputs go in under `keys`, and the model's own outputs come out."""

    def result(self, *inputs: torch.Tensor) -> Any:
        with replacing(torch, "topk", _sorted_topk):
            return self.outputs(dict(zip(self.keys, inputs, strict=True)))

    def outputs(self, named: dict[str, Any]) -> Any:
        found = self.with_arguments(named, use_cache=False)
        if not isinstance(found, Mapping):
            return found
        return {key: value for key, value in found.items() if not isinstance(value, Mapping)}  # its parts' own

    def with_arguments(self, named: dict[str, Any], **options: Any) -> Any:
        """What the method returns. Of the `options` it gets those that it has."""
        function = self.module if self.method == "forward" else getattr(self.module, self.method)
        parameters = self.parameters()
        return function(**named, **{key: value for key, value in options.items() if key in parameters})


class CachedCall(ModelCall):
    def outputs(self, named: dict[str, Any]) -> Any:
        from transformers import DynamicCache

        # Without a config it keeps all of the past, and the masks apply any sliding window.
        cache: Any = DynamicCache()
        past = [named.pop(key) for key in self.keys if key.startswith(f"{PAST}.")]
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        argument = next(name for name in CACHE_ARGUMENTS if name in self.parameters())
        outputs = _first(self.module(**named, **{argument: cache}, use_cache=True))
        for layer, present in enumerate(cache.layers):
            outputs |= {f"present.{layer}.key": present.keys, f"present.{layer}.value": present.values}
        return outputs


class EncoderCall(ModelCall):
    def outputs(self, named: dict[str, Any]) -> Any:
        model: Any = self.module
        return {"last_hidden_state": flatten(model.get_encoder()(**named))[0]}


class DecoderCall(ModelCall):
    def outputs(self, named: dict[str, Any]) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        arguments = {
            "decoder_input_ids": named["input_ids"],
            "encoder_outputs": BaseModelOutput(last_hidden_state=named["encoder_hidden_states"]),
        }
        if "encoder_attention_mask" in named:
            arguments["attention_mask"] = named["encoder_attention_mask"]
        return _first(self.with_arguments(arguments, use_cache=False))


class SentenceCall(ModelCall):
    def outputs(self, named: dict[str, Any]) -> Any:
        model: Any = self.module
        found = super().outputs(named)
        return found | {"sentence_embedding": model.sentence_modules(flatten(found)[0], named["attention_mask"])}


def _sorted_topk(*args: Any, **options: Any) -> Any:
    """Routers take their experts in any order, and torch and onnxruntime would each pick another."""
    return _TOPK(*args, **{name: value for name, value in options.items() if name != "sorted"})


def _first(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The logits, or without a head the hidden state."""
    name = "logits" if "logits" in outputs else next(iter(outputs))
    return {name: outputs[name]}
