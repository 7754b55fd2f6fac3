"""The classes whose forward pass is known, and whether a pickled module's is its stock class's and nothing else."""

from collections.abc import Callable
from typing import Any

from nnconvert._frontends.pytorch import pointwise, reshaping, sequences, windows
from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule, stored_hooks, target_of
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._layers.value import Data
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.module import SEQUENTIALS, WRAPPERS, Module, join
from nnconvert._model.record import GlobalName, Record

NN = "torch.nn.modules."
ENCODER = f"{NN}transformer.TransformerEncoder"
ENCODER_LAYER = f"{NN}transformer.TransformerEncoderLayer"
ATTENTION = f"{NN}activation.MultiheadAttention"

CONTAINERS: dict[str, Callable[[PyTorchSettings, Data], Data]] = {
    **dict.fromkeys(SEQUENTIALS, lambda layer, data: layer.walk.run_children(layer.module, data)),
    **dict.fromkeys(WRAPPERS, lambda layer, data: layer.walk.run("module", layer.child("module"), data)),
    f"{NN}linear.Identity": lambda layer, data: data,
    ENCODER: sequences.encoder,
    ENCODER_LAYER: sequences.encoder_layer,
}
LAYERS: dict[str, Rule] = {
    NN + name: rule
    for table in (pointwise.LAYERS, reshaping.LAYERS, sequences.LAYERS, windows.LAYERS)
    for name, rule in table.items()
} | {ATTENTION: sequences.self_attention}
SELF_CONTAINED = {*CONTAINERS, *LAYERS} - {ATTENTION}  # attention takes one input only within an encoder layer


# Why the other classes of torch.nn are refused, by the start of their name.
_STOCK_REASONS = {
    ("Lazy",): "was saved before its first run, so it has no weights yet",
    ("FractionalMaxPool",): "pools at random places, even in evaluation mode",
    ("Module", "Parameter", "Container"): "has no forward pass of its own",
    ("Bilinear", "CosineSimilarity", "PairwiseDistance", "MaxUnpool", "MultiheadAttention", "Transformer"): (
        "takes several inputs, which only code can pass"
    ),
}
_HARMLESS_ATTRIBUTES = frozenset({"_backend", "_forward_hooks", "_forward_pre_hooks", "process_group"})
_NEVER_CALLED = frozenset({"torch.device", "collections.OrderedDict", "argparse.Namespace"})
_MOST_HOOKS = 256
# Parallel wrappers keep many objects for training, so only these count.
_WRAPPER_METHODS = ("forward", "call", "scatter", "gather", "replicate", "parallel_apply")


def check_supported(module: Module, name: str) -> None:
    if module.class_name not in SELF_CONTAINED:
        raise NeedsCodeError(name, module, _class_reason(module))
    _check_instance(module, name)
    if module.class_name not in CONTAINERS:
        return
    for step, child in module.children.items():
        path = join(name, step)
        if (module.class_name, step) == (ENCODER, "layers"):
            _check_part(child, path, "container.ModuleList")
            for index, layer in child.children.items():
                check_supported(layer, join(path, index))
        elif (module.class_name, step) == (ENCODER_LAYER, "self_attn"):
            _check_attention(child, path)
        else:
            check_supported(child, path)


def _check_attention(module: Module, name: str) -> None:
    _check_part(module, name, "activation.MultiheadAttention")
    for step, child in module.children.items():
        check_supported(child, join(name, step))
        if stored_hooks(child, "_forward_pre_hooks"):
            raise NeedsCodeError(
                join(name, step), child, "has a hook that attention never runs, so its weight is stale"
            )


def _check_part(module: Module, name: str, class_name: str) -> None:
    if module.class_name != NN + class_name:
        raise NeedsCodeError(name, module, _class_reason(module))
    _check_instance(module, name)


def _class_reason(module: Module) -> str:
    if module.class_name.startswith(NN):
        for starts, reason in _STOCK_REASONS.items():
            if module.type.startswith(starts):
                return reason
    return f"is of the class {module.class_name}, whose forward pass is code that nnconvert does not have"


def _check_instance(module: Module, name: str) -> None:
    if stored_hooks(module, "_forward_hooks"):
        raise NeedsCodeError(name, module, "has a forward hook, which is code that the file lacks")
    pre_hooks = stored_hooks(module, "_forward_pre_hooks")
    if len(pre_hooks) > _MOST_HOOKS or not all(map(target_of, pre_hooks)):
        raise NeedsCodeError(name, module, "has a forward pre-hook, which is code that the file lacks")
    for attribute, value in module.attributes.items():
        if attribute == "forward" or _may_be_code(module, attribute, value):
            raise NeedsCodeError(name, module, f"has its own `{attribute}`, which is code that the file lacks")


def _may_be_code(module: Module, attribute: str, value: Any) -> bool:
    if (module.class_name, attribute) == (ENCODER_LAYER, "activation"):
        return not isinstance(value, GlobalName) or str(value) not in sequences.FUNCTIONS
    if not isinstance(value, Record | GlobalName | Module) or attribute in _HARMLESS_ATTRIBUTES:
        return False
    if module.class_name in WRAPPERS:
        return any(word in attribute for word in _WRAPPER_METHODS)
    if isinstance(value, GlobalName):
        return value.module != "torch" or value.name not in BY_NAME
    return not isinstance(value, Record) or value.class_name not in _NEVER_CALLED
