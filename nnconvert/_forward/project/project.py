"""A project opened for one checkpoint: its files, the checkpoint's settings, and the value of any expression in it."""

import argparse
import ast
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from nnconvert._formats.detect import read_contents
from nnconvert._forward.project.evidence import Evidence, command_evidence, keys_in, parser_evidence, stored_evidence
from nnconvert._forward.project.files import Files
from nnconvert._forward.project.matching import MOST_PARSED, constructor_of, definitions
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.project.importer import DEFINITION_SECONDS, Importer
from nnconvert._runtime.project.scope import Scope, UndefinedError
from nnconvert._runtime.project.source import dotted_name, last_name
from nnconvert._runtime.project.stand_ins import Absent, MissingPackageError, Settings
from nnconvert._runtime.project.steps import Definition, Guard, Position
from nnconvert._runtime.project.substitutes import StoredText
from nnconvert._runtime.project.trial import Fields, is_module, trying
from nnconvert._runtime.replacing import replacing

EXPRESSION_SECONDS = 3
UNKNOWN: Any = object()


class Place(NamedTuple):
    """Where in the project an expression stands."""

    path: Path
    function: ast.FunctionDef | None = None
    owner: ast.ClassDef | None = None
    guards: tuple[Guard, ...] = ()
    statement: ast.stmt | None = None


class _Instance:
    """Stands for `self` in a method."""

    def __init__(self, attribute: Callable[[str], Any]) -> None:
        self._attribute = attribute

    def __getattr__(self, name: str) -> Any:
        return self._attribute(name)


