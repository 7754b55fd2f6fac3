"""The names of a file or a function. Each is worked out when it is first read, by running only what defines it."""

import __future__

import ast
import builtins
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from nnconvert._errors import NnconvertError
from nnconvert._runtime.project.source import last_name
from nnconvert._runtime.project.steps import (
    END,
    Definition,
    Guard,
    Position,
    Step,
    does_work,
    end_of,
    flat_steps,
    holds_position,
    start_of,
)

_ARGUMENT_GROUPS = ("add_argument_group", "add_mutually_exclusive_group")


class UndefinedError(Exception):
    """A name is bound, but its value cannot be had."""


class Host(Protocol):
    """What a scope needs from the project around it."""

    def builtins_for(self, scope: "Scope") -> dict[str, Any]: ...
    def run(self, scope: "Scope", node: ast.AST, action: Callable[[], Any]) -> Any: ...
    def from_star(self, scope: "Scope", node: ast.ImportFrom, name: str) -> Any: ...


class Scope:
    """`outer` gives the names that no statement binds, or raises KeyError."""

    def __init__(
        self, host: Host, path: Path, body: list[ast.stmt], namespace: dict[str, Any], outer: Callable[[str], Any]
    ) -> None:
        self.path, self.namespace, self.steps = path, namespace, flat_steps(body)
        self._host, self._outer = host, outer
        self._binders: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            for name in step.binds:
                self._binders[name].append(step)
        self._results: dict[Step, dict[str, Any] | Exception] = {}
        self._wanted: set[str] = set()
        ready = {name: value for name, value in host.builtins_for(self).items() if name not in self._binders}
        namespace["__builtins__"] = Lookup(self.final, ready)  # Python asks it for every global that is not yet set

    def binds(self, name: str) -> bool:
        return name in self._binders

    def final(self, name: str) -> Any:
        """The value once the whole body has run. Raises KeyError for a name that is not bound."""
        if name in self._wanted:
            raise KeyError(name)
        if name not in self.namespace:
            self._wanted.add(name)
            try:
                self.namespace[name] = self.value_at(name, END)
            finally:
                self._wanted.discard(name)
        return self.namespace[name]

    def value_at(self, name: str, position: Position) -> Any:
        for step in self._bindings(name, position):
            if isinstance(step.node, ast.ImportFrom) and "*" in step.binds:
                with suppress(KeyError):
                    return self._host.from_star(self, step.node, name)
            elif self._is_reached(step, position):
                made = self.run(step)
                if name not in made:
                    raise UndefinedError(f"{name} has no one value in {self.path.name}")
                self._complete(name, step, position, made[name])
                return made[name]
        value = self._outer(name)
        self._apply_changes(name, (0, 0), position)
        return value

    def evaluate(self, node: ast.expr, position: Position | None = None, given: dict[str, Any] | None = None) -> Any:
        if does_work(node):
            raise UndefinedError(f"{ast.unparse(node)} is not run")
        code = compile(ast.fix_missing_locations(ast.Expression(node)), self.path, "eval")
        names = self._names_at(position or start_of(node), given)
        return self._host.run(self, node, lambda: eval(code, self.namespace, names))

    def execute(self, node: ast.stmt, given: dict[str, Any] | None = None) -> dict[str, Any]:
        """Runs a statement afresh, and gives what it binds."""
        if not isinstance(node, Definition) and does_work(node):
            raise UndefinedError(f"line {node.lineno} of {self.path.name} looks like training or reading data")
        flags = __future__.annotations.compiler_flag
        code = compile(ast.Module([node], []), self.path, "exec", flags, dont_inherit=True)
        names = self._names_at(start_of(node), given)
        self._host.run(self, node, lambda: exec(code, self.namespace, names))
        return dict(names)

    def run(self, step: Step) -> dict[str, Any]:
        """Runs a statement once, and gives what it binds."""
        if step not in self._results:
            self._results[step] = UndefinedError(f"line {step.node.lineno} of {self.path.name} depends on itself")
            try:
                self._results[step] = self.execute(step.node)
            except (NnconvertError, KeyboardInterrupt):
                del self._results[step]
                raise
            except (Exception, SystemExit) as error:
                self._results[step] = failure = UndefinedError(str(error))
                failure.__cause__ = error
        if isinstance(result := self._results[step], Exception):
            raise result
        return result

    def holds(self, guard: Guard) -> bool:
        return bool(self.evaluate(guard.branching.test)) == guard.holds

    def _names_at(self, position: Position, given: dict[str, Any] | None) -> "Lookup":
        return Lookup(lambda name: self.value_at(name, position), given or {})

    def _bindings(self, name: str, position: Position) -> Iterator[Step]:
        """The latest first. To an importer, what is set under the main guard is only a last resort."""
        stars = () if name.startswith("_") or hasattr(builtins, name) else self._binders.get("*", ())
        steps = [step for step in (*self._binders.get(name, ()), *stars) if _is_before(step, position)]
        steps.sort(key=lambda step: (position != END or not step.in_main, start_of(step.node)))
        yield from reversed(steps)

    def _is_reached(self, step: Step, position: Position) -> bool:
        for guard in step.guards:
            if isinstance(branching := guard.branching, ast.If) and holds_position(branching, position):
                if (position < end_of(branching.body[-1])) != guard.holds:
                    return False
            elif not self.holds(guard):
                return False
        return True

    def _complete(self, name: str, step: Step, position: Position, value: object) -> None:
        if not isinstance(value, ModuleType):  # seeding and configuring a library is the script's business
            self._apply_changes(name, end_of(step.node), position)
        elif isinstance(step.node, ast.Import):  # `import a.b` and `import a.c` each add to `a`
            for other in self._binders[name]:
                if isinstance(other.node, ast.Import) and "." in other.node.names[0].name:
                    with suppress(UndefinedError):
                        self.run(other)

    def _apply_changes(self, name: str, since: Position, position: Position) -> None:
        """A change that fails is passed over, as `options.classes = len(data)` must be."""
        if name == "self":  # its attributes are worked out one by one
            return
        names = {name} | {alias for pair in self.aliases() if name in pair for alias in pair}
        for step in self.steps:
            is_due = step.changes & names and since <= start_of(step.node) and _is_before(step, position)
            if is_due and step not in self._results and (position != END or not step.in_main or self._is_main(name)):
                with suppress(UndefinedError, AttributeError, NameError, LookupError, TypeError):
                    if self._is_reached(step, position):
                        self.run(step)

    def _is_main(self, name: str) -> bool:
        return all(step.in_main for step in self._binders.get(name, ()))

    def aliases(self) -> Iterator[tuple[str, str]]:
        for step in self.steps:
            match step.node:
                case ast.Assign([ast.Name(alias)], ast.Name(name)):
                    yield alias, name
                case ast.Assign([ast.Name(alias)], ast.Call(ast.Attribute(ast.Name(name)) as method)):
                    if last_name(method) in _ARGUMENT_GROUPS:
                        yield alias, name


class Lookup(dict[str, Any]):
    """A dict that asks `find` for what it lacks."""

    def __init__(self, find: Callable[[str], Any], known: dict[str, Any]) -> None:
        super().__init__(known)
        self._find = find

    def __missing__(self, name: str) -> Any:
        return self._find(name)


def _is_before(step: Step, position: Position) -> bool:
    return end_of(step.node) <= position and (step.loop is None or holds_position(step.loop, position))
