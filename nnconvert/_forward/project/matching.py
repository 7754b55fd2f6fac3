"""The classes and functions that may build a checkpoint's model, judged by their text alone."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from nnconvert._forward.project.files import Files
from nnconvert._model.names import without_wrappers
from nnconvert._model.placement import is_spare
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.project.source import calls_in, dotted_name, last_name
from nnconvert._runtime.project.steps import Definition, does_work, flat_steps

MOST_PARSED = 300  # files, for each kind of question
MOST_UNLIKELY = 40  # candidates whose text does not show all the names
_FACTORY_DEPTH = 3
_MOST_PARTS = 8
_NAMING_CALLS = ("add_module", "register_module", "register_buffer", "register_parameter", "setattr", "__setattr__")
_PLAIN_BASES = re.compile(r"Module$|Mixin$|^(object|ABC|Generic|Function|Dataset|Enum|Exception|NamedTuple|\w+Error)$")
_WEIGHTED_LAYER = re.compile(r"nn\.(Conv(Transpose)?\dd|Linear|LSTM|GRU|Embedding)$")
LIBRARY_MODEL = re.compile(r"(^|\.)(Sequential|create_model|from_name|models(\.\w+)+|smp\.\w+)$")
_LIBRARY_MARKS = ("Sequential", "torchvision", "timm")


@dataclass(frozen=True)
class Candidate:
    path: Path
    node: Definition
    prefix: str  # the steps that the checkpoint's names have before its own
    is_likely: bool  # it sets every top-level name; otherwise only a trial can tell
    builds: "Candidate | None" = None  # what a function calls


def views(tensors: Mapping[str, Tensor]) -> dict[str, set[str]]:
    """The top-level names of the model, then those inside each wrapper that holds all of it, by prefix."""
    bare = {without_wrappers(name): tensor for name, tensor in tensors.items()}
    names = [name for name, tensor in bare.items() if not is_spare(name, tensor)] or list(bare)
    found, prefix = {}, ""
    while True:
        tops = found[prefix] = {name.removeprefix(prefix).partition(".")[0] for name in names}
        if len(tops) != 1 or not all("." in name.removeprefix(prefix) for name in names):
            return found
        prefix += f"{min(tops)}."


def find_candidates(files: Files, tensors: Mapping[str, Tensor]) -> list[Candidate]:
    """The likeliest first."""
    by_prefix = views(tensors)
    paths = _files_with_names(files, tensors, by_prefix)
    found = {c: None for path in paths for c in _classes(files, path, by_prefix)}
    expanded: set[Candidate] = set()
    for _ in range(_FACTORY_DEPTH):  # subclasses and factories of what was found last
        fresh = [candidate for candidate in found if candidate not in expanded]
        likely = [candidate for candidate in fresh if candidate.is_likely]
        names = {candidate.node.name for candidate in likely or fresh[:MOST_UNLIKELY]}
        expanded.update(fresh)
        for path in files.mentioning(names, MOST_PARSED if likely else MOST_UNLIKELY) if names else ():
            found |= dict.fromkeys(_classes(files, path, by_prefix))
            found |= dict.fromkeys(_factories(files, path, list(found)))
    taken = {candidate.node for candidate in found}
    for path in files.mentioning(_LIBRARY_MARKS, MOST_PARSED // 10):
        found |= dict.fromkeys(c for c in _library_factories(files, path, by_prefix) if c.node not in taken)
    return sorted(found, key=lambda candidate: not candidate.is_likely)


def parts_with_a_class(files: Files, tensors: Mapping[str, Tensor]) -> list[str]:
    """The networks of a file that holds several, such as a GAN's, for which the project has a likely class."""
    prefix, tops = list(views(tensors).items())[-1]
    found = []
    for part in sorted(f"{prefix}{top}" for top in tops) if 1 < len(tops) <= _MOST_PARTS else ():
        own = {name.removeprefix(f"{part}."): tensor for name, tensor in tensors.items() if name.startswith(f"{part}.")}
        if any("." in name for name in own) and any(c.is_likely for c in find_candidates(files, own)):
            found.append(part)
    return found


def definitions(tree: ast.Module) -> list[Definition]:
    return [step.node for step in flat_steps(tree.body) if isinstance(step.node, Definition)]


def constructor_of(node: Definition) -> ast.FunctionDef | None:
    if isinstance(node, ast.FunctionDef):
        return node
    return next((n for n in node.body if isinstance(n, ast.FunctionDef) and n.name == "__init__"), None)


def returned_calls(function: ast.FunctionDef) -> list[ast.Call]:
    """The calls whose result it may return, as it is or through `.cuda()` and the like."""
    returned = [node.value for node in ast.walk(function) if isinstance(node, ast.Return) and node.value]
    returned = [value.elts[0] if isinstance(value, ast.Tuple) and value.elts else value for value in returned]
    names = {node.id for value in returned for node in ast.walk(value) if isinstance(node, ast.Name)}
    assigned = [n.value for n in ast.walk(function) if isinstance(n, ast.Assign) and dotted_name(n.targets[0]) in names]
    return [call for value in (*returned, *assigned) for call in calls_in(value)]


