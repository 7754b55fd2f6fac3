"""Models that a script puts together in a variable: a Sequential, or a library's model with a new last layer."""

import ast
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from nnconvert._forward.project.factories import REQUIRED, Factory
from nnconvert._forward.project.matching import is_library_model
from nnconvert._forward.project.project import UNKNOWN, Place, Project
from nnconvert._runtime.project.source import calls_in, dotted_name, last_name
from nnconvert._runtime.project.steps import Step, start_of

_MOST_FILES = 30
_WEIGHT_CALLS = ("state_dict", "load_state_dict", "parameters")


def find_recipes(project: Project, classes: set[str], by_prefix: Mapping[str, set[str]]) -> Iterator[Factory]:
    """`classes` are the project's candidates. A call of one is a recipe only if layers are then replaced."""
    for path in project.files.mentioning([*_WEIGHT_CALLS[:2], "save"], _MOST_FILES):
        for call, place in project.calls(path):
            statement = place.statement
            if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Name):
                continue
            is_library = is_library_model(project.files.tree(path), call)
            if call is _innermost(statement.value) and (is_library or last_name(call.func) in classes):
                statements = [statement, *_changes(project.scope(place).steps, statement, target.id)]
                if _holds_weights(project, path, target.id) and (is_library or statements[1:]):
                    is_numbered = last_name(call.func) == "Sequential"
                    prefixes = [
                        p for p, tops in by_prefix.items() if not is_numbered or _may_be_sequential(statements, tops)
                    ]
                    yield from (_recipe(project, place, statements, target.id, prefix) for prefix in prefixes)


def _innermost(value: ast.expr) -> ast.expr:
    """`Net()` in `DataParallel(Net()).cuda()`."""
    match value:
        case ast.Call(func=ast.Attribute(value=ast.Call() as inner)):
            return _innermost(inner)
        case ast.Call(func=wrapper, args=[inner, *_]) if last_name(wrapper).endswith("DataParallel"):
            return _innermost(inner)
    return value


def _holds_weights(project: Project, path: Any, name: str) -> bool:
    return any(f"{name}.{call}(" in project.files.text(path) for call in _WEIGHT_CALLS)


def _may_be_sequential(statements: list[ast.stmt], tops: set[str]) -> bool:
    text = " ".join(map(ast.unparse, statements))
    return all(top.isdigit() or top in text for top in tops)


def _changes(steps: list[Step], binding: ast.stmt, name: str) -> Iterator[ast.stmt]:
    """The later statements of the same branch that set a part of `name`."""
    guards = next((step.guards for step in steps if step.node is binding), ())
    for step in steps:
        if start_of(step.node) <= start_of(binding) or step.loop or not set(step.guards) <= set(guards):
            continue
        is_wrapped = any(
            isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load) for n in ast.walk(step.node)
        )
        if name in step.binds and not is_wrapped:
            return
        adds_layer = any(last_name(call.func) in ("add_module", "append") for call in calls_in(step.node))
        if (
            name in step.changes
            and (adds_layer or isinstance(step.node, ast.Assign))
            and "requires_grad" not in ast.unparse(step.node)
        ):
            yield step.node


def _recipe(project: Project, place: Place, statements: list[ast.stmt], name: str, prefix: str) -> Factory:
    """Its arguments are the settings that the statements pass, so that the tensors can supply unknown ones."""
    defaults: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    statements = copy.deepcopy(statements)

    def opened(node: ast.expr) -> ast.expr:
        is_length = isinstance(node, ast.Call) and dotted_name(node.func) == "len"
        if not (is_length or last_name(node)) or any(last_name(inner) == name for inner in ast.walk(node)):
            return node
        value = project.value(node, place)
        if value is not UNKNOWN and not isinstance(value, int | float | str):
            return node
        word = last_name(node) or "num_classes"
        if spellings.setdefault(word, ast.unparse(node)) != ast.unparse(node):
            return node
        defaults.setdefault(word, REQUIRED if value is UNKNOWN else value)
        return ast.copy_location(ast.Name(word, ast.Load()), node)

    for call in [call for statement in statements for call in calls_in(statement) if dotted_name(call.func) != "len"]:
        call.args = list(map(opened, call.args))
        for keyword in call.keywords:
            keyword.value = opened(keyword.value) if keyword.arg else keyword.value

    def make(**given: Any) -> Any:
        names = defaults | given
        for statement in statements:
            names = project.scope(place).execute(statement, names)
        return names[name]

    return Factory(f"{name}@{statements[0].lineno}", place.path, make, prefix, defaults, trees=list(statements))
