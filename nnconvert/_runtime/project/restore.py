"""A pickled model, restored from its stored attributes on the project's classes. Nothing is unpickled."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional

from nnconvert._errors import UnsupportedError
from nnconvert._model.module import Module
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.tensor import Tensor
from nnconvert._model.traverse import members
from nnconvert._runtime.project.stand_ins import Settings
from nnconvert._runtime.project.substitutes import StoredText
from nnconvert._runtime.rebuild import Rebuilder
from nnconvert._runtime.spec import NN_CLASSES

_DEEPEST_DATA = 12
_FUNCTION_HOMES = ("torch.nn.functional", "torch._C._nn")
_TORCH_FUNCTIONS = ("relu", "tanh", "sigmoid", "softmax", "mean", "sum", "cat", "add", "exp", "abs", "sin")


class Unrestored:
    """An object that only unpickling could make. A model may hold one, such as a logger, but not use it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self()

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            f"the model uses a stored {self._name}, which only unpickling can make.\n"
            "If you trust the file, leave out --code and add --trust-code."
        )

    __iter__ = __getitem__ = __call__


class Restorer(Rebuilder):
    """`find_class` gives the project's nn.Module class of a stored name, or None."""

    def __init__(self, find_class: Callable[[str], type[nn.Module] | None], stored_text: StoredText) -> None:
        super().__init__()
        self._find_class, self._stored_text = find_class, stored_text

    def class_of(self, stored: Module, path: str) -> type[nn.Module]:
        return self._find_class(stored.class_name) or super().class_of(stored, path)

    def data(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            self._stored_text.add(value)
        if isinstance(value, int | float | str | bytes | None | Tensor):
            return value if isinstance(value, bytes) else super().data(value, depth)
        if depth > _DEEPEST_DATA:
            return Unrestored("deeply nested value")
        if isinstance(value, Module):
            return self.module(value, value.type)
        if isinstance(value, GlobalName):
            return self._named(value)
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self.data(item, depth + 1) for item in value)
        if isinstance(value, dict):
            return {self.data(key, depth + 1): self.data(item, depth + 1) for key, item in value.items()}
        return self._object(value, depth) if isinstance(value, Record) else Unrestored(type(value).__name__)

    def _named(self, reference: GlobalName) -> Any:
        package, name = reference
        if package.startswith("torch.nn.modules.") and name in NN_CLASSES:
            return NN_CLASSES[name]
        if package in _FUNCTION_HOMES and getattr(vars(functional).get(name), "__module__", None) in _FUNCTION_HOMES:
            return vars(functional)[name]
        if package == "torch" and (name in _TORCH_FUNCTIONS or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        return self._find_class(str(reference)) or Unrestored(str(reference))

    def _object(self, record: Record, depth: int) -> Any:
        if record.class_name == "torch.device":
            return torch.device("cpu")
        if record.class_name == "builtins.getattr" and record.args[1:] and record.args[1] in _TORCH_FUNCTIONS:
            return vars(torch)[record.args[1]]
        if record.items or record.class_name.endswith(("Namespace", "Config")):
            return Settings(self.data(members(record), depth + 1))
        return Unrestored(record.class_name)
