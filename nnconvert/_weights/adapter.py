"""Reads a LoRA adapter, as PEFT, diffusers and kohya's scripts save one."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UnsupportedError
from nnconvert._formats.parsing.budget import parse_json
from nnconvert._model.arrays import to_array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.names import without_wrappers
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing, shape_text

Config = Mapping[str, Any]

_CONFIG_FILE = "adapter_config.json"
# A model's own state dict has the adapter's name, usually `default`, after the role.
_ROLES = {
    role: re.compile(rf"\.(?:{spellings})$")
    for role, spellings in {
        "down": r"(?:lora_A|lora_down|lora\.down|lora_linear_layer\.down)(?:\.[^.]+)?\.weight|lora_A",
        "up": r"(?:lora_B|lora_up|lora\.up|lora_linear_layer\.up)(?:\.[^.]+)?\.weight|lora_B",
        "embedding down": r"lora_embedding_A(?:\.[^.]+)?",
        "embedding up": r"lora_embedding_B(?:\.[^.]+)?",
        "bias": r"lora_B(?:\.[^.]+)?\.bias",
        "magnitude": r"lora_magnitude_vector(?:\.[^.]+){0,2}",
        "alpha": r"alpha",
    }.items()
}
_OTHER_METHODS = re.compile(r"\.(?:hada_|lokr_|oft_|ia3_|vera_|dora_scale|lora_)[^.]*(?:\.[^.]+){0,2}$")
_PEFT_STEPS = re.compile(r"^base_model\.model\.|(?<![^.])(?:base_layer|modules_to_save\.[^.]+)(?:\.|$)")
_DIFFUSION_PART = re.compile(r"(unet|transformer|text_encoder(?:_[0-9])?|diffusion_model)\.")
# The options that are computed here, or that change nothing in how saved factors are added. Any other must be unset.
_KNOWN_OPTIONS = frozenset(
    (
        *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "lora_bias"),
        *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "bias"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
        *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config", "velora_config", "runtime_config"),
        *("megatron_core", "qalora_group_size", "ensure_weight_tying", "merge_weights"),
    )
)
# PiSSA, OLoRA, LoftQ and their like also change the base's weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_MOST_CHOICES = 4  # groups and repeats in one pattern; with more, or a repeated group, matching could take hours


class Factors(NamedTuple):
    """One layer's change is scale * up @ down."""

    down: Tensor
    up: Tensor
    scale: float
    is_embedding: bool
    bias: Tensor | None  # added to the layer's, at the same scale
    magnitude: Tensor | None  # DoRA's norm for each output


@dataclass
class Lora:
    layers: dict[str, Factors] = field(default_factory=dict)
    saved: dict[str, Tensor] = field(default_factory=dict)  # trained whole, such as a head
    fan_in_fan_out: bool = False  # its layers' matrices are stored [in, out]


def is_adapter(checkpoint: Checkpoint) -> bool:
    marks = _ROLES["down"], _ROLES["embedding down"], _OTHER_METHODS
    return any(mark.search(name) for name in checkpoint.tensors for mark in marks)


def read_adapter(checkpoint: Checkpoint, *, has_ratio: bool, notes: list[str]) -> Lora:
    """Where the files record no scale, `has_ratio` lets the user's stand for it."""
    configs = _configs(checkpoint)
    adapter = Lora(fan_in_fan_out=any(config.get("fan_in_fan_out") for config in configs.values()))
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in checkpoint.tensors.items():
        short = _PEFT_STEPS.sub("", without_wrappers(name))
        role, found = next(((role, found) for role, end in _ROLES.items() if (found := end.search(short))), ("", None))
        if found is None and _OTHER_METHODS.search(short):
            raise UnsupportedError(f"{name} belongs to a kind of adapter that nnconvert does not compute.")
        if found is None and ".original_module." not in name:
            adapter.saved[short] = tensor
        elif found and layers.setdefault(short[: found.start()], {}).setdefault(role, tensor) is not tensor:
            raise UnsupportedError(f"{name} belongs to a second adapter in this file. Pick one with --match.")
    unscaled = []
    for layer, tensors in layers.items():
        if tensors.keys() == {"alpha"}:  # a saved module's own parameter
            adapter.saved[f"{layer}.alpha"] = tensors["alpha"]
            continue
        part = _DIFFUSION_PART.match(layer)
        prefix = part[0] if part and part[0] in configs else ""
        adapter.layers[layer] = _factors(layer, tensors, configs.get(prefix), layer.removeprefix(prefix))
        unscaled += [layer] if prefix not in configs and "alpha" not in tensors else []
    if unscaled and not has_ratio and any(map(_needs_config, checkpoint.tensors)):
        raise UnsupportedError(
            f"its scale is not known, as there is no {_CONFIG_FILE} beside it. "
            "Put that file there, or give lora_alpha / r as --ratio."
        )
    if unscaled:
        notes.append(f"{checkpoint.path.name} records no alpha for {listing(unscaled, 1)}, so its own scale is 1")
    return adapter


def _needs_config(name: str) -> bool:
    """Diffusion models' loaders take alpha to be the rank where none is stored. PEFT has no such default."""
    is_diffusion = _DIFFUSION_PART.match(name) and not name.startswith("transformer.h.")
    return ("lora_A" in name or "lora_embedding_A" in name) and not is_diffusion


