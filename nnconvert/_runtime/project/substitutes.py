"""What a project's code gets in place of the library calls that would load, fetch, compile or evaluate."""

import builtins
import collections.abc
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from nnconvert import _limits
from nnconvert._errors import NnconvertError, UsageError
from nnconvert._model.module import Module
from nnconvert._model.record import Record
from nnconvert._model.tensor import Tensor
from nnconvert._model.traverse import members
from nnconvert._runtime.project.fence import NoWeights, RefusedError, no_weights
from nnconvert._runtime.project.stand_ins import Settings, parser_of_defaults
from nnconvert._runtime.tensors import to_torch

_WORD = re.compile(r"[^\W\d]\w*")
_DEEPEST_DATA = 12
_SETTINGS_CLASSES = ("easydict.EasyDict", "yacs.config.CfgNode", "munch.Munch", "addict.Dict", "attrdict.AttrDict")
_IDLE = (
    *("os.makedirs", "os.mkdir", "time.sleep"),
    *("torch.set_default_tensor_type", "torch.set_default_device", "torch.set_num_threads"),
)
_DOWNLOADS = ("torch.hub.load_state_dict_from_url", "torch.utils.model_zoo.load_url")
# These import or run what a text names, past the checks on a project's own `eval` and imports.
RESOLVERS = (
    *("pydoc.locate", "pkgutil.resolve_name", "runpy.run_module", "runpy.run_path"),
    *(f"hydra.utils.{name}" for name in ("instantiate", "call", "get_class", "get_method", "get_object")),
)
PYTHON2_BUILTINS = {
    "xrange": range,
    "unicode": str,
    "basestring": str,
    "long": int,
    "reduce": functools.reduce,
    "_classic_division": lambda a, b: a // b if type(a) is type(b) is int else a / b,
}


class StoredCodeError(UsageError):
    """The project would evaluate or import text from the checkpoint."""


class StoredText:
    """The words of all the text that came from a checkpoint. Cutting or joining text keeps its words."""

    def __init__(self, trust_code: bool) -> None:
        self._trust_code = trust_code
        self._words: set[str] = set()
        self._names: set[str] = set()

    def add(self, text: str) -> None:
        self._words.update(_WORD.findall(text.lower()))

    def add_key(self, key: str) -> None:
        """A plain name counts only as a whole text, since the project's own formulas name its settings too."""
        if key.isidentifier():
            self._names.add(key)
        else:
            self.add(key)

    def check(self, text: object, own_code: str) -> None:
        """Refuses `text` as code if it may be the checkpoint's. A string in the file's `own_code` is not."""
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        if self._trust_code or not isinstance(text, str) or f'"{text}"' in own_code or f"'{text}'" in own_code:
            return
        if text in self._names or self._words.intersection(_WORD.findall(text.lower())):
            raise StoredCodeError(
                f"the project's code would evaluate or import {text[:60]!r}, which comes from the checkpoint.\n"
                "If you trust the file, add --trust-code."
            )


class Shadow(ModuleType):
    """A real module, but for the names that `substitutes` holds."""

    def __init__(self, real: Any, name: str, substitutes: Mapping[str, object]) -> None:
        super().__init__(name)
        self._real, self._substitutes = real, substitutes

    def __getattr__(self, name: str) -> Any:
        full = f"{self.__name__}.{name}"
        if full in self._substitutes:
            return self._substitutes[full]
        value = getattr(self._real, name)
        return shadowed(value, full, self._substitutes)


def shadowed(module: Any, name: str, substitutes: Mapping[str, object]) -> Any:
    return Shadow(module, name, substitutes) if any(key.startswith(f"{name}.") for key in substitutes) else module


