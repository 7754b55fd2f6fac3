"""The few values of a Hugging Face, timm, PEFT or diffusers config that say what the model is."""

from collections.abc import Iterator, Mapping
from typing import Any

# The most telling first. The libraries have several names for one size.
_KEYS = (
    *("architectures", "model_type", "architecture", "_class_name", "peft_type", "base_model_name_or_path"),
    *("r", "lora_alpha", "target_modules"),
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "depths"),
    *("hidden_size", "n_embd", "d_model", "dim", "hidden_sizes", "block_out_channels"),
    *("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads", "num_key_value_heads"),
    *("num_experts", "num_local_experts", "vocab_size", "max_position_embeddings", "n_positions"),
    *("image_size", "sample_size", "input_size", "patch_size", "latent_channels", "cross_attention_dim"),
    *("num_classes", "labels", "quant_method", "dtype", "torch_dtype"),
)
_NAMING_KEYS = {"model_type", "architectures", "architecture", "_class_name", "peft_type"}
# Where a config keeps values that its top lacks.
_SECTIONS = ("text_config", "vision_config", "pretrained_cfg", "quantization_config")


def library_configs(metadata: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each config in `metadata` that a library wrote, by its key, cut down to what matters."""
    for key in ("config", "adapter_config", "model_index"):
        config = metadata.get(key)
        if isinstance(config, dict) and config.keys() & _NAMING_KEYS:
            yield key, _highlights(config)


def _highlights(config: dict[str, Any]) -> dict[str, Any]:
    values = config
    for name in _SECTIONS:
        if isinstance(config.get(name), dict):
            values = config[name] | values
    labels = config.get("id2label")
    values = values | {"labels": len(labels) if isinstance(labels, dict) else labels}
    return {key: values[key] for key in _KEYS if values.get(key) is not None}
