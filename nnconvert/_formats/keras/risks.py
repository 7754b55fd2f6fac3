"""What Keras would import or run to build a model from its description."""

import builtins
import re
from collections.abc import Iterator
from typing import Any

from nnconvert._model.risks import Risk, unknown_classes

# Keras has other modules, such as `keras.utils`, whose functions fetch and write files.
_HARMLESS_MODULE = re.compile(
    r"(tf_|tensorflow\.(python\.)?)?keras(\.(src\.)?(legacy\.)?(activations|constraints|dtype_policies|engine|"
    r"initializers|layers|losses|metrics|mixed_precision|models|ops|(backend\.\w+\.)?optimizers|quantizers|"
    r"regularizers|trainers)(\.\w+)*)?"
)
# In older releases a graph may call any function as its layer, and other modules have such as `load_model`.
_OF_HARMLESS_FUNCTIONS = re.compile(r"\.(activations|losses|metrics|ops)(\.|$)")
_HARMLESS_OPERATOR = re.compile(
    r"(math|nn|linalg|__operators__)\.\w+|(compat\.v1\.)?(cast|concat|expand_dims|reshape|shape|split|squeeze|transpose)"
)
# TensorFlow 2.11 to 2.13 saved their own optimizers as custom ones.
_OWN_OPTIMIZER = re.compile(r"Custom>(Adadelta|Adafactor|Adagrad|Adam|AdamW|Adamax|Ftrl|Lion|Nadam|RMSprop|SGD)")
_HOLDS_CODE = {
    **dict.fromkeys(("Lambda", "__lambda__"), "has a Lambda layer, whose Python code loading would run"),
    "TorchModuleWrapper": "has a TorchModuleWrapper, whose pickle loading would run",
    "TFSMLayer": "has a TFSMLayer, which loads a TensorFlow program",
    "TensorFlowOpLayer": "has a TensorFlowOpLayer, which may be any operator of TensorFlow",
}


def read_risks(*descriptions: Any) -> Iterator[Risk]:
    """Keras makes an object of each dict with a `class_name`, wherever it stands."""
    pending = list(descriptions)
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield from _entry_risks(value) if "class_name" in value else ()
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _entry_risks(entry: dict[str, Any]) -> Iterator[Risk]:
    kind, module, config = str(entry["class_name"]), entry.get("module"), entry.get("config")
    name = str(config if kind == "function" else kind)[:200]
    fallback = str(entry.get("registered_name"))[:200]  # what older releases take where the module lacks the name
    if code := _HOLDS_CODE.get(name) or _HOLDS_CODE.get(fallback):
        yield Risk("unknown", code)
    elif isinstance(config, dict) and isinstance(config.get("vocabulary"), str):
        yield Risk("unknown", "has a layer whose vocabulary is a path, which loading would read")
    elif kind in ("TFOpLambda", "SlicingOpLambda"):
        symbol = str(config.get("function") if isinstance(config, dict) else None)[:200]
        yield from unknown_classes([] if _HARMLESS_OPERATOR.fullmatch(symbol) else [f"tf.{symbol}"])
    elif module == "builtins":  # how Keras marks a function that it finds by its name alone
        yield from unknown_classes([f"builtins.{name}"] if hasattr(builtins, name) else [])
    elif module is None:  # an .h5 file imports nothing, but a class may be one that the user has to supply
        is_custom = (">" in name or entry.get("registered_name")) and not _OWN_OPTIMIZER.fullmatch(name)
        yield from unknown_classes([name] if is_custom else [])
    else:
        names = [name, fallback] if fallback.isidentifier() and fallback not in ("None", "function") else [name]
        unknown = (each for each in dict.fromkeys(names) if not _is_harmless(str(module), each))
        yield from unknown_classes(f"{str(module)[:200]}.{each}" for each in unknown)


def _is_harmless(module: str, name: str) -> bool:
    """A name with a dot leads on into another module."""
    is_class = name.lstrip("_")[:1].isupper()
    is_plain = name.isidentifier() and (is_class or _OF_HARMLESS_FUNCTIONS.search(module))
    return bool(is_plain and _HARMLESS_MODULE.fullmatch(module))
