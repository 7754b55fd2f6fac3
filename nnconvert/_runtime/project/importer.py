"""Imports for a project's code. Its own modules are lazy: importing one runs nothing until a name in it is read."""

import ast
import builtins
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from nnconvert._runtime.project.fence import fenced
from nnconvert._runtime.project.hollow import hollow
from nnconvert._runtime.project.scope import Lookup, Scope
from nnconvert._runtime.project.source import parse_code, read_code
from nnconvert._runtime.project.stand_ins import Absent
from nnconvert._runtime.project.steps import Definition
from nnconvert._runtime.project.substitutes import (
    PYTHON2_BUILTINS,
    RESOLVERS,
    StoredText,
    checked_evaluators,
    checked_resolver,
    library_substitutes,
    safe_torch_load,
    shadowed,
)

DEFINITION_SECONDS = 30
_LEVELS_ABOVE = 3  # how far above the named folder an import is looked for
_serial_numbers = itertools.count()


class LazyModule(ModuleType):
    _importer: "Importer"
    _scope: Scope

    def __getattr__(self, name: str) -> Any:
        if (not name.startswith("__") and not hasattr(builtins, name)) or self._scope.binds(name):
            with suppress(KeyError):
                return self._scope.final(name)
            if self._scope.path.name == "__init__.py" and (inner := _locate(self._scope.path.parent, [name])):
                return self._importer.module_at(inner)
        raise AttributeError(f"{self._scope.path.name} has no {name}")


