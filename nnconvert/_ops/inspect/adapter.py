"""What a LoRA adapter says about itself, as PEFT, diffusers, kohya's scripts and llama.cpp write one."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint

# The matrix that leads down to the rank. Its first axis is the rank.
_DOWN_ENDINGS = ("lora_A", "lora_embedding_A", "lora_down", "lora.down", "lora_a", "lora_linear_layer.down")
_BASE_MODEL_KEYS = (
    *("base_model_name_or_path", "ss_sd_model_name", "ss_base_model_version"),
    *("general.base_model.0.repo_url", "general.base_model.0.name"),
)
_ALPHA_KEYS = ("lora_alpha", "ss_network_alpha", "adapter.lora.alpha")


@brief
@dataclass(frozen=True)
class Adapter:
    base_model: str | None
    rank: int  # the commonest
    ranks: list[int]  # all that its layers have
    alpha: float | None
    layers: int


def describe_adapter(checkpoint: Checkpoint) -> Adapter | None:
    """The ranks are those of the tensors. None for a file with no adapter in it."""
    ranks = [
        tensor.shape[0]
        for name, tensor in checkpoint.tensors.items()
        if "lora" in name and len(tensor.shape) > 1 and any(f"{end}." in f"{name}." for end in _DOWN_ENDINGS)
    ]
    if not ranks:
        return None
    facts = checkpoint.contents.metadata | _config(checkpoint)
    base_model = next((facts[key] for key in _BASE_MODEL_KEYS if facts.get(key) and isinstance(facts[key], str)), None)
    distinct = sorted(set(ranks))
    return Adapter(base_model, max(distinct, key=ranks.count), distinct, _alpha(facts), len(ranks))


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    from nnconvert._formats.folder_facts import read_json

    config = checkpoint.contents.metadata.get("adapter_config")
    if config is None and checkpoint.path.name.startswith("adapter_model."):
        config = read_json(checkpoint.contents.home / "adapter_config.json", [])
    return config if isinstance(config, dict) else {}


def _alpha(facts: dict[str, Any]) -> float | None:
    for key in _ALPHA_KEYS:
        with suppress(KeyError, TypeError, ValueError, OverflowError):  # kohya writes 'None'
            return float(facts[key])
    return None
