"""A timm architecture with the file's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nnconvert._errors import UnsupportedError
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.call import Call, named_tensors
from nnconvert._runtime.hub.building import building
from nnconvert._runtime.hub.config import as_data
from nnconvert._runtime.hub.library_model import Interface
from nnconvert._runtime.hub.ports import image_port
from nnconvert._runtime.load_weights import load_weights
from nnconvert._wording import suggestion

# All that a constructor reads of `pretrained_cfg`. The rest is about data, or says where to fetch weights.
_SHAPING_SETTINGS = ("input_size", "fixed_input_size", "num_classes", "tag")


def build_timm(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> tuple[nn.Module, list[str]]:
    """The model, and notes."""
    config = as_data(config)
    name = config["architecture"]
    with building("timm", name, tensors):
        import timm

        if not timm.is_model(name):
            raise UnsupportedError(
                f"timm {timm.__version__} has no {name}.{suggestion(name, timm.list_models())}\n"
                "Upgrade timm, or give the model's own code with --code."
            )
        stated = (config.get("pretrained_cfg") or {}) | config  # early releases kept all at the top
        settings = {key: stated[key] for key in _SHAPING_SETTINGS if stated.get(key) is not None}
        untagged = {} if "." in name else {"tag": None}  # or it would take the tag of its usual weights
        model = timm.create_model(name, pretrained_cfg_overlay=untagged | settings, **config.get("model_args") or {})
    notes = load_weights(model, tensors, "Check that config.json belongs to these weights.")
    saved, built = config.get("global_pool"), getattr(model, "global_pool", None)
    built = getattr(built, "pool_type", built)
    if saved and isinstance(built, str) and saved != built:
        notes.append(f"timm pools by {built}, though the config says {saved}. It takes global_pool from model_args.")
    return model, notes


class _TimmCall(Call):
    def result(self, *inputs: torch.Tensor) -> Any:
        found = super().result(*inputs)
        gives_classes = self.method == "forward" and bool(getattr(self.module, "num_classes", None))
        return named_tensors({"logits" if gives_classes else "features": found})


def timm_interfaces(model: Any, config: dict[str, Any], method: str) -> list[Interface]:
    """The likeliest first. Arguments that were saved outrank the size that the architecture usually has."""
    channels, *size = model.pretrained_cfg["input_size"]
    arguments = config.get("model_args") or {}
    saved = arguments.get("img_size") or size
    port = image_port(arguments.get("in_chans") or channels, (saved, saved) if isinstance(saved, int) else saved)
    if model.pretrained_cfg.get("fixed_input_size") and not arguments.get("dynamic_img_size"):
        port = port._replace(axes=(port.axes[0], *port.shape[1:]))
    return [Interface(_TimmCall(model, method), [port])]