def _factors(layer: str, tensors: Mapping[str, Tensor], config: Config | None, own_name: str) -> Factors:
    """`own_name` is the layer's within the model that `config` describes."""
    is_embedding = "embedding down" in tensors
    down, up = (tensors.get(f"embedding {role}" if is_embedding else role) for role in ("down", "up"))
    if down is None or up is None:
        raise UnreadableError(f"{layer} has only one of LoRA's two matrices. Save the adapter again, whole.")
    rank = down.shape[0] if len(down.shape) > 1 else 0
    if not (down.numel and up.numel and up.shape[1:2] == (rank,) and up.numel == up.shape[0] * rank):
        raise UnsupportedError(
            f"the matrices of {layer}, {shape_text(up.shape)} and {shape_text(down.shape)}, make no LoRA product. "
            "Grouped convolutions are not merged, and a sharded training run must gather its weights."
        )
    if config is not None:
        if "r" in config and (stated := _setting(config, "r", "rank_pattern", own_name)) != rank:
            raise UnreadableError(f"{layer} has rank {rank}, and its config says {stated:g}, so that is another's.")
        if bool(config.get("use_dora")) != ("magnitude" in tensors):
            raise UnreadableError(f"the config and the tensors of {layer} disagree on DoRA, so they are not one save.")
    scale = _alpha(layer, tensors, config, own_name, rank)
    scale /= math.sqrt(rank) if config and config.get("use_rslora") else rank
    return Factors(down, up, scale, is_embedding, tensors.get("bias"), tensors.get("magnitude"))


def _alpha(layer: str, tensors: Mapping[str, Tensor], config: Config | None, own_name: str, rank: int) -> float:
    if "alpha" not in tensors:
        return rank if config is None else _setting(config, "lora_alpha", "alpha_pattern", own_name)
    if tensors["alpha"].numel != 1 or tensors["alpha"].dtype.kind == "complex":
        raise UnreadableError(f"{layer}.alpha is not one number. Save the adapter again.")
    return float(to_array(tensors["alpha"]).item())


def _setting(config: Config, key: str, patterns_key: str, layer: str) -> float:
    """As in PEFT, the first pattern that fits the end of the layer's name overrules the general value."""
    patterns = config.get(patterns_key) or {}
    value = next((v for pattern, v in patterns.items() if _compiled(pattern).match(layer)), config.get(key))
    if not isinstance(value, int | float) or not abs(value) < 1e30:
        raise UnreadableError(f"its config gives no number as the {key} of {layer}. Mend it there.")
    return float(value)


@lru_cache(maxsize=1 << 14)  # there may be one for each layer, and `re` keeps only 512
def _compiled(pattern: str) -> re.Pattern[str]:
    if len(re.findall(r"[*+?{(]", pattern)) > _MOST_CHOICES or re.search(r"\)[*+{]", pattern):
        raise UnsupportedError(f"its config's pattern {pattern[:80]!r} is too intricate. List the layers there.")
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, OverflowError) as error:
        raise UnreadableError(f"its config's pattern {pattern[:80]!r} is no regular expression: {error}.") from None


def _configs(checkpoint: Checkpoint) -> dict[str, Config]:
    """Each config under the prefix of the layers that it describes. diffusers keeps one for each part in the header."""
    header = checkpoint.contents.metadata.get("lora_adapter_metadata")
    file = checkpoint.contents.home / _CONFIG_FILE
    configs: dict[str, dict[str, Any]] = {}
    if isinstance(header, str):
        for key, value in _parsed(header, "its lora_adapter_metadata").items():
            part, dot, option = key.rpartition(".")
            configs.setdefault(part + dot, {})[option] = value
    elif file.is_file() and not any(".lora_down." in name for name in checkpoint.tensors):  # kohya's need none
        _limits.HEADER_BYTES.check(file.size)
        configs[""] = _parsed(file.read(0, file.size), _CONFIG_FILE)
    for config in configs.values():
        _check_options(config)
    return dict(configs)


def _parsed(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        config = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"{what} is not valid JSON: {error}. Mend it there.") from None
    if not isinstance(config, dict):
        raise UnreadableError(f"{what} holds no JSON object. Save the adapter again.")
    return config


def _check_options(config: Config) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise UnsupportedError(f"this is an adapter of the type {str(kind)[:40]}, and nnconvert merges only LoRA.")
    if (init := config.get("init_lora_weights")) not in _PLAIN_INITS:
        raise UnsupportedError(
            f"it was trained from init_lora_weights={str(init)[:40]}, which also changes the base model. "
            "Convert it to a plain LoRA with PEFT, or merge it there."
        )
    if unknown := [option for option, value in config.items() if value and option not in _KNOWN_OPTIONS]:
        raise UnsupportedError(f"its config sets {listing(unknown)}, which nnconvert does not compute. Merge in PEFT.")
    if not all(isinstance(config.get(key) or {}, dict) for key in ("rank_pattern", "alpha_pattern")):
        raise UnreadableError("its config's rank_pattern or alpha_pattern is no JSON object. Mend it there.")
