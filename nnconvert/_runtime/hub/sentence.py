"""What sentence-transformers does after its transformer. Its modules are looked up here, and never imported."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from nnconvert._errors import UnsupportedError
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.load_weights import load_weights

ALONE = "Name the weight file in place of the folder, to export the transformer alone."
# Each mode's flag in older configs, in the order in which several are joined.
_POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_EMBEDDING = "sentence_embedding"


class SentenceModule(NamedTuple):
    type: str  # the class's full name, as modules.json has it
    config: dict[str, Any]
    tensors: Mapping[str, Tensor]

    @property
    def kind(self) -> str | None:
        """None for a class from another package."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else None


class SentenceModules(nn.Sequential):
    width: int | None = None  # to which the embedding is cut

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        pooling, *later = self
        embedding: torch.Tensor = pooling(tokens, mask)
        for module in later:
            embedding = module(embedding)
        return embedding[:, : self.width]


def build_sentence_modules(modules: Sequence[SentenceModule], width: object) -> SentenceModules:
    built = []
    for position, module in enumerate(modules):
        features = {module.config.get(key) or _EMBEDDING for key in ("module_input_name", "module_output_name")}
        if module.kind not in _BUILDERS or (module.kind == "Pooling") != (position == 0) or features != {_EMBEDDING}:
            raise UnsupportedError(
                f"its modules.json has {module.type} at place {position + 1}. Only one Pooling, and after it "
                f"Dense, LayerNorm, Dropout and Normalize of the sentence's embedding are computed.\n{ALONE}"
            )
        with guarded(f"building {module.type}", "Check its config.json."):
            built.append(_BUILDERS[module.kind](module.config))
        load_weights(built[-1], module.tensors, f"Check the files of its {module.kind} module.")
    whole = SentenceModules(*built).eval()
    whole.width = width if isinstance(width, int) else None
    return whole


class Pooling(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        if not config:
            raise UnsupportedError(f"the config.json of its Pooling module is missing. Download it too.\n{ALONE}")
        flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self.modes = [modes] if isinstance(modes, str) else modes
        if unknown := [mode for mode in self.modes if mode not in _POOLING_FLAGS]:
            raise UnsupportedError(f"its pooling mode {unknown[0]!r} is none that nnconvert computes.\n{ALONE}")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = mask.to(tokens.dtype).unsqueeze(-1)
        return torch.cat([_pooled(mode, tokens, weights) for mode in self.modes], -1)


def _pooled(mode: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "max":
        return tokens.masked_fill(mask == 0, -torch.inf).amax(1)
    counts = mask.cumsum(1) * mask  # each token's place, from 1, wherever the padding is
    if mode in ("cls", "lasttoken"):
        place = 1 if mode == "cls" else mask.sum(1, keepdim=True)
        return (tokens * mask * (counts == place)).sum(1)
    weights = counts if mode == "weightedmean" else mask
    total = weights.sum(1).clamp(min=1e-9)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        inputs, outputs = config["in_features"], config["out_features"]
        self.linear = nn.Linear(inputs, outputs, config.get("bias", True))
        self.activation = _activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.activation(self.linear(embedding))
        return result + self.residual(embedding) if self.residual else result


def _activation(path: str) -> nn.Module:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in (*nn.modules.activation.__all__, "Identity"):
        raise UnsupportedError(f"its Dense module names the activation {path}, which is none of torch.nn's.\n{ALONE}")
    activation: nn.Module = getattr(nn, name)()
    return activation


class Normalize(nn.Module):
    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return functional.normalize(embedding, dim=-1)


def _layer_norm(config: dict[str, Any]) -> nn.Module:
    holder = nn.Sequential()
    holder.add_module("norm", nn.LayerNorm(config["dimension"]))
    return holder


_BUILDERS: dict[str | None, Any] = {
    "Pooling": Pooling,
    "Dense": Dense,
    "LayerNorm": _layer_norm,
    "Dropout": lambda _: nn.Identity(),
    "Normalize": lambda _: Normalize(),
}