def _files_with_names(files: Files, tensors: Mapping[str, Tensor], by_prefix: Mapping[str, set[str]]) -> list[Path]:
    """Those with a class that have all top-level names, then those with the most of the checkpoint's words."""
    steps = (step for name in tensors for step in name.split(".")[:-1] or [name])
    words = list(dict.fromkeys(step.rstrip("0123456789_") for step in steps if not step.isdigit()))[:40]
    with_classes = [path for path in files.code if "class " in files.text(path)]
    scores = {
        path: sum(word in files.text(path) for word in words) + ("forward" in files.text(path)) for path in with_classes
    }
    ranked = sorted(filter(scores.get, scores), key=lambda path: -scores[path])
    complete = [path for path in ranked if any(_sets_all(files.text(path), tops) for tops in by_prefix.values())]
    return list(dict.fromkeys([*complete[:MOST_PARSED], *ranked[:MOST_UNLIKELY]]))


def _sets_all(text: str, tops: set[str]) -> bool:
    return all(
        "Sequential" in text if top.isdigit() else f".{top}" in text or f'{top}"' in text or f"{top}'" in text
        for top in tops
    )


def _classes(files: Files, path: Path, by_prefix: Mapping[str, set[str]]) -> Iterator[Candidate]:
    for node in definitions(files.tree(path)):
        if isinstance(node, ast.ClassDef) and node.bases:
            names, is_open = names_set_by(files, path, node, 0)
            for prefix, tops in by_prefix.items():
                covered = len(tops & names) / max(len(tops), 1)
                if covered >= 0.5 or is_open:
                    yield Candidate(path, node, prefix, covered == 1 and _sure_layers(node) <= tops)


def names_set_by(files: Files, path: Path, node: ast.ClassDef, depth: int) -> tuple[set[str], bool]:
    """The attributes that it and its bases set, and whether they may set others that no text shows."""
    if (known := files.class_names.get(node)) is not None:
        return known
    names = {n.attr for n in ast.walk(node) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    is_open = False
    text = files.text(path)
    for call in calls_in(node) if any(word in text for word in _NAMING_CALLS) else ():
        if dotted_name(call.func).removeprefix("self.") in _NAMING_CALLS:
            spelt = {arg.value for arg in call.args[:2] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)}
            names, is_open = names | spelt, is_open or not spelt
    for base in map(last_name, node.bases):
        homes = files.class_homes.get(base, [])
        homes = [path] if path in homes and base != node.name else homes[:3]
        parents = [
            (home, n) for home in homes for n in definitions(files.tree(home)) if n.name == base and n is not node
        ]
        for home, parent in parents if depth < 8 else ():
            if isinstance(parent, ast.ClassDef):
                inherited, is_open_too = names_set_by(files, home, parent, depth + 1)
                names, is_open = names | inherited, is_open or is_open_too
        is_open |= not parents and not _PLAIN_BASES.search(base)
    files.class_names[node] = names, is_open
    return names, is_open


def _sure_layers(node: ast.ClassDef) -> set[str]:
    """The layers with weights that every instance has."""
    constructor = constructor_of(node)
    return {
        last_name(line.targets[0])
        for line in (constructor.body if constructor else ())
        if isinstance(line, ast.Assign) and isinstance(line.value, ast.Call)
        if dotted_name(line.targets[0]).startswith("self.") and _WEIGHTED_LAYER.search(dotted_name(line.value.func))
    }


def _functions(files: Files, path: Path) -> Iterator[ast.FunctionDef]:
    return (n for n in definitions(files.tree(path)) if isinstance(n, ast.FunctionDef) and not does_work(n))


def _factories(files: Files, path: Path, known: list[Candidate]) -> Iterator[Candidate]:
    taken = {(candidate.node, candidate.prefix) for candidate in known}
    for node in _functions(files, path):
        called = {last_name(call.func) for call in returned_calls(node)}
        for built in sorted(
            (c for c in known if c.node.name in called), key=lambda c: (not c.is_likely, c.path != path)
        ):
            if (node, built.prefix) not in taken:
                taken.add((node, built.prefix))
                yield Candidate(path, node, built.prefix, built.is_likely, built)


def _library_factories(files: Files, path: Path, by_prefix: Mapping[str, set[str]]) -> Iterator[Candidate]:
    """Functions that return a Sequential, or a model of torchvision's or timm's."""
    for node in _functions(files, path):
        called = [call for call in returned_calls(node) if is_library_model(files.tree(path), call)]
        is_sequential = any(last_name(call.func) == "Sequential" for call in called)
        for prefix, tops in by_prefix.items() if called else ():
            yield Candidate(path, node, prefix, is_sequential and all(top.isdigit() for top in tops))


def is_library_model(tree: ast.Module, call: ast.Call) -> bool:
    imports = (
        node for node in tree.body if isinstance(node, ast.ImportFrom) and "vision.models" in (node.module or "")
    )
    imported = {alias.asname or alias.name for node in imports for alias in node.names}
    return bool(LIBRARY_MODEL.search(dotted_name(call.func))) or dotted_name(call.func) in imported
