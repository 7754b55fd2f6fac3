"""Which variables a layer has, in Keras's order. A file holds only their positions, or names that vary by release."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnconvert._formats.keras.config import MODELS
from nnconvert._model.module import Module
from nnconvert._model.tensor import Tensor

# Each variable, and the setting that it needs, if any.
_AFFINE = "gamma:scale beta:center"
_RECURRENT = "kernel recurrent_kernel bias:use_bias"
_ROLES = {
    r"Dense|Conv(olution)?[123]D(Transpose)?": "kernel bias:use_bias",
    r"EinsumDense": "kernel bias:bias_axes",
    r"DepthwiseConv[12]D": "depthwise_kernel bias:use_bias",
    r"SeparableConv[12]D": "depthwise_kernel pointwise_kernel bias:use_bias",
    r"(CuDNN)?(LSTM|GRU)(Cell)?|SimpleRNN(Cell)?|ConvLSTM[123]D": _RECURRENT,
    r"(Sync)?BatchNormalization(V[12])?": f"{_AFFINE} moving_mean moving_variance",
    r"(Layer|Group)Normalization": _AFFINE,
    r"RMSNormalization": "scale",
    r"Normalization": "mean variance count",
    r"Embedding": "embeddings",
    r"PReLU": "alpha",
    r"LayerScale": "gamma",
    r"(Additive)?Attention": "scale:use_scale",
}
_ATTENTIONS = ("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention")
_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")


class Variable(NamedTuple):
    module: Module
    role: str
    is_trained: bool


def own_roles(module: Module) -> list[str]:
    """The names of a layer's own variables. Empty for a class that is not known."""
    settings = module.attributes
    if settings.get("kind") != "layer" or (module.type == "Normalization" and settings.get("mean") is not None):
        return []
    if module.type == "LayerNormalization" and settings.get("rms_scaling"):
        return ["gamma"]
    extra = ["concat_score_weight"] if module.type == "Attention" and settings.get("score_mode") == "concat" else []
    return roles_of_class(module.type, settings) + extra


def roles_of_class(class_name: str, settings: dict[str, Any]) -> list[str]:
    """A setting that is not stored counts as on."""
    listed = next((roles for pattern, roles in _ROLES.items() if re.fullmatch(pattern, class_name)), "")
    pairs = (entry.partition(":") for entry in listed.split())
    return [role for role, _, setting in pairs if settings.get(setting, True)]


def add_projections(top: Module) -> None:
    """Gives each attention layer the parts that Keras builds for it, which its config does not list."""
    for _, module in list(top.named_modules()):
        settings = module.attributes
        if module.type in _ATTENTIONS and settings["kind"] == "layer":
            facts = {key: settings[key] for key in ("keras_version", "backend", "kind")}
            config = facts | {"bias_axes": settings.get("use_bias", True), "trainable": settings.get("trainable", True)}
            parts = ["query", "key", *(["gate"] if settings.get("use_gate") else []), "value", "attention_output"]
            module.children = {part: Module("EinsumDense", "keras", attributes=dict(config)) for part in parts}


def variables(module: Module, is_trained: bool = True) -> list[Variable]:
    """Those of a module and of all below it. Keras 3 freezes what a frozen model holds; Keras 2 goes by each layer."""
    if "stored_at" in module.attributes:
        return []
    is_own_trained = is_trained and bool(module.attributes.get("trainable", True))
    found = [Variable(module, role, is_own_trained and role not in _STATISTICS) for role in own_roles(module)]
    is_lenient = module.type in MODELS and (module.attributes["keras_version"] or "3")[0] < "3"
    for child in module.children.values():
        found += variables(child, is_trained if is_lenient else is_own_trained)
    return found


def hold(module: Module, role: str, tensor: Tensor) -> None:
    (module.buffers if role in _STATISTICS else module.parameters)[role] = tensor


def hold_by_path(module: Module, path: Sequence[str], tensor: Tensor) -> None:
    """Keeps a tensor under the file's own name for it, for a layer whose variables are not known."""
    *steps, role = path
    for step in steps:
        module = module.children.setdefault(step, Module("", "keras"))
    while role in module.parameters or role in module.buffers:
        role += "_"
    hold(module, role, tensor)