def library_substitutes(options: Mapping[str, object], load: Callable[..., Any]) -> dict[str, object]:
    """By full name. Some are names that their library has dropped since the project was written."""
    return {
        "argparse.ArgumentParser": parser_of_defaults(options),
        "torch.load": load,
        "torch.hub.load": _from_torchvision,
        "torch.jit.load": _no_torchscript,
        "torch.jit.ScriptModule": nn.Module,
        **dict.fromkeys(("torch.jit.script", "torch.jit.script_method", "torch.compile"), _uncompiled),
        **dict.fromkeys(_DOWNLOADS, no_weights),
        **dict.fromkeys(_IDLE, lambda *_, **__: None),
        **dict.fromkeys(_SETTINGS_CLASSES, Settings),
        "torch._six.container_abcs": collections.abc,
        "torch._six.string_classes": str,
        **{f"collections.{name}": getattr(collections.abc, name) for name in ("Iterable", "Mapping", "Sequence")},
        **{f"numpy.{name}": getattr(builtins, name) for name in ("int", "float")},
    }


def safe_torch_load(read: Callable[[Path], object], stored: StoredText) -> Callable[..., Any]:
    """A `torch.load` that runs nothing. `read` gives a file's inert contents."""

    def load(file: Any, *_: object, **__: object) -> Any:
        path = Path(file if isinstance(file, str | Path) else str(getattr(file, "name", "")))
        try:
            return _as_data(read(path), stored, 0) if path.is_file() else NoWeights()
        except NnconvertError as error:  # it fails this one call, not the search
            raise RefusedError(str(error)) from None

    return load


def checked_evaluators(check: Callable[[object], None]) -> dict[str, Callable[..., Any]]:
    """`eval`, `exec` and `compile`, which first show their text to `check`."""

    def checked(evaluator: Callable[..., Any]) -> Callable[..., Any]:
        def evaluate(text: object, *args: Any, **kwargs: Any) -> Any:
            check(text)
            caller = sys._getframe(1)
            return evaluator(text, *(args or (caller.f_globals, caller.f_locals)), **kwargs)

        return evaluate

    return {evaluator.__name__: checked(evaluator) for evaluator in (eval, exec, compile)}


def checked_resolver(name: str, check: Callable[[object], None]) -> Callable[..., Any]:
    """One of RESOLVERS, which first shows its text, or each `_target_` of its config, to `check`."""

    def resolve(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        for text in (*given[:1], *_targets([args, kwargs], 0)):
            check(text)
        module, _, function = name.rpartition(".")
        return getattr(importlib.import_module(module), function)(*args, **kwargs)

    return resolve


def _targets(config: object, depth: int) -> Iterator[object]:
    _limits.TREE_DEPTH.check(depth)
    if isinstance(config, Mapping):
        yield config.get("_target_")
        config = list(config.values())
    if isinstance(config, Sequence) and not isinstance(config, str | bytes):
        for item in config:
            yield from _targets(item, depth + 1)


def _as_data(value: object, stored: StoredText, depth: int) -> Any:
    if isinstance(value, str):
        stored.add(value)
    if isinstance(value, Tensor):
        return to_torch(value)
    if isinstance(value, Module) or depth > _DEEPEST_DATA:
        raise RefusedError("the code loads a pickled model, which would run that file's code")
    if type(value) in (list, tuple) and isinstance(value, Iterable):
        return type(value)(_as_data(item, stored, depth + 1) for item in value)  # type: ignore[call-arg]
    if isinstance(value, dict | Record):
        items = {
            _as_data(key, stored, depth + 1): _as_data(item, stored, depth + 1) for key, item in members(value).items()
        }
        return items if isinstance(value, dict) else Settings(items)
    return value


def _uncompiled(code: object = None, *_: object, **__: object) -> object:
    return _uncompiled if code is None else code


def _from_torchvision(repo_or_dir: str, model: str, *args: object, **kwargs: object) -> object:
    """The installed torchvision stands for its repository. Any other would have to be fetched."""
    if not repo_or_dir.startswith("pytorch/vision"):
        raise RefusedError(f"the code would fetch and run {repo_or_dir} through torch.hub")
    return importlib.import_module("torchvision.models").get_model_builder(model)(*args, **kwargs)


def _no_torchscript(*_: object, **__: object) -> None:
    raise RefusedError("the code loads a TorchScript file, which holds code of its own")
