"""The calls in a project that build a candidate, and the values that they pass."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnconvert._forward.project.factories import REQUIRED, Factory
from nnconvert._forward.project.project import UNKNOWN, Place, Project
from nnconvert._runtime.project.source import dotted_name, last_name
from nnconvert._runtime.project.steps import is_main_guard

_MOST_FILES = 40
_MOST_SITES = 30
_WEIGHT_FILE = re.compile(r"[\w.=-]+\.(?:pth|pt|ckpt|tar|pkl|bin|th|safetensors)\b")
TRAINS = re.compile(r"torch\.save\(|\.backward\(|\.fit\(")


@dataclass(eq=False)
class Site:
    call: ast.Call
    place: Place
    source: str  # "train.py:12"
    nodes: dict[str, ast.expr]  # what it passes for each argument
    values: dict[str, Any]  # those that could be worked out
    passes_more: bool  # through a `**` whose content is unknown
    trains: bool  # its file does

    @property
    def unknown(self) -> list[str]:
        return [name for name in self.nodes if name not in self.values]

    @property
    def is_literal(self) -> bool:
        spread = any(keyword.arg is None for keyword in self.call.keywords)
        return not spread and all(isinstance(n, ast.Constant | ast.List | ast.Tuple) for n in self.nodes.values())

    @property
    def variable(self) -> str:
        """What the model is assigned to, or nothing."""
        statement = self.place.statement
        if not isinstance(statement, ast.Assign):
            return ""
        target, value = statement.targets[0], statement.value
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = zip(target.elts, value.elts, strict=False)
            return next((dotted_name(name) for name, item in pairs if self.call in ast.walk(item)), "")
        return dotted_name(target)

    def text_of(self, name: str) -> str:
        return ast.unparse(self.nodes[name]) if name in self.nodes else ""


def find_sites(project: Project, factory: Factory) -> list[Site]:
    name = factory.name.partition("@")[0]
    found: list[Site] = []
    for path in project.files.mentioning([name], _MOST_FILES):
        spellings = _spellings(project.files.text(path), name)
        for written, place in project.calls(path):
            call = _without_partial(written)
            is_inside = factory.node is not None and factory.node in (place.owner, place.function)
            if not is_inside and len(found) < _MOST_SITES and _calls(project, call, place, factory, spellings):
                found.append(_site(project, call, place, factory))
    return found


def nearness(project: Project, site: Site) -> int:
    """2 if the model or its branch is tied to the checkpoint's name, 1 if its file is, -1 if only to others'.

    3 if a command runs its file on this checkpoint and not on a namesake.
    """
    files = project.files
    text = files.text(site.place.path)
    if files.is_run_on_checkpoint(site.place.path):
        return 3
    if not files.names_checkpoint(text):
        return -bool(files.other_names.keys() & _WEIGHT_FILE.findall(text))
    around: list[ast.AST] = [site.call]
    for guard in site.place.guards[-1:]:
        if isinstance(guard.branching, ast.If) and not is_main_guard(guard.branching):
            around += guard.branching.body if guard.holds else guard.branching.orelse
    for call, place in project.calls(site.place.path) if site.variable else ():
        if place.function is site.place.function and dotted_name(call.func).startswith(f"{site.variable}."):
            around.append(place.statement or call)
    return 1 + any(files.names_checkpoint(ast.unparse(node)) for node in around)


def is_switched_off(project: Project, site: Site) -> bool:
    """With the stored or default options, the script takes another branch."""
    for guard in site.place.guards:
        test = UNKNOWN if is_main_guard(guard.branching) else project.value(guard.branching.test, site.place)
        if isinstance(test, bool) and test != guard.holds:
            return True
    return False


def is_smoke_test(project: Project, site: Site, factory: Factory) -> bool:
    """A trial in the model's own file or in a test, which neither loads nor saves weights."""
    path = site.place.path
    is_guarded = site.place.function is not None or bool(site.place.guards)
    is_aside = (path == factory.path and is_guarded) or "tests" in Path(project.files.shown(path)).parts
    holder = site.place.function or next((guard.branching for guard in site.place.guards), project.files.tree(path))
    return is_aside and not site.place.owner and not re.search(r"state_dict|torch\.(save|load)", ast.unparse(holder))


def _without_partial(call: ast.Call) -> ast.Call:
    """`Net(2)` for `partial(Net, 2)`."""
    if last_name(call.func) != "partial" or not call.args:
        return call
    return ast.copy_location(ast.Call(call.args[0], call.args[1:], call.keywords), call)


def _spellings(text: str, name: str) -> set[str]:
    """With the names that `import ... as` and plain assignments give it."""
    name_pattern = re.escape(name)
    imported = re.findall(rf"\b{name_pattern} as (\w+)", text)
    return {name, *imported, *re.findall(rf"(?m)^[ \t]*([\w]+) *= *[^(\n]*\b{name_pattern}\b(?! *\()", text)}


def _calls(project: Project, call: ast.Call, place: Place, factory: Factory, spellings: set[str]) -> bool:
    """A callee that is picked at run time, as in `MODELS[name](...)`, counts unless it is known to be another."""
    picker = call.func.func if isinstance(call.func, ast.Call) else None
    is_picked = isinstance(call.func, ast.Subscript) or (picker is not None and last_name(picker) == "getattr")
    if not is_picked and last_name(call.func) not in spellings:
        return False
    called = project.value(call.func, place)
    if called is UNKNOWN and is_picked:
        keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
        return bool(keywords) and all(keyword in factory.defaults for keyword in keywords)
    if factory.is_loose and isinstance(called, type):
        return (project.importer.path_of(called.__module__), called.__name__) == (factory.path, factory.name)
    return called is UNKNOWN or called is factory.make


def _site(project: Project, call: ast.Call, place: Place, factory: Factory) -> Site:
    names = iter(factory.defaults)
    nodes: dict[str, ast.expr] = {}
    spread: dict[str, Any] = {}
    passes_more = False
    for arg in call.args:
        if not isinstance(arg, ast.Starred):
            nodes[next(names, "")] = arg
        elif isinstance(items := project.value(arg.value, place), list | tuple):
            spread |= {name: item for item, name in zip(items, names, strict=False)}
        else:
            passes_more = True
            break
    for keyword in call.keywords:
        if keyword.arg:
            nodes[keyword.arg] = keyword.value
        elif isinstance(entries := project.value(keyword.value, place), dict):
            spread |= entries
        else:
            passes_more = True
    nodes.pop("", None)
    values = {}
    for name, node in nodes.items():
        value = project.value(node, place)
        is_unset_option = (
            value is None and not isinstance(node, ast.Constant) and factory.defaults.get(name) is REQUIRED
        )
        if value is not UNKNOWN and not is_unset_option:
            values[name] = value
    source = project.line(place.path, call)
    trains = bool(TRAINS.search(project.files.text(place.path)))
    return Site(call, place, source, nodes, spread | values, passes_more, trains)
