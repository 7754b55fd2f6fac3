"""The library that a model's config names, and the files beside it that tell the rest."""

from typing import Any, Literal, NamedTuple

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._formats.folder_facts import read_json
from nnconvert._formats.hub_names import hub_name
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.source import Source
from nnconvert._wording import quoted


class Named(NamedTuple):
    library: Literal["transformers", "timm"]
    config: dict[str, Any]
    part: str | None = None  # the sub-folder that holds the config and the weights, if the folder itself does not


def named_architecture(checkpoint: Checkpoint) -> Named | None:
    """A file that was named itself goes with the config beside it only if it has the name that a library looks for."""
    contents = checkpoint.contents
    if checkpoint.stored_module or checkpoint.part or contents.is_exported_graph:
        return None
    config: Any = contents.metadata.get("config")
    part = None
    if contents.parts and (modules := sentence_modules(checkpoint)) and modules[0].get("path") in contents.parts:
        part = modules[0]["path"]
        config = contents.parts[part].metadata.get("config")
    elif contents.folder is None and hub_name(contents.files[0].name):
        config = side_config(contents.home, "config.json")
    match config:
        case {"model_type": str(kind)} if kind and not (kind == "timm_wrapper" and "architectures" not in config):
            return Named("transformers", config, part)
        case {"architecture": str()} if config.keys() & {"pretrained_cfg", "input_size", "num_classes"}:
            return Named("timm", config)
        case {"architectures": [str(), *_]}:
            return Named("transformers", config, part)
    return None


def architecture_to_build(checkpoint: Checkpoint) -> Named | None:
    """As `named_architecture`, but it refuses a folder with an adapter, which the library would load on top."""
    if "adapter_config" in checkpoint.contents.metadata and not checkpoint.contents.is_exported_graph:
        raise UnsupportedError(
            "it holds an adapter, and its base model is not fetched. Add the two together first, and use the result:\n"
            f"  nnconvert merge BASE {quoted(checkpoint.path)} -o merged/"
        )
    return named_architecture(checkpoint)


def kv_cache_error() -> UsageError:
    return UsageError("--kv-cache is for a causal language model that is built from its config.json. Leave it out.")


def side_config(folder: Source, name: str) -> dict[str, Any]:
    config = read_json(folder / name, [])
    return config if isinstance(config, dict) else {}


def sentence_modules(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The entries of sentence-transformers' modules.json, where a whole folder was named."""
    folder = checkpoint.contents.folder
    modules = read_json(folder / "modules.json", []) if folder else None
    return [module for module in modules if isinstance(module, dict)] if isinstance(modules, list) else []
