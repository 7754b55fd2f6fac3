"""Values worth trying for one argument, from its name, its use in the code and the sizes that are wrong."""

import ast
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from nnconvert._forward.project.factories import Factory
from nnconvert._forward.project.project import Place, Project
from nnconvert._forward.project.starts import is_settings
from nnconvert._runtime.project.source import last_name
from nnconvert._runtime.project.trial import is_module_class
from nnconvert._runtime.spec import NN_CLASSES

_BY_NAME: list[tuple[re.Pattern[str], list[Any]]] = [
    (re.compile(r"device"), ["cpu"]),
    (re.compile(r"drop|^p$|^lr$|rate$|prob|decay|momentum"), [0.0, 0.5]),
    (re.compile(r"^(is|use|with|has|do)_|pretrain|bidirectional|^train|bias$|cuda"), [False, True]),
    (re.compile(r"kernel|^ks?$|filter_size"), [3, 1]),
    (re.compile(r"head(?!_?dim)|group|layers|depth|blocks|stride|scale|factor|dilat|^n_?res"), [2, 1]),
    (re.compile(r"act(iv\w*)?(_|$)|nonlin"), [NN_CLASSES["ReLU"], NN_CLASSES["Tanh"], "relu", "gelu"]),
    (re.compile(r"^norm"), [NN_CLASSES["BatchNorm2d"], NN_CLASSES["InstanceNorm2d"]]),
]
_SEQUENCE_CALLS = ("len", "enumerate", "zip", "list", "tuple", "sum", "reversed")


def first_guesses(project: Project, factory: Factory, name: str, serial: int) -> list[Any]:
    """For an argument that nothing states. Sizes differ with `serial`, so that each shows where it lands."""
    size = 24 * (serial + 1)  # divisible by the usual counts of heads and groups
    uses = list(factory.uses_of(name))
    guesses: list[Any] = [{}] if is_settings(factory, name) else []
    guesses += compared_values(factory, name)
    if any(isinstance(use, ast.Call) and last_name(use.func) == name for use in uses) and "block" in name:
        guesses += _blocks(project, factory)
    by_name = next((values for pattern, values in _BY_NAME if pattern.search(name.lower())), [])
    if any(_takes_apart(use, name) for use in uses):
        guesses += [[by_name[0] if by_name else size] * count for count in (4, 2, 3, 5)]
    if not by_name and uses and any(_tests(use, name) for use in uses):
        guesses += [False, True]
    return _distinct([*guesses, *by_name, size, 1, [size] * 2, [size] * 3, [2] * 4, 64, None])


def alternatives(project: Project, factory: Factory, name: str, value: Any) -> list[Any]:
    """Other values of the same kind."""
    others: list[Any] = compared_values(factory, name)
    if isinstance(value, bool) or value is None:
        others += [not value]
    elif isinstance(value, int):
        others += [value * 2, value + 1, value - 1, value // 2, 1] if value > 0 else [1, 2]
    elif isinstance(value, float):
        others += [value / 2, value * 2] if value else [0.5]
    elif isinstance(value, str):
        others = [other for other in others if isinstance(other, str)]
        others += [""] if len(others) == 1 else []  # for the `else` branch
    elif is_module_class(value) and "_in_project_" in value.__module__:
        others += _blocks(project, factory)
    if isinstance(value, str) or is_module_class(value):
        known = (values for pattern, values in _BY_NAME if pattern.search(name.lower()))
        others += [other for other in next(known, []) if type(other) is type(value)]
    elif type(value) in (list, tuple) and value:
        others += [type(value)([*value, value[-1]]), value[:-1]]
    return [other for other in _distinct(others) if not same(other, value) and (other != 0 or isinstance(other, bool))]


def extrapolations(value: float, probe: float, triples: Iterable[tuple[int, int, int]]) -> list[float]:
    """For sizes that are `have` at `value` and `probed` at `probe`, the values that may make them `want`."""
    found: list[float] = []
    for have, probed, want in triples:
        found.append(value + (want - have) * (probe - value) / (probed - have))
        if have and probed and want and value > 0 and probe > 0:
            power = math.log(probed / have) / math.log(probe / value)
            found += [value * want / have, value * (want / have) ** (1 / power), value * math.sqrt(want / have)]
            found.append(value + (probe - value) * math.log(want / have) / math.log(probed / have))
    if isinstance(value, int):
        return [number for number in _distinct(round(number) for number in found) if 0 <= number < 1 << 24]
    return [number for number in _distinct(round(n, digits) for n in found for digits in (1, 2, 3)) if number > 0]


def compared_values(factory: Factory, name: str) -> list[Any]:
    """The constants that the code compares the argument with, and the keys of a table that it indexes."""
    found: list[Any] = []
    for use in factory.uses_of(name):
        holders: list[ast.AST] = []
        if isinstance(use, ast.Compare) and isinstance(use.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn):
            holders = [use.left, *use.comparators]
        elif isinstance(use, ast.Subscript) and last_name(use.slice) == name:
            holders = [use.value]
        elif isinstance(use, ast.Match):
            holders = [n.value for case in use.cases for n in ast.walk(case.pattern) if isinstance(n, ast.MatchValue)]
        for holder in holders:
            found += _constants(holder, factory, name)
    return _distinct(found)[:16]


def same(first: Any, second: Any) -> bool:
    """Never asks an object of the project's, whose `==` may give a tensor."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(item, second[key]) for key, item in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return first is second or (isinstance(first, int | float | str) and first == second)


def _constants(node: ast.AST, factory: Factory, name: str) -> Iterator[Any]:
    if isinstance(node, ast.Name | ast.Attribute) and last_name(node) != name:
        assignments = (use for use in factory.uses_of(last_name(node)) if isinstance(use, ast.Assign))
        node = next((use.value for use in assignments if isinstance(use.value, ast.Dict | ast.List | ast.Tuple)), node)
    items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", [node])
    return (
        item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str | int | float)
    )


def _blocks(project: Project, factory: Factory) -> list[Any]:
    """The other module classes in the factory's file."""
    if factory.path is None:
        return []
    tree = project.files.tree(factory.path)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node is not factory.node]
    names = [ast.copy_location(ast.Name(node.name, ast.Load()), tree.body[-1]) for node in classes[:8]]
    return [value for name in names if is_module_class(value := project.value(name, Place(factory.path)))]


def _takes_apart(use: ast.AST, name: str) -> bool:
    match use:
        case (
            ast.Subscript(value=whole) | ast.Starred(value=whole) | ast.For(iter=whole) | ast.comprehension(iter=whole)
        ):
            return last_name(whole) == name
        case ast.Assign(targets=[ast.Tuple()]):
            return True
    return isinstance(use, ast.Call) and last_name(use.func) in _SEQUENCE_CALLS


def _tests(use: ast.AST, name: str) -> bool:
    is_negated = isinstance(use, ast.UnaryOp) and isinstance(use.op, ast.Not)
    return is_negated or (isinstance(use, ast.If | ast.IfExp) and last_name(use.test) == name)


def _distinct(values: Iterable[Any]) -> list[Any]:
    kept: list[Any] = []
    for value in values:
        if not any(same(value, other) for other in kept):
            kept.append(value)
    return kept