class Importer:
    """`files` are the project's, `options` replace argparse's defaults, and `read` is the safe reader."""

    def __init__(
        self,
        root: Path,
        files: Sequence[Path],
        options: Mapping[str, object],
        stored: StoredText,
        read: Callable[[Path], object],
    ) -> None:
        self.root, self.stored = root, stored
        self.stood_in: dict[tuple[Path, str], None] = {}  # which file used what of packages that are not installed
        self.words: set[str] = set()  # the attributes and strings in the definitions that have run
        self._files = files
        self._modules: dict[Path, LazyModule] = {}
        self._texts: dict[Path, str] = {}
        self._optional_imports: dict[Path, set[int]] = {}
        self._substitutes = library_substitutes(options, safe_torch_load(read, stored))

    def module_at(self, path: Path, tree: ast.Module | None = None) -> LazyModule:
        path = path / "__init__.py" if path.is_dir() else path
        if path not in self._modules:
            text = self._texts[path] = read_code(path)
            tree = tree or parse_code(text) or ast.Module([], [])
            self._optional_imports[path] = _lines_in_try(tree) if "except" in text else set()
            module = self._modules[path] = LazyModule(f"{path.stem}_in_project_{next(_serial_numbers)}")
            module.__file__, module.__package__, module._importer = str(path), module.__name__, self
            module._scope = Scope(self, path, tree.body, vars(module), partial(self._unbound, path))
            sys.modules[module.__name__] = module  # dataclasses and inspect look a class's module up
        return self._modules[path]

    def path_of(self, module_name: str) -> Path | None:
        return next((path for path, module in self._modules.items() if module.__name__ == module_name), None)

    def scope_of(self, path: Path) -> Scope:
        return self.module_at(path)._scope

    def function_scope(self, path: Path, function: ast.FunctionDef, argument: Callable[[str], Any]) -> Scope:
        """`argument` gives the value of a parameter."""
        module = self.scope_of(path)
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        known: dict[str, Any] = {}

        def outer(name: str) -> Any:
            if name in parameters and name not in known:
                known[name] = argument(name)
            return known[name] if name in parameters else module.final(name)

        return Scope(self, path, function.body, {key: module.namespace[key] for key in ("__name__", "__file__")}, outer)

    def builtins_for(self, scope: Scope) -> dict[str, Any]:
        return self._builtins(scope.path) | {"globals": lambda: Lookup(scope.final, scope.namespace)}

    def run(self, scope: Scope, node: ast.AST, action: Callable[[], Any]) -> Any:
        """A value outlives the trial that first asked for it, so it is never made on the meta device."""
        if isinstance(node, Definition):
            self.words.update(
                str(getattr(n, "attr", None) or n.value)
                for n in ast.walk(node)
                if isinstance(n, ast.Attribute | ast.Constant)
            )
        with fenced(self.root, DEFINITION_SECONDS), hollow(False):
            return action()

    def from_star(self, scope: Scope, node: ast.ImportFrom, name: str) -> Any:
        try:
            module = self.run(scope, node, lambda: self._module(scope.path, node.module or "", node.level))
        except ImportError:
            raise KeyError(name) from None
        if isinstance(module, LazyModule):
            with suppress(KeyError):
                if name not in module._scope.final("__all__"):
                    module = None
        elif name not in getattr(module, "__all__", [name]):
            module = None
        with suppress(AttributeError):
            return getattr(module, name)
        raise KeyError(name)

    def locate(self, name: str, origin: Path) -> Path | None:
        """The project's file or folder for an absolute import in `origin`; None for an installed or absent one."""
        steps = name.split(".")
        if steps[0] in sys.stdlib_module_names or steps[0] == "torch":
            return None
        folders = list(self._folders_around(origin))
        for folder in folders:  # as Python does, for a script that is started in one of them
            found = None if (folder / "__init__.py").is_file() else _locate(folder, steps)
            if found and _is_regular(_locate(folder, steps[:1])):
                return found
        if self._is_installed(steps[0]) and (len(steps) == 1 or not any(_locate(f, steps) for f in folders)):
            return None
        # A folder without __init__.py, Python 2's relative import, or a folder that the code adds to sys.path.
        near = (_locate(folder, steps) for folder in folders)
        anywhere = (_locate(folder, steps) for folder in self._folders_holding(steps[0], origin))
        return next((found for found in itertools.chain(near, anywhere) if found and found != origin), None)

    def _import(
        self, origin: Path, name: str, _g: Any = None, _l: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        caller = sys._getframe(1)
        if name not in caller.f_code.co_names:  # a call of __import__, not an import statement
            self._check(origin, name)
        is_optional = caller.f_lineno in self._optional_imports[origin]
        module = self._module_or_absent(origin, name, level, is_optional)
        if fromlist or "." not in name:
            if not isinstance(module, LazyModule) and name in sys.modules:
                importlib.__import__(name, fromlist=[item for item in fromlist or () if item != "*"])  # submodules
            return module
        if isinstance(module, LazyModule):  # `import a.b` gives `a`
            inner = module._scope.path
            return self.module_at(inner.parents[name.count(".") - (inner.name != "__init__.py")])
        return self._module_or_absent(origin, name.partition(".")[0], 0, is_optional)

    def _module_or_absent(self, origin: Path, name: str, level: int, is_optional: bool) -> Any:
        try:
            return self._module(origin, name, level)
        except ImportError:
            if is_optional:
                raise
            return shadowed(
                Absent(name, lambda used: self.stood_in.setdefault((origin, used))), name, self._substitutes
            )

    def _module(self, origin: Path, name: str, level: int) -> Any:
        if level:
            if found := _locate(origin.parents[level - 1], name.split(".") if name else []):
                return self.module_at(found)
            raise ImportError(f"there is no {name} beside {origin.name}")
        if found := self.locate(name, origin):
            return self.module_at(found)
        dynamic = dict.fromkeys(
            ("importlib.import_module", "importlib.__import__"), partial(self._import_module, origin)
        )
        resolvers = {full: checked_resolver(full, partial(self._check, origin)) for full in RESOLVERS}
        return shadowed(importlib.import_module(name), name, self._substitutes | dynamic | resolvers)

    def _import_module(self, origin: Path, name: str, package: str | None = None) -> Any:
        self._check(origin, name)
        bare = name.lstrip(".")
        if package and bare != name and "_in_project_" not in package:
            return self._module(origin, f"{package}.{bare}", 0)
        return self._module(origin, bare, len(name) - len(bare))

    def _check(self, origin: Path, text: object) -> None:
        self.stored.check(text, self._texts[origin])

    def _unbound(self, origin: Path, name: str) -> Any:
        if name == "globals" or name.startswith("__"):
            raise KeyError(name)
        return self._builtins(origin)[name]

    def _builtins(self, origin: Path) -> dict[str, Any]:
        evaluators = checked_evaluators(partial(self._check, origin))
        return vars(builtins) | PYTHON2_BUILTINS | evaluators | {"__import__": partial(self._import, origin)}

    def _folders_around(self, origin: Path) -> Iterator[Path]:
        return (folder for folder in origin.parents if len(folder.parts) >= len(self.root.parts) - _LEVELS_ABOVE)

    def _folders_holding(self, top: str, origin: Path) -> list[Path]:
        """The nearest to `origin` first."""
        folders = {
            Path(*file.parts[: file.parts.index(top)]) if top in file.parts else file.parent
            for file in self._files
            if file.stem == top or top in file.parts
        }
        return sorted(folders, key=lambda folder: (-len(set(folder.parents) & set(origin.parents)), folder))

    def _is_installed(self, top: str) -> bool:
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return top in sys.modules
        return bool(spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(self.root)) or (
            bool(spec) and "site-packages" in str(spec) and "site-packages" not in self.root.parts
        )


def _locate(folder: Path, steps: list[str]) -> Path | None:
    path = folder.joinpath(*steps)
    file = path.parent / f"{path.name}.py"
    if steps and file.is_file() and not (path / "__init__.py").is_file():
        return file
    return path if path.is_dir() else None


def _is_regular(found: Path | None) -> bool:
    return found is not None and (found.is_file() or (found / "__init__.py").is_file())


def _lines_in_try(tree: ast.Module) -> set[int]:
    """Imports there must fail if their package is absent, so that the code can do without it."""
    tried = (inner for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers for inner in node.body)
    return {node.lineno for inner in tried for node in ast.walk(inner) if isinstance(node, ast.Import | ast.ImportFrom)}
