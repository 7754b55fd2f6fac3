"""Real torch.nn modules from stored ones. Only the tables here decide what is made: no stored name is imported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from nnconvert._errors import UnsupportedError
from nnconvert._model.module import SEQUENTIALS, WRAPPERS, Module, join
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.old_releases import bring_up_to_date
from nnconvert._runtime.spec import NN_CLASSES
from nnconvert._runtime.tensors import TensorLoader

# Classes outside torch.nn's public list, with the class that has the same forward pass.
_SAME_AS: dict[str, type[nn.Module]] = {
    "torch.nn.modules.linear.NonDynamicallyQuantizableLinear": nn.Linear,
    "torch.nn.modules.linear._LinearWithBias": nn.Linear,
    **dict.fromkeys((*SEQUENTIALS, *WRAPPERS), nn.Sequential),
}
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "torch.nn.functional.relu": functional.relu,
    "torch.nn.functional.gelu": functional.gelu,
    "torch._C._nn.gelu": functional.gelu,
}
_PRUNERS = (
    prune.Identity,
    prune.RandomUnstructured,
    prune.L1Unstructured,
    prune.RandomStructured,
    prune.LnStructured,
    prune.CustomFromMask,
    prune.PruningContainer,
)
_PRE_HOOKS: dict[str, Any] = {
    f"{hook.__module__}.{hook.__name__}": hook for hook in (WeightNorm, SpectralNorm, *_PRUNERS)
}
_NOT_DATA = object()


def rebuild(module: Module) -> nn.Module:
    """In evaluation mode and the stored dtypes. A shared module becomes one for each place, with tied tensors."""
    return Rebuilder().module(module, "").eval()


class Rebuilder:
    def __init__(self) -> None:
        self._load = TensorLoader()
        self._parameters: dict[int, nn.Parameter] = {}

    def module(self, stored: Module, path: str) -> nn.Module:
        kind = self.class_of(stored, path)
        built = kind.__new__(kind)
        nn.Module.__init__(built)
        for name, value in stored.attributes.items():
            data = _NOT_DATA if name in vars(built) else self.data(value, 0)
            hides_method = callable(getattr(kind, name, None)) and name != "type"  # YOLO labels its layers so
            if hides_method or (data is _NOT_DATA and name == "activation"):
                raise _cannot(path, f"its {name} is replaced by other code")
            if data is not _NOT_DATA:
                vars(built)[name] = data
        built._parameters.update({name: self._parameter(tensor) for name, tensor in stored.parameters.items()})
        built._buffers.update({name: self._load(tensor) for name, tensor in stored.buffers.items()})
        built._modules.update({name: self.module(child, join(path, name)) for name, child in stored.children.items()})
        if _hooks(stored, "_forward_hooks"):
            raise _cannot(path, "it has a forward hook")
        for hook in _hooks(stored, "_forward_pre_hooks"):
            built.register_forward_pre_hook(self._pre_hook(hook, path))
        try:
            bring_up_to_date(built, stored.attributes.keys())
        except (AttributeError, KeyError, TypeError) as error:
            raise _cannot(path, f"its stored state is incomplete ({error})") from error
        return built

    def _parameter(self, tensor: Tensor) -> nn.Parameter:
        values = self._load(tensor)
        is_trained = values.is_floating_point() and tensor.requires_grad is not False
        return self._parameters.setdefault(id(values), nn.Parameter(values, is_trained))

    def _pre_hook(self, stored: object, path: str) -> Any:
        if not isinstance(stored, Record) or stored.class_name not in _PRE_HOOKS:
            raise _cannot(path, "it has a forward pre-hook")
        hook = object.__new__(_PRE_HOOKS[stored.class_name])
        vars(hook).update({name: v for name, v in stored.fields.items() if isinstance(v, int | float | str | None)})
        return hook

    def data(self, value: Any, depth: int) -> Any:
        if isinstance(value, int | float | str | None):
            return value
        if isinstance(value, Tensor):
            return self._load(value)
        if isinstance(value, GlobalName):
            return _FUNCTIONS.get(str(value), _NOT_DATA)
        if type(value) not in (list, tuple) or depth > 1:  # no layer's setting nests deeper
            return _NOT_DATA
        items = [self.data(item, depth + 1) for item in value]
        return _NOT_DATA if any(item is _NOT_DATA for item in items) else type(value)(items)

    def class_of(self, stored: Module, path: str) -> type[nn.Module]:
        if stored.framework == "pytorch":
            if stored.class_name in _SAME_AS:
                return _SAME_AS[stored.class_name]
            if stored.class_name.startswith("torch.nn.modules.") and stored.type in NN_CLASSES:
                return NN_CLASSES[stored.type]
        raise _cannot(path, f"{stored.class_name or 'a bare state dict'} is no pickled class of torch.nn")


def _hooks(stored: Module, table: str) -> list[object]:
    hooks = stored.attributes.get(table) or {}
    return list((hooks.items if isinstance(hooks, Record) else hooks).values())


def _cannot(path: str, why: str) -> UnsupportedError:
    return UnsupportedError(f"{path or 'the top module'} cannot be rebuilt in PyTorch: {why}.")
