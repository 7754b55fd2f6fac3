"""Keeps a model that fits from being taken in place of a likelier one that could not be built, or fits in part."""

import ast
import re
from collections.abc import Mapping

from nnconvert._errors import UsageError
from nnconvert._forward.project.choice import NO_EFFECT
from nnconvert._forward.project.factories import Factory
from nnconvert._forward.project.matching import definitions, names_set_by, views
from nnconvert._forward.project.project import Project
from nnconvert._forward.project.search import Search, key_of
from nnconvert._forward.project.sites import TRAINS
from nnconvert._forward.project.solver import Attempt
from nnconvert._forward.project.starts import Start
from nnconvert._forward.project.typed import model_flag
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.project.source import last_name
from nnconvert._wording import listing, quoted

_CLEAR_LEAD = 3  # in rank, for the call of another class


def passed_over(search: Search, fit: Attempt) -> tuple[Start, str] | None:
    """Such a start, and why it failed."""
    for start, error in search.unbuilt:
        if _is_better_call(start, fit) or _wraps(start.factory, fit.start.factory):
            return start, str(error)
    for miss in search.misses:
        if _wraps(miss.start.factory, fit.start.factory):
            return miss.start, "no arguments were found with which it fits"
    return None


def require_no_inference_class(project: Project, fit: Attempt, tensors: Mapping[str, Tensor], command: str) -> None:
    """Refuses a class that only training builds, where inference puts a part of the weights into another."""
    files, factory = project.files, fit.start.factory
    if fit.start.site is None or not fit.start.site.trains:
        return
    tops = views(tensors).get(factory.prefix, set())
    for script in files.code:
        text = files.text(script)
        if (
            not files.names_checkpoint(text)
            or TRAINS.search(text)
            or re.search(rf"\b{re.escape(factory.name)}\b", text)
        ):
            continue
        called = {last_name(call.func) for call, _ in project.calls(script)}
        for home in (home for name in sorted(called) for home in files.class_homes.get(name, [])):
            for node in definitions(files.tree(home)):
                if not isinstance(node, ast.ClassDef) or node.name not in called:
                    continue
                if (parts := names_set_by(files, home, node, 0)[0] & tops) and parts < tops:
                    commands = [f"  {command} --module {quoted(factory.prefix + part)}" for part in sorted(parts)]
                    problem = (
                        f"the weights fit {factory.name}, which training builds, but {files.shown(script)} loads only "
                        f"{listing(sorted(parts))} of them, into {node.name}. Pick the part or the whole:"
                    )
                    raise UsageError("\n".join([problem, *commands, f"  {command} {model_flag(project, factory)}"]))


def _is_better_call(start: Start, fit: Attempt) -> bool:
    factory = fit.start.factory
    if start.site is None or start.evidence or start.rank <= fit.rank:
        return False
    if start.factory is not factory:
        return start.rank >= fit.rank + _CLEAR_LEAD and not start.unknown and start.factory.builds is not factory
    own = factory.defaults | fit.values
    unseen = [name for name, value in start.values.items() if isinstance(value, bool | float | str) or callable(value)]
    return any(key_of(start.values[name]) != key_of(own.get(name)) and not NO_EFFECT.search(name) for name in unseen)


def _wraps(outer: Factory, inner: Factory) -> bool:
    """`outer` keeps an `inner` under the checkpoint's prefix, and its `forward` does more than call that."""
    if not isinstance(outer.node, ast.ClassDef) or len(outer.prefix) >= len(inner.prefix):
        return False
    attribute = f"self.{inner.prefix.removeprefix(outer.prefix).partition('.')[0]}"
    values = [
        n.value for n in ast.walk(outer.node) if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == attribute
    ]
    forward = next((n for n in outer.node.body if isinstance(n, ast.FunctionDef) and n.name == "forward"), None)
    if forward is None or not any(f"{inner.name}(" in ast.unparse(value) for value in values):
        return False
    work = [node for node in ast.walk(forward) if isinstance(node, ast.Call | ast.BinOp | ast.Subscript)]
    return len(work) > 1
