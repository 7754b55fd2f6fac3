"""A file's contents as the objects that torch works with, and such objects as a file."""

import argparse
from collections import Counter, OrderedDict
from collections.abc import Hashable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch

from nnconvert import _limits
from nnconvert._errors import UsageError
from nnconvert._model.module import Module, join
from nnconvert._model.record import GlobalName, Record, StateDict
from nnconvert._model.tensor import Tensor
from nnconvert._model.traverse import members
from nnconvert._runtime.foreign_code import reason
from nnconvert._runtime.tensors import to_torch


class StateMaker:
    """Only the types named here are ever made. What is shared or cyclic in the file stays so."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self._made: dict[int, Any] = {}

    def make(self, value: Any, depth: int = 0) -> Any:
        _limits.TREE_DEPTH.check(depth)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, GlobalName):
            dtype = vars(torch).get(value.name) if value.module == "torch" else None
            return dtype if isinstance(dtype, torch.dtype) else str(value)
        if not isinstance(value, dict | list | tuple | set | frozenset | Record | Module):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._container(value, depth + 1)
        return self._made[id(value)]

    def _tensor(self, tensor: Tensor) -> torch.Tensor:
        if tensor.place not in self._tensors:
            loaded = to_torch(tensor)
            self._tensors[tensor.place] = loaded if loaded.is_meta else loaded.to(self._device)
        return self._tensors[tensor.place]

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, Module):
            named = ((path, module.own_tensors()) for path, module in value.named_modules())
            return {join(path, leaf): self._tensor(tensor) for path, own in named for leaf, tensor in own.items()}
        if isinstance(value, tuple | set | frozenset):
            make = self.make if type(value) is tuple else self._key
            return type(value)(make(item, depth) for item in value)
        if isinstance(value, list) or (isinstance(value, Record) and _is_sequence(value)):
            items = self._made[id(value)] = []
            items += [self.make(item, depth) for item in members(value).values()]
            return items
        if isinstance(value, Record) and (known := _known_object(value)) is not None:
            return known
        if isinstance(value, Record) and not (value.items or value.fields):
            return self.make(value.args, depth)
        return self._mapping(value, depth)

    def _mapping(self, value: Any, depth: int) -> Any:
        made = self._made[id(value)] = _empty_mapping(value)
        entries = made if isinstance(made, dict) else vars(made)
        entries.update({self._key(key, depth): self.make(item, depth) for key, item in members(value).items()})
        if isinstance(value, StateDict) and value.versions is not None:
            vars(made)["_metadata"] = self.make(value.versions, depth)
        return made

    def _key(self, key: Any, depth: int) -> Any:
        """An unknown object would become a dict, which can be no key, so it stays an inert record."""
        made = self.make(key, depth)
        try:
            hash(made)
        except TypeError:
            return key
        return made


def save(value: object, path: Path) -> None:
    # Through our own file, so that a full disk is an OSError, and the bytes do not depend on the name.
    with path.open("wb") as file:
        try:
            torch.save(value, file)
        except Exception as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            if isinstance(error, OSError | MemoryError):
                raise
            raise UsageError(f"torch cannot save this: {reason(error)}") from error


def _is_sequence(record: Record) -> bool:
    """A kind of list, or an object whose state has no names."""
    return bool(record.elements) or not (record.items or record.fields or isinstance(record.state, dict | None))


def _empty_mapping(like: object) -> Any:
    if isinstance(like, Record) and like.class_name in ("argparse.Namespace", "types.SimpleNamespace"):
        return argparse.Namespace()
    if isinstance(like, Counter):  # MultiStepLR calls its methods
        return Counter()
    return OrderedDict() if isinstance(like, StateDict) else {}


def _known_object(record: Record) -> object:
    if not all(isinstance(argument, str | int) for argument in record.args):
        return None
    if record.class_name.startswith("pathlib."):
        return (PureWindowsPath if "Windows" in record.class_name else PurePosixPath)(*map(str, record.args))
    return ":".join(map(str, record.args)) if record.class_name == "torch.device" else None
