"""Which of a module's settings are worth showing: about those that torch prints."""

from typing import Any

from nnconvert._model.module import Module

_LONGEST_TEXT, _LONGEST_LIST = 80, 8
_NOISE = frozenset({"training", "inplace", "transposed", "output_device", "head_dim", "activation_relu_or_gelu"})
_DEFAULTS: dict[str, object] = {
    "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1, "padding_mode": "zeros",
    "ceil_mode": False, "return_indices": False, "count_include_pad": True,
    "eps": 1e-5, "momentum": 0.1, "affine": True, "elementwise_affine": True, "track_running_stats": True,
    "scale_grad_by_freq": False, "sparse": False, "approximate": "none", "start_dim": 1, "end_dim": -1,
    "bias": True, "batch_first": False, "bidirectional": False, "dropout": 0, "proj_size": 0, "num_layers": 1,
    "add_zero_attn": False, "norm_first": False,
}  # fmt: skip
# Where one kind of layer differs, by a part of its class name.
_DEFAULTS_BY_KIND: dict[str, dict[str, object]] = {
    "Conv": {"stride": 1},
    "Embedding": {"norm_type": 2},
    "InstanceNorm": {"affine": False, "track_running_stats": False},
    "ReLU": {"threshold": 0, "value": 0},
    "LSTM": {"mode": "LSTM"},
    "GRU": {"mode": "GRU"},
}


def shown_options(module: Module) -> dict[str, Any]:
    defaults = _defaults(module)
    options = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in module.attributes.items()
        if not name.startswith("_")
        and name not in _NOISE
        and _is_plain(value)
        and not _is_default(value, name, defaults)
    }
    if "weight" in module.parameters and module.attributes.get("bias", True) is None:
        options["bias"] = False
    return options


def _defaults(module: Module) -> dict[str, object]:
    if not module.class_name.startswith("torch.nn."):
        return {}
    return next((_DEFAULTS | own for kind, own in _DEFAULTS_BY_KIND.items() if kind in module.type), _DEFAULTS)


def _is_default(value: Any, name: str, defaults: dict[str, object]) -> bool:
    return name in defaults and all(part == defaults[name] for part in _parts(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT
    parts = _parts(value)
    is_short = 0 < len(parts) <= _LONGEST_LIST
    return is_short and all(isinstance(x, int | float | None) for x in parts) and any(x is not None for x in parts)


def _parts(value: Any) -> Any:
    return value if type(value) in (tuple, list) else (value,)