class Project:
    def __init__(self, place: Path, checkpoint: Checkpoint, trust_code: bool) -> None:
        self.files = Files(place, checkpoint.path)
        self.root = self.files.root
        self.stored = stored_evidence(checkpoint)
        stored_text = StoredText(trust_code)
        for text in self.stored.strings:
            stored_text.add(text)
        for key in keys_in(self.stored.tree):
            stored_text.add_key(key)
        self.commands = command_evidence(self.files)
        options = dict(self.commands.tree)
        for name in {name for section in self.stored.sections for name in section.own}:
            with suppress(KeyError):
                options[name] = self.stored.lookup(name)
        scalars = {name: value for name, value in options.items() if not isinstance(value, dict)}
        self.importer = Importer(self.root, self.files.code, scalars, stored_text, lambda p: read_contents(p).root)
        self._scopes: dict[ast.FunctionDef, Scope] = {}
        self._calls: dict[Path, list[tuple[ast.Call, Place]]] = {}
        self._has_registries = False

    @cached_property
    def parsers(self) -> list[Evidence]:
        return parser_evidence(self.files)

    def label(self, path: Path | None, name: str) -> str:
        """As --model takes it."""
        return f"{self.files.typed(path)}:{name}" if path else name

    def line(self, path: Path, node: ast.expr) -> str:
        """A notebook's lines have no numbers that its user could find."""
        return self.files.shown(path) + (f":{node.lineno}" if path.suffix == ".py" else "")

    def definitions(self, path: Path) -> list[Definition]:
        return definitions(self.files.tree(path))

    def scope(self, place: Place) -> Scope:
        self.importer.module_at(place.path, self.files.tree(place.path))
        if place.function is None:
            return self.importer.scope_of(place.path)
        if place.function not in self._scopes:
            self._scopes[place.function] = self.importer.function_scope(
                place.path, place.function, partial(self._argument, place)
            )
        return self._scopes[place.function]

    def defined(self, path: Path, node: Definition) -> Any:
        """The class or function that `node` defines. Raises CodeError if that fails."""
        scope = self.scope(Place(path))
        step = next(
            step for step in scope.steps if getattr(step.node, "lineno", 0) == node.lineno and node.name in step.binds
        )
        with trying(f"defining {node.name}", self.root, DEFINITION_SECONDS):
            is_last = not any(node.name in later.binds for later in scope.steps[scope.steps.index(step) + 1 :])
            return scope.final(node.name) if is_last and not step.guards else scope.run(step)[node.name]

    def value(self, node: ast.expr, place: Place, position: Position | None = None) -> Any:
        """UNKNOWN where it depends on what cannot be had, or on work that is not done."""
        if isinstance(node, ast.Constant):
            return node.value
        try:
            with replacing(self.importer, "stood_in", {}), trying("evaluating", self.root, EXPRESSION_SECONDS):
                value = self.scope(place).evaluate(node, position)
                return UNKNOWN if isinstance(value, Absent | _Instance) else as_data(value)
        except (CodeError, MissingPackageError):
            return UNKNOWN

    def tables(self, path: Path) -> Iterator[Evidence]:
        """The dicts that a file spells out at its top level. One that holds only dicts is several."""
        for node in self.files.tree(path).body:
            if isinstance(node, ast.Assign) and (
                isinstance(node.value, ast.Dict) or ast.unparse(node.value).startswith("dict(")
            ):
                table, name = self.value(node.value, Place(path)), last_name(node.targets[0])
                if isinstance(table, dict):
                    is_several = all(isinstance(item, dict) for item in table.values())
                    for key, own in table.items() if is_several else [(name, table)]:
                        yield Evidence(f"{key} in {self.files.shown(path)}", own)

    def calls(self, path: Path) -> list[tuple[ast.Call, Place]]:
        """Every call in a file, in order."""
        if path not in self._calls:
            self._calls[path] = list(_calls_below(self.files.tree(path), Place(path)))
        return self._calls[path]

    def fill_registries(self) -> bool:
        """Defines what enters itself in a registry by a decorator, as importing everything would. False if done."""
        if self._has_registries:
            return False
        self._has_registries = True
        paths = [path for path in self.files.code if "regist" in self.files.text(path).lower()]
        for path in [path for path in paths if "@" in self.files.text(path)][:MOST_PARSED]:
            for node in definitions(self.files.tree(path)):
                if any("regist" in ast.unparse(decorator).lower() for decorator in node.decorator_list):
                    with suppress(CodeError, MissingPackageError), replacing(self.importer, "stood_in", {}):
                        self.defined(path, node)
        return True

    def _attribute(self, place: Place, name: str) -> Any:
        """The value of `self.name`, if the method, or else the constructor, sets it just once."""
        for method in filter(None, (place.function, constructor_of(place.owner) if place.owner else None)):
            assignments = [node for node in ast.walk(method) if isinstance(node, ast.Assign)]
            values = [node.value for node in assignments if dotted_name(node.targets[0]) == f"self.{name}"]
            if len(values) == 1:
                return self.scope(Place(place.path, method, place.owner)).evaluate(values[0])
            if values:
                break
        raise UndefinedError(f"self.{name} has no one value")

    def _argument(self, place: Place, name: str) -> Any:
        """What a function's callers pass for `name`, if they agree; else its default, if none passes it."""
        function = place.function
        assert function
        if place.owner and name == "self":
            return _Instance(partial(self._attribute, place))
        names = [arg.arg for arg in function.args.args][bool(place.owner) :]
        called = place.owner.name if place.owner and function.name == "__init__" else function.name
        passed: dict[str, list[tuple[ast.expr, Place, bool]]] = {}
        for path in (
            [place.path] if called == "main" else dict.fromkeys([place.path, *self.files.mentioning([called], 10)])
        ):
            for call, caller in self.calls(path):
                if last_name(call.func) == called and caller.function is not function:
                    given = dict(zip(names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
                    if node := given.get(name) or given.get(None):
                        passed.setdefault(ast.unparse(node), []).append((node, caller, name in given))
        defaults = dict(zip(reversed(names), reversed(function.args.defaults), strict=False))
        if len(passed) == 1:
            (callers,) = passed.values()
            known = [self.value(node, caller) for node, caller, _ in callers] if callers[1:] else []
            if len({value for value in known if isinstance(value, int | float | str)}) > 1:
                raise UndefinedError(f"the callers of {function.name} differ in {name}")
            node, caller, is_direct = callers[-1]
            value = self.scope(caller).evaluate(node)
            if is_direct or name in value:
                return value if is_direct else value[name]
        if len(passed) <= 1 and name in defaults:
            return self.scope(Place(place.path)).evaluate(defaults[name])
        raise UndefinedError(f"{function.name} is given no one {name}")


def as_data(value: Any, depth: int = 0) -> Any:
    """Objects that hold settings become dicts, so that single values can be read and changed."""
    if depth > 8 or is_module(value) or callable(value):
        return value
    if type(value) in (dict, Settings, argparse.Namespace):
        return {k: as_data(v, depth + 1) for k, v in (value if isinstance(value, dict) else vars(value)).items()}
    is_own = (
        "_in_project_" in type(value).__module__ and not isinstance(value, dict | tuple) and hasattr(value, "__dict__")
    )
    if is_own or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        shared = {k: v for k, v in vars(type(value)).items() if isinstance(v, int | float | str | list | tuple)}
        return Fields(
            value, {k: as_data(v, depth + 1) for k, v in (shared | vars(value)).items() if not k.startswith("_")}
        )
    return value


def _calls_below(node: ast.AST, place: Place) -> Iterator[tuple[ast.Call, Place]]:
    if isinstance(node, ast.ClassDef):
        place = place._replace(owner=node)
    elif isinstance(node, ast.FunctionDef):
        place = place._replace(function=node, guards=())
    elif isinstance(node, ast.stmt):
        place = place._replace(statement=node)
    elif isinstance(node, ast.Call):
        yield node, place
    for field, value in ast.iter_fields(node):
        inner = place
        if isinstance(node, ast.If | ast.IfExp) and field != "test":
            inner = place._replace(guards=(*place.guards, Guard(node, field == "body")))
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and not isinstance(child, ast.Name | ast.Constant):
                yield from _calls_below(child, inner)
