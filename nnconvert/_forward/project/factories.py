"""A candidate as something to call: what arguments it takes, and what its text shows of each."""

import ast
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnconvert._forward.project.matching import Candidate, constructor_of, returned_calls
from nnconvert._forward.project.project import EXPRESSION_SECONDS, UNKNOWN, Place, Project, as_data
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.project.source import last_name, uses_by_name
from nnconvert._runtime.project.steps import Definition
from nnconvert._runtime.project.trial import Fields, is_module_class, trying

REQUIRED: Any = inspect.Parameter.empty


@dataclass(eq=False)
class Factory:
    name: str  # as --model takes it after the colon
    path: Path | None
    make: Callable[..., Any]
    prefix: str
    defaults: dict[str, Any]  # every argument that it takes, in order; REQUIRED where it has no default
    node: Definition | None = None
    trees: list[ast.AST] = field(default_factory=list)  # the code that uses its arguments
    builds: "Factory | None" = None
    is_loose: bool = False  # it is the class `node`, with the sizes that it reads from its script as arguments

    @property
    def is_class(self) -> bool:
        return isinstance(self.make, type)

    def uses_of(self, name: str) -> Iterator[ast.AST]:
        """The expressions and statements that have the argument or setting `name` directly in them."""
        return (node for tree in self.trees for node in uses_by_name(tree).get(name, ()))

    def settings_read_from(self, name: str) -> set[str]:
        """Empty unless the argument is an object or a dict of settings."""
        uses = [use for use in self.uses_of(name) if last_name(getattr(use, "value", use)) == name]
        read = {last_name(use) for use in uses if isinstance(use, ast.Attribute | ast.Subscript)}
        return {word for word in read if word and not any(hasattr(kind, word) for kind in (str, list, dict))}


def factory_of(project: Project, candidate: Candidate) -> Factory | None:
    """None for a class that is no torch module. Raises CodeError if it cannot be defined."""
    make = project.defined(candidate.path, candidate.node)
    if not callable(make) or (isinstance(make, type) and not is_module_class(make)):
        return None
    node, defaults = candidate.node, defaults_of(make)
    builds = factory_of(project, candidate.builds) if candidate.builds else None
    trees: list[ast.AST] = [node, project.files.tree(candidate.path), *(builds.trees if builds else ())]
    if (constructor := constructor_of(node)) and constructor.args.kwarg:
        defaults |= (
            _passed_on(constructor, builds) | _read_from_keywords(project, candidate.path, constructor) | defaults
        )
    for arg in constructor.args.args if constructor else ():
        if arg.annotation and defaults.get(arg.arg) is REQUIRED:  # `config: Config`, whose fields have defaults
            call = ast.copy_location(ast.Call(arg.annotation, [], []), arg.annotation)
            if "config" in ast.unparse(call).lower() and isinstance(
                made := project.value(call, Place(candidate.path)), Fields
            ):
                defaults[arg.arg] = made
    if defaults.get("config") is REQUIRED and isinstance(kind := getattr(make, "config_class", None), type):
        with suppress(CodeError), trying("making a config", project.root, EXPRESSION_SECONDS):  # as transformers does
            defaults["config"] = as_data(kind())
    is_shadowed = sum(getattr(n, "name", "") == node.name for n in project.files.tree(candidate.path).body) > 1
    name = f"{node.name}@{node.lineno}" if is_shadowed else node.name
    return Factory(name, candidate.path, make, candidate.prefix, defaults, node, list(dict.fromkeys(trees)), builds)


def defaults_of(make: Callable[..., Any]) -> dict[str, Any]:
    """A class that takes `**kwargs` also takes the optional arguments of its bases."""
    is_class = isinstance(make, type)
    found: dict[str, Any] = {}
    functions = (
        [vars(kind)["__init__"] for kind in inspect.getmro(make) if "__init__" in vars(kind)]
        if isinstance(make, type)
        else [make]
    )
    for function in functions:
        parameters = []
        with suppress(TypeError, ValueError):
            parameters = list(inspect.signature(function).parameters.values())[is_class:]
        for parameter in parameters:
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_named and (function is functions[0] or not found or parameter.default is not REQUIRED):
                found.setdefault(parameter.name, as_data(parameter.default))
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def _passed_on(function: ast.FunctionDef, builds: Factory | None) -> dict[str, Any]:
    """The arguments that reach `builds` through the function's `**kwargs`."""
    for call in returned_calls(function) if builds else ():
        if builds and last_name(call.func) == builds.name and any(keyword.arg is None for keyword in call.keywords):
            fixed = {*list(builds.defaults)[: len(call.args)], *(keyword.arg for keyword in call.keywords)}
            spelt = {n.arg for n in ast.walk(function) if isinstance(n, ast.keyword)}  # perhaps in a dict of its own
            return {name: value for name, value in builds.defaults.items() if name not in fixed | spelt}
    return {}


def _read_from_keywords(project: Project, path: Path, function: ast.FunctionDef) -> dict[str, Any]:
    """From `kwargs["width"]` and `kwargs.get("width", 8)`."""
    found = {}
    keywords = function.args.kwarg.arg if function.args.kwarg else ""
    for node in ast.walk(function):
        match node:
            case ast.Subscript(ast.Name(holder), ast.Constant(str(name)), ast.Load()) if holder == keywords:
                found[name] = REQUIRED
            case ast.Call(ast.Attribute(ast.Name(holder), "get" | "pop"), [ast.Constant(str(name)), *rest]):
                default = project.value(rest[0], Place(path)) if rest and holder == keywords else None
                if holder == keywords and default is not UNKNOWN:
                    found[name] = default
    return found
