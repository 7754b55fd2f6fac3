"""Calls a candidate with one set of arguments, and measures how far the result is from the checkpoint."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from nnconvert._model.names import without_wrappers
from nnconvert._model.placement import COUNTER
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._runtime.foreign_code import CodeError, guarded
from nnconvert._runtime.load_weights import is_spare_in
from nnconvert._runtime.project.fence import fenced
from nnconvert._runtime.project.hollow import Hollow, hollow
from nnconvert._runtime.project.stand_ins import Settings

BUILD_SECONDS = 60
_ABOUT_META = re.compile(r"(?i:meta)|device|Input type|set_data")
_BASES = ("Module", "LightningModule", "AbsentModule")
_BOOKKEEPING = set(vars(nn.Module()))


class Fields(dict[str, Any]):
    """The attributes of an object of the project's own, such as a dataclass, so that they can be changed one by one."""

    def __init__(self, template: object, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.template = template


class Gap(NamedTuple):
    shapes: dict[str, Shape]  # of the model's tensors
    missing: frozenset[str]  # from the file
    extra: frozenset[str]  # learnt tensors that the model has no place for
    spare: frozenset[str]  # others that it has no place for
    reshaped: frozenset[str]


@contextmanager
def trying(doing: str, root: Path, seconds: float) -> Iterator[None]:
    with guarded(doing), fenced(root, seconds):
        yield


def built(
    make: Callable[..., Any], values: Mapping[str, Any], root: Path, *modes: AbstractContextManager[Any]
) -> nn.Module:
    with trying("building it", root, BUILD_SECONDS), ExitStack() as stack:
        arguments = {name: _as_argument(value, (name,)) for name, value in values.items()}
        for mode in modes:
            stack.enter_context(mode)
        result = make(**arguments)
        model = result[0] if isinstance(result, tuple) and result else result  # as in `return model, input_size`
        if not isinstance(model, nn.Module):
            raise TypeError(f"it gives a {type(result).__name__}, not a torch.nn.Module")
    return model


def gap_of(make: Callable[..., Any], values: Mapping[str, Any], root: Path, tensors: Mapping[str, Tensor]) -> Gap:
    """`tensors` are named without wrappers' steps. Raises CodeError if the call fails."""
    try:
        model = built(make, values, root, Hollow(on_meta=True), hollow(True))
    except CodeError as error:
        if not _ABOUT_META.search(str(error)):
            raise
        model = built(make, values, root, Hollow(on_meta=False), hollow(True))
    with guarded("listing its tensors"):
        state = model.state_dict(keep_vars=True)
    places = {
        without_wrappers(name): x
        for name, x in state.items()
        if isinstance(x, torch.Tensor) and not name.endswith(COUNTER)
    }
    shapes = {name: tuple(place.shape) for name, place in places.items() if not nn.parameter.is_lazy(place)}
    filled = {id(place) for name, place in places.items() if name in tensors}
    unused = {name: tensor for name, tensor in tensors.items() if name not in places}
    spare = frozenset(name for name in unused if is_spare_in(model, name, unused))
    return Gap(
        shapes,
        frozenset(name for name, place in places.items() if id(place) not in filled),
        frozenset(unused.keys() - spare),
        frozenset(name for name in spare if not name.endswith(COUNTER)),
        frozenset(name for name, shape in shapes.items() if name in tensors and tensors[name].shape != shape),
    )


def is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def is_module(value: object) -> bool:
    return isinstance(value, nn.Module)


def has_method(model: nn.Module, name: str) -> bool:
    """Not as a placeholder, such as that of a base class. A part counts, since it can be called."""
    owner = next((kind for kind in type(model).__mro__ if name in vars(kind)), nn.Module)
    if getattr(getattr(vars(owner).get(name), "__code__", None), "co_names", None) == ("NotImplementedError",):
        return False
    return name in vars(model) or name in model._modules or owner.__name__ not in _BASES


def make_up(model: nn.Module) -> list[Any] | None:
    """Its classes and settings. Models with the same, and the same weights, compute the same. None if it holds more."""
    found: list[Any] = []
    for name, module in model.named_modules():
        own = {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._non_persistent_buffers_set
            or not _is_plain(list(own.values()))
        ):
            return None
        found.append((name, type(module), {} if isinstance(module, nn.modules.dropout._DropoutNd) else own))
    return found


def _is_plain(value: object) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str | None)
    )


def _as_argument(value: Any, path: tuple[Any, ...]) -> Any:
    """A fresh copy, since constructors change what they are given."""
    if isinstance(value, dict):
        items = {key: _as_argument(item, (*path, key)) for key, item in value.items()}
        if not isinstance(value, Fields):
            return Settings(items, path) if type(value) is dict else copy.deepcopy(value)
        instance = copy.copy(value.template)
        vars(instance).update(items)
        return instance
    if type(value) in (list, tuple):
        return type(value)(_as_argument(item, (*path, index)) for index, item in enumerate(value))
    return copy.deepcopy(value) if isinstance(value, nn.Module) else value
