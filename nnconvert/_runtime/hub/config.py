"""A config as mere data: without the fields that would make a library download, import or unpickle something."""

import re
from typing import Any

from nnconvert._errors import UnsupportedError

# None of these says what the model computes. They name code, kernels, other files, or how it was last loaded.
_DROPPED = {
    *("auto_map", "custom_pipelines", "trust_remote_code", "use_kernels", "kernel_config", "allow_all_kernels"),
    *("attn_implementation", "experts_implementation", "fusion_config", "distributed_config"),
    *("name_or_path", "transformers_weights", "configuration_files", "gguf_file", "use_pretrained_backbone"),
    *("dtype", "torch_dtype", "return_dict", "torchscript"),
}
_PLAIN_ATTENTION = ("eager", "sdpa")  # these two are torch's, and can differ, as for Gemma's capped scores
_NAMES_OF_MODELS = ("architecture", "backbone")
_ARGUMENTS_FOR_TIMM = ("model_args", "backbone_kwargs")
_LOADING_ARGUMENT = re.compile(r"pretrained.*|checkpoint_path|cache_dir|device|dtype")
_MOST_LAYERS = 10_000  # configs make lists of this length


def as_data(value: Any) -> Any:
    """The config that a library may be given. Raises UnsupportedError where leaving a field out would not do."""
    if isinstance(value, list):
        return [as_data(item) for item in value]
    if not isinstance(value, dict):
        return value
    for key, item in value.items():
        _check(key, item, value)
    return {key: _field(key, item) for key, item in value.items() if _is_kept(key, item)}


def _is_kept(key: str, value: object) -> bool:
    if key == "attn_implementation" and value in _PLAIN_ATTENTION:
        return True
    return key.lstrip("_").removesuffix("_internal") not in _DROPPED


def _field(key: str, value: Any) -> Any:
    if key in _ARGUMENTS_FOR_TIMM and isinstance(value, dict):
        return as_data({name: item for name, item in value.items() if not _LOADING_ARGUMENT.fullmatch(name)})
    return value if key in ("id2label", "label2id") else as_data(value)


def _check(key: str, value: object, config: dict[str, Any]) -> None:
    if key == "quantization_config" and value:
        method = value.get("quant_method") if isinstance(value, dict) else None
        raise UnsupportedError(
            f"its config says that the weights are quantized{f' ({method})' if method else ''}, "
            "and only plain weights are built into a model.\n"
            "Use the unquantized model. For float8, --safetensors --dtype f32 -o FOLDER/ writes one."
        )
    is_described_here = key == "backbone" and config.get("backbone_config")
    if key in _NAMES_OF_MODELS and isinstance(value, str) and re.search(r"[:/\\]", value) and not is_described_here:
        raise UnsupportedError(
            f"its config takes the {key} from {value!r}, and nothing that a config names is fetched.\n"
            "Load the model with its library once and save it again, which writes the whole config."
        )
    if re.search(r"layers?$", key) and isinstance(value, int) and value > _MOST_LAYERS:
        raise UnsupportedError(f"its config has {key}={value:,}, and the limit is {_MOST_LAYERS:,}.")
