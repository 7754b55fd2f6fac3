"""What takes the place of packages that are not installed, and of objects that hold settings."""

import argparse
import copy
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._runtime.project.fence import is_fenced

_PIP_NAMES = {
    "cv2": "opencv-python",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
    "pywt": "PyWavelets",
    "clip": "openai-clip",
    "open_clip": "open-clip-torch",
}


class MissingPackageError(UsageError):
    """The model really needs a package that is not installed."""


def pip_install(packages: list[str]) -> str:
    return "pip install " + " ".join(_PIP_NAMES.get(name, name.replace("_", "-")) for name in packages)


class Absent:
    """Anything from a package that is not installed. A constructor may call it and keep it; `forward` may not."""

    def __init__(self, name: str, on_use: Callable[[str], object]) -> None:
        self._name, self._on_use = name, on_use

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return Absent(f"{self._name}.{name}", self._on_use)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not is_fenced():
            self._refuse()
        self._on_use(self._name)
        is_decorating = len(args) == 1 and not kwargs and (inspect.isfunction(args[0]) or inspect.isclass(args[0]))
        return args[0] if is_decorating else self

    def __mro_entries__(self, bases: tuple[object, ...]) -> tuple[type, ...]:
        self._on_use(self._name)
        has_module = any(isinstance(base, type) and issubclass(base, nn.Module) for base in bases)
        if has_module or next(base for base in bases if isinstance(base, Absent)) is not self:
            return ()
        return (type("AbsentBase", (AbsentModule,), {"_absent": self}),)

    def __instancecheck__(self, _: object) -> bool:
        return False

    def __deepcopy__(self, _: object) -> "Absent":
        return self

    def _refuse(self, *_: object) -> NoReturn:
        self._on_use(self._name)
        package = self._name.partition(".")[0]
        raise MissingPackageError(f"the model needs {self._name}, which is not installed: {pip_install([package])}")

    __bool__ = __iter__ = __getitem__ = __index__ = __float__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


class AbsentModule(nn.Module):
    """A base class that is not installed. It has what a constructor uses of Lightning's."""

    _absent: Absent
    device = torch.device("cpu")

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def save_hyperparameters(self, *given: object, **_: object) -> None:
        frame = inspect.stack(0)[1].frame
        names, _varargs, keywords, values = inspect.getargvalues(frame)
        saved = {name: values[name] for name in names[1:]} | (values[keywords] if keywords else {})
        if len(given) == 1 and isinstance(given[0], dict | argparse.Namespace):
            saved = given[0] if isinstance(given[0], dict) else vars(given[0])
        self.hparams = Settings(vars(self).get("hparams", {}) | saved)

    def log(self, *_: object, **__: object) -> None:
        pass

    log_dict = log

    def forward(self, *_: object, **__: object) -> NoReturn:
        if "Lightning" in self._absent._name:
            raise NotImplementedError(f"{type(self).__name__} has no forward")
        self._absent._refuse()


class MissingSettingError(AttributeError, KeyError):
    def __init__(self, path: tuple[Any, ...]) -> None:
        super().__init__(f"nothing gives {'.'.join(map(str, path))}")
        self.path = path


class Settings(dict[Any, Any]):
    """Read by key or by attribute, so it passes for a dict, a Namespace, an EasyDict or a yacs node."""

    __slots__ = ("__dict__", "_path")

    def __init__(self, items: Mapping[Any, Any] | None = None, /, _path: tuple[Any, ...] = (), **more: Any) -> None:
        entries = dict(items or {}) | more
        super().__init__({k: Settings(v, (*_path, k)) if type(v) is dict else v for k, v in entries.items()})
        self._path = _path
        self.__dict__ = self

    def __missing__(self, name: object) -> NoReturn:
        raise MissingSettingError((*self._path, name))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__missing__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return Settings({name: copy.deepcopy(value, memo) for name, value in self.items()}, self._path)

    def clone(self) -> "Settings":
        return copy.deepcopy(self)

    def merge_from_file(self, path: str) -> None:
        import yaml

        self.merge_from_other_cfg(yaml.safe_load(Path(path).read_text("utf-8")))

    def merge_from_other_cfg(self, other: Mapping[Any, Any]) -> None:
        for name, value in Settings(other).items():
            if isinstance(self.get(name), Settings) and isinstance(value, dict):
                self[name].merge_from_other_cfg(value)
            else:
                self[name] = value

    def freeze(self) -> None:
        pass

    defrost = freeze


def parser_of_defaults(stored: Mapping[str, object]) -> type[argparse.ArgumentParser]:
    """An ArgumentParser that reads no command line. An option has its `stored` value, its default, or none."""

    class Parser(argparse.ArgumentParser):
        def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
            if args:
                return super().parse_known_args(args, namespace)
            options = namespace or argparse.Namespace()
            for action in self._actions:
                if action.dest in stored:
                    setattr(options, action.dest, copy.deepcopy(stored[action.dest]))
                elif not (action.required or action.default is argparse.SUPPRESS or hasattr(options, action.dest)):
                    is_text = isinstance(action.default, str)
                    setattr(
                        options, action.dest, self._get_value(action, action.default) if is_text else action.default
                    )
            return argparse.Namespace(**self._defaults | vars(options)), []

    return Parser
