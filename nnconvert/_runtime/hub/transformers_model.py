"""A transformers architecture with the file's weights. The library is given neither a path nor a name to load."""

import json
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nnconvert._errors import UnsupportedError
from nnconvert._model.random_inputs import random_inputs
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.call import flatten
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.hub.building import building
from nnconvert._runtime.hub.config import as_data
from nnconvert._runtime.hub.library_model import Interface
from nnconvert._runtime.load_pretrained import Loaded, from_state, lacking_error, torch_state
from nnconvert._wording import suggestion

_ADVICE = "Check that config.json belongs to these weights."


def build_transformers(
    config: dict[str, Any], tensors: Mapping[str, Tensor], *, headless: bool, trusted_code: Path | None
) -> Loaded:
    """`headless` builds the bare encoder, whatever class the config names. `trusted_code` is where `auto_map` leads."""
    data, notes = as_data(config), []
    name = str(next(iter(config.get("architectures") or ()), None) or config.get("model_type"))
    with building("transformers", name, tensors):
        if trusted_code and config.get("auto_map"):
            kind = _own_class(config["auto_map"], None if headless else name, trusted_code)
        else:
            kind = _library_class(config, name, headless)
            if config.get("auto_map"):
                notes.append(f"built transformers' {kind.__name__}; --trust-code runs the folder's own code instead.")
        settings = _config_object(kind, data)
    state = torch_state(tensors)  # not offline: the file may be remote
    with building("transformers", name, tensors):
        loaded = from_state(kind, settings, state, torch.float32, _ADVICE)
    return loaded._replace(notes=[*notes, *loaded.notes])


def require_unused(missing: Collection[str], interface: Interface) -> None:
    """Refuses a model that computes with a tensor which the file lacks. Some are only for training."""
    if not missing:
        return
    call = interface.call
    state = call.module.state_dict(keep_vars=True)
    with guarded("running the model in PyTorch"), _Uses() as uses:
        call.run(random_inputs(interface.ports))
    if needed := [name for name in missing if name in state and id(state[name]) in uses.seen]:
        raise lacking_error(call.module, needed, _ADVICE)


class _Uses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if flatten(result) or result is None:  # asking for a dtype or a size is no use
            self.seen.update(map(id, flatten((args, kwargs))))
        return result


def _library_class(config: dict[str, Any], name: str, headless: bool) -> Any:
    import transformers

    is_known_type = config.get("model_type") in transformers.CONFIG_MAPPING
    if is_known_type and (headless or not config.get("architectures")):
        for mapping in _bare_mappings(headless):
            if kind := mapping.get(transformers.CONFIG_MAPPING[config["model_type"]], None):
                return kind[0] if isinstance(kind, Sequence) else kind
    kind = getattr(transformers, name, None) if name.isidentifier() else None
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if is_model and (is_known_type or not config.get("auto_map")):
        return kind
    if config.get("auto_map"):
        raise UnsupportedError(
            f"its config names {name}, which is code that comes with the model and is not in transformers.\n"
            "If you trust that code, download the folder and add --trust-code."
        )
    raise UnsupportedError(
        f"transformers {transformers.__version__} has no model {name}.{suggestion(name, dir(transformers))}\n"
        "Upgrade transformers, or give the model's own code with --code."
    )


def _bare_mappings(encoder_only: bool) -> Iterator[Any]:
    import transformers

    if encoder_only:
        yield transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    yield transformers.MODEL_MAPPING


def _own_class(auto_map: dict[str, Any], name: str | None, folder: Path) -> Any:
    """The class that the folder's code defines. Code in another repository must be in the Hub's cache already."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    models = {auto: path for auto, path in auto_map.items() if auto.startswith("AutoModel")}
    named = [path for path in models.values() if path.rpartition(".")[2] == name]
    chosen = next(iter(named), None) or models.get("AutoModel") or next(iter(models.values()))
    kind: Any = get_class_from_dynamic_module(chosen, folder)
    if not issubclass(kind, nn.Module):
        raise UnsupportedError(f"its config's auto_map names {chosen}, which is no model.")
    return kind


def _config_object(kind: Any, data: dict[str, Any]) -> Any:
    """Only from a file does the library read its own spelling of infinity, and pick a part's config from a whole."""
    with tempfile.TemporaryDirectory(prefix="nnconvert-") as folder:
        Path(folder, "config.json").write_text(json.dumps(data), "utf-8")
        return kind.config_class.from_pretrained(folder)
