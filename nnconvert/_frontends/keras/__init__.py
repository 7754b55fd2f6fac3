"""Keras's layers and operators, as the release that wrote the file computes them outside training."""

import re
from dataclasses import replace

from nnconvert._frontends.keras import (
    activations,
    attention,
    cells,
    core,
    merging,
    models,
    moving_operators,
    norms,
    operators,
    recurrent,
    shaping,
    windows,
)
from nnconvert._frontends.keras.arguments import Arguments, flattened
from nnconvert._frontends.keras.layouts import LAYER_ROLES, TORCH_NAMES, stored_layouts, torch_forms
from nnconvert._frontends.keras.norms import pixel_range
from nnconvert._frontends.keras.settings import CallRule, KerasSettings, release_of
from nnconvert._frontends.walk import Walk
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module, join

__all__ = ["LAYER_ROLES", "TORCH_NAMES", "pixel_range", "stored_layouts", "torch_forms"]

_LAYERS = activations.LAYERS | core.LAYERS | norms.LAYERS | shaping.LAYERS | windows.LAYERS
_CALLS = attention.CALLS | core.CALLS | merging.CALLS | models.CALLS | recurrent.CALLS
OPERATOR_NAMES = sorted(operators.OPERATORS | moving_operators.OPERATORS)
_OPERATORS = {name.replace("_", ""): rule for name, rule in (operators.OPERATORS | moving_operators.OPERATORS).items()}
_OPERATOR_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
CLASS_NAMES = frozenset({*_LAYERS, *_CALLS, *cells.CLASS_NAMES, *_OPERATOR_LAYERS})
# The layers of one input that hand its mask on; and those that do so in Keras 3 only.
_KEEPING_MASKS = frozenset({"Dense", *activations.LAYERS, *norms.NORMS, *core.DROPOUTS.split()})
_KEEPING_MASKS_IN_3 = ("Identity", "Normalization", "Rescaling")
# TensorFlow's packages whose functions mean what their names say: keras.backend's, for one, do not.
_FUNCTION = re.compile(r"(?:compat\.v1\.(?=transpose|squeeze|pad)|math\.|nn\.|linalg\.|image\.|__operators__\.)?(\w+)")
# Those of TensorFlow 2.0 to 2.3's graph nodes that have no settings.
_PLAIN_NODES = (
    "AddV2 Add Sub Mul RealDiv Maximum Minimum Pow Neg Abs Exp Log Sqrt Square Relu Relu6 Sigmoid Tanh Softplus"
)


def check_supported(module: Module, name: str) -> None:
    if "kind" not in module.attributes:
        raise NeedsCodeError(name, module, "is stored as weights only. If you have its JSON, name that with --graph")
    for path, part in module.named_modules():
        if "kind" in part.attributes and (reason := _obstacle(part)):
            raise NeedsCodeError(join(name, path), part, reason)
    for path, part in module.named_modules():  # a custom layer inside a model is the better explanation
        if "problem" in part.attributes:
            raise NeedsCodeError(join(name, path), part, part.attributes["problem"])


def _obstacle(module: Module) -> str | None:
    settings = module.attributes
    if (release_of(module) or (3,)) < (2,):
        return "was saved by Keras 1, of which nnconvert reads only the weights"
    if module.type == "Lambda":
        return "holds Python code, which nnconvert never runs"
    if _is_operator(module):
        return None if _operator(module) else f"is the operator {_operator_name(module)}, which nnconvert does not know"
    if settings["kind"] == "custom":
        return "is a class of its author's own, whose code the file does not hold"
    if module.type not in CLASS_NAMES:
        return "is a custom class, or one of Keras's whose forward pass nnconvert does not know"
    if "Quantized" in str(settings.get("dtype")) or "_from_" in str(settings.get("dtype")):
        return "is quantized, and Keras then also rounds its inputs as it runs"
    for setting in ("activation", "recurrent_activation"):
        if (stored := settings.get(setting)) and not activations.known_name(module, stored):
            shown = stored.get("config") if isinstance(stored, dict) else stored
            return f"has the custom {setting} {shown[:40] if isinstance(shown, str) else 'function'}"
    return None


def _is_operator(module: Module) -> bool:
    kind = module.attributes["kind"]
    return bool(kind == "operator" or (kind == "layer" and module.type in _OPERATOR_LAYERS))


def _operator_name(module: Module) -> str:
    match module.attributes:
        case {"kind": "layer", "function": str(name)} | {"kind": "layer", "node_def": {"op": str(name)}}:
            return name[:100]
    return module.type


def _operator(module: Module) -> CallRule | None:
    name = _operator_name(module)
    found = _FUNCTION.fullmatch(name)
    if not found or (module.type == "TensorFlowOpLayer" and name not in _PLAIN_NODES.split()):
        return None
    return _OPERATORS.get(found[1].lower().replace("_", ""))


def lower_module(walk: Walk, module: Module, data: Data) -> Data:
    arguments = walk.arguments or Arguments([data], {})
    if "stored_at" in module.attributes:
        module = _shared(walk, module)
    if module.type == "TensorFlowOpLayer":
        arguments = _with_constants(module, arguments)
    layer = KerasSettings(walk, module, arguments)
    result: Data
    if _is_operator(module) and (operator := _operator(module)):
        layer.ignore("function", "node_def", "constants")
        result = operator(layer)
        result = replace(result, mask=None) if isinstance(result, Value) else result
    elif module.type in _LAYERS:
        x = layer.floats(layer.input())
        keeps_mask = module.type in _KEEPING_MASKS or (module.type in _KEEPING_MASKS_IN_3 and not layer.is_before(3))
        result = _LAYERS[module.type](layer, x)
        if result is not x or not keeps_mask:  # Dropout gives its very input, whose mask attention may take away
            result = replace(result, mask=x.mask if keeps_mask else None)
    elif module.type in _CALLS:
        result = _CALLS[module.type](layer)
    else:
        raise walk.b.unsupported("it is only a part of a layer")
    layer.refuse_unread()
    return result


def _shared(walk: Walk, module: Module) -> Module:
    """The place of a shared layer that holds its weights."""
    holder = dict(walk.top.named_modules()).get(module.attributes["stored_at"])
    if holder is None or "saved" not in walk.top.attributes:
        raise walk.b.unsupported(f"its weights are those of {module.attributes['stored_at']}, outside this part")
    return holder


def _with_constants(module: Module, arguments: Arguments) -> Arguments:
    """A graph node's constant inputs are stored by their positions."""
    inputs, constants = list(flattened(arguments.positional)), module.attributes.get("constants")
    for position in ("0", "1"):
        if isinstance(constants, dict) and position in constants:
            inputs.insert(int(position), constants[position])
    return Arguments(inputs, arguments.named)
