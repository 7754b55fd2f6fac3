"""A new model from a spec, with seeded weights."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from nnconvert._errors import UsageError
from nnconvert._runtime.spec import build_spec, build_spec_file

_LINEAR_STD = 0.01


def fresh_model(spec: Path | dict[str, Any], init: str, seed: int, trust_code: bool) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers go on as they would have
        torch.default_generator.manual_seed(seed % 2**64)
        model = build_spec_file(spec, trust_code) if isinstance(spec, Path) else build_spec(spec, trust_code)
        if init == "xavier":
            require_sizes(model)
            _xavier(model)
    return model


def require_sizes(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} belongs to a Lazy layer, so it has no size yet. Use the class without Lazy.")


def _xavier(model: nn.Module) -> None:
    for _, module in model.named_modules():
        if isinstance(module, _ConvNd):
            nn.init.xavier_uniform_(module.weight, nn.init.calculate_gain("relu"))
        elif isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=_LINEAR_STD)
        elif isinstance(module, _BatchNorm) and module.affine:
            nn.init.ones_(module.weight)
        for name, parameter in module.named_parameters(recurse=False):
            if "bias" in name.split("_"):
                nn.init.zeros_(parameter)
