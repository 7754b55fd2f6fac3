"""How a project runs its model for inference: the flags that it passes, and the method that it calls."""

import ast
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from nnconvert._forward.project.factories import Factory
from nnconvert._forward.project.project import Place, Project
from nnconvert._forward.project.sites import find_sites, is_smoke_test, nearness
from nnconvert._runtime.project.source import dotted_name
from nnconvert._runtime.project.trial import has_method, is_module

if TYPE_CHECKING:
    from torch import nn

_INFERS = re.compile(r"(?i)test|eval|valid|predict|infer")
_FACTOR = re.compile(r"scale|factor|temperature|alpha|ratio|iters|^(n|num)_")
_NO_INFERENCE = re.compile(r"load|save|init|reset|set_|fuse|summary|^to_|freeze|train|switch")


def follow_inference(
    project: Project, factory: Factory, model: "nn.Module", method: str | None, typed: Mapping[str, Any]
) -> list[str]:
    """Gives `forward` the settings on which its calls in inference agree, or their `typed` namesakes. Gives notes."""
    if method not in (None, "forward"):
        return []
    calls = list(_calls(project, factory))
    forwards = [(call, place) for name, call, place in calls if name in ("", "forward")]
    if not forwards and factory.node and re.search(r"self(\.forward|\.__call__)?\(", ast.unparse(factory.node)):
        return []  # another method wraps it
    if not forwards:
        return [
            f"{project.line(place.path, call)} calls {name}, not forward, which was taken. --method {name} takes that."
            for name, call, place in calls
            if call.args and not _NO_INFERENCE.search(name)
            if has_method(model, name) or is_module(getattr(model, name, None))
        ][:1]
    parameters = inspect.signature(model.forward).parameters
    first, *others = (_settings(project, call, place, list(parameters)) for call, place in forwards)
    flags: dict[str, Any] = {}
    for name, parameter in reversed(list(parameters.items())[1:]):
        if name in first and all(other.get(name, parameter.default) == first[name] for other in others):
            flags |= {} if first[name] == parameter.default else {name: typed.get(name, first[name])}
        elif parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            break  # tensors go by position, so none may follow a flag
    if flags:
        model.forward = partial(model.forward, **flags)
    source = project.line(forwards[0][1].path, forwards[0][0])
    return [
        f"passed {name}={value!r} to forward, as {'--args says' if name in typed else f'{source} does'}."
        for name, value in flags.items()
    ]


def _calls(project: Project, factory: Factory) -> Iterator[tuple[str, ast.Call, Place]]:
    """The method, the call and its place, in the scripts that are nearest to the checkpoint."""
    sites = [
        site
        for made in filter(None, (factory, factory.builds))
        for site in find_sites(project, made)
        if site.variable and not is_smoke_test(project, site, made)
    ]
    nearest = max((nearness(project, site) > 0 for site in sites), default=False)
    for site in (site for site in sites if (nearness(project, site) > 0) == nearest):
        for call, place in project.calls(site.place.path):
            called = re.fullmatch(rf"{re.escape(site.variable)}(?:\.(\w+))?", dotted_name(call.func))
            is_same = place.owner is site.place.owner or not site.variable.startswith("self.")
            if called and is_same and (not site.trains or (place.function and _INFERS.search(place.function.name))):
                yield called[1] or "", call, place


def _settings(project: Project, call: ast.Call, place: Place, names: list[str]) -> dict[str, Any]:
    """Literal flags and text, and factors. Another number may be a mere example, as a timestep is."""
    given = dict(zip(names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords if k.arg}
    found = {}
    for name, node in given.items():
        if isinstance(node, ast.Constant) and isinstance(node.value, bool | str | None):
            found[name] = node.value
        elif _FACTOR.search(name) and type(value := project.value(node, place)) in (int, float):
            found[name] = value
    return found
