"""What the search tells its user: what was chosen on what evidence, or why nothing was."""

import ast
import json
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from nnconvert._errors import UsageError
from nnconvert._forward.built_model import ModelOrigin
from nnconvert._forward.project.choice import NO_EFFECT
from nnconvert._forward.project.factories import REQUIRED
from nnconvert._forward.project.guesses import same
from nnconvert._forward.project.project import Project
from nnconvert._forward.project.search import SEARCH_SECONDS, OutOfTimeError, Search
from nnconvert._forward.project.solver import Attempt
from nnconvert._forward.project.starts import Start
from nnconvert._forward.project.typed import as_json, flags_for, model_flag
from nnconvert._runtime.project.source import dotted_name
from nnconvert._runtime.project.stand_ins import pip_install
from nnconvert._wording import listing, plural, quoted, shape_text

if TYPE_CHECKING:
    from torch import nn

_SOLVED, _DEFAULT = "the tensors", "its default"
_MOST_COMMANDS = 12
_LONGEST_VALUE = 40


def origin_of(project: Project, fit: Attempt) -> ModelOrigin:
    factory = fit.start.factory
    values = {name: value for name, value in (factory.defaults | fit.values).items() if value is not REQUIRED}
    sources = {name: fit.start.sources.get(name, _DEFAULT) for name in values}
    for knob, source in (fit.sources | dict.fromkeys(fit.invented | fit.changed, _SOLVED)).items():
        earlier = sources[knob[0]]
        is_partly = len(knob) > 1 and isinstance(knob[1], str) and earlier != _DEFAULT
        sources[knob[0]] = earlier if source in earlier else f"{earlier} and {source}" if is_partly else source
    return ModelOrigin(project.label(factory.path, factory.name), as_json(project, values), sources)


def notes_on(search: Search, fit: Attempt, origin: ModelOrigin, rivals: int) -> list[str]:
    site = fit.start.site
    called = f", as {site.source} does" if site else ""
    alike = f" {plural(rivals, 'other fit')} gave the same outputs." if rivals else ""
    notes = [f"built {origin.factory}{called}; the file's names and shapes fit it.{alike}"]
    by_source: dict[str, list[str]] = defaultdict(list)
    for name, source in origin.sources.items():
        by_source[source].append(_assignment(name, origin.args[name]))
    if stated := [f"{listing(items, 8)} from {source}" for source, items in by_source.items() if source != _DEFAULT]:
        notes.append(f"took {'; '.join(stated)}.")
    if unconfirmed := _unconfirmed(search, fit, origin):
        notes.append(f"the weights cannot confirm these defaults: {listing(unconfirmed, 8)}. --args sets others.")
        if unused := _unusable_configs(search, fit):
            notes.append(f"{listing(unused, 3)} may set them, but cannot be parsed, or gave values that fail.")
    return notes


def stand_in_notes(project: Project, model: "nn.Module") -> list[str]:
    """For the files that define the model's classes."""
    kinds = {kind for _, module in model.named_modules() for kind in type(module).__mro__}
    paths = {project.importer.path_of(kind.__module__) for kind in kinds}
    names = list(dict.fromkeys(name for path, name in project.importer.stood_in if path in paths))
    return [f"did without what is not installed: {listing(names, 3)}."] if names else []


def open_choice(project: Project, fits: list[Attempt], command: str) -> UsageError:
    factory = fits[0].start.factory
    own = factory.defaults | fits[0].values
    differing = [n for n in own if any(not same(own[n], (factory.defaults | fit.values).get(n)) for fit in fits)]
    if all(fit.start.factory is factory for fit in fits):
        problem = f"the weights fit {factory.name}, but nothing settles {listing(differing)}, which changes the result."
    else:
        problem = "the weights fit several models that compute different things, and nothing says which was saved."
    return UsageError("\n".join([f"{problem} Pick one, or give other --args:", *_commands(project, fits, command)]))


def unbuilt(project: Project, start: Start, why: str, fit: Attempt, command: str) -> UsageError:
    factory = fit.start.factory
    names = [*fit.values, *(start.values if start.factory is factory else ())]
    args = json.dumps(as_json(project, {name: (factory.defaults | fit.values).get(name) for name in names}))
    meant = f"{start.site.source} calls {start.factory.name}" if start.site else f"the project has {start.factory.name}"
    return UsageError(
        f"{meant} for these weights, but {why}\n"
        "This fits them too, but may compute something else:\n"
        f"  {command} {model_flag(project, factory)} --args {quoted(args)}"
    )


def out_of_time(search: Search, command: str) -> UsageError:
    lines = [
        f"the search was stopped after {SEARCH_SECONDS} s. Give --code a smaller folder, or add --model FILE.py:Name."
    ]
    if fits := search.best_fits():
        lines += ["These fitted so far:", *_commands(search.project, fits, command)]
    return UsageError("\n".join(lines))


def part_commands(parts: list[str], command: str) -> list[str]:
    return [f"  {command} --module {quoted(part)}" for part in parts[:_MOST_COMMANDS]]


def no_fit(search: Search, parts: list[str], command: str) -> UsageError:
    """`parts` are those of the file that a class may fit."""
    project = search.project
    lines = [f"no class or function in {project.files.place} fits these weights."]
    if search.misses:
        nearest = min(search.misses, key=lambda miss: miss.distance)
        factory = nearest.start.factory
        lines += [f"The nearest is {project.label(factory.path, factory.name)}:", *_differences(search, nearest)]
    built = {project.label(miss.start.factory.path, miss.start.factory.name) for miss in search.misses}
    lines += [f"{label}: {why}" for label, why in search.failures.items() if label not in built][:3]
    if packages := list(dict.fromkeys(name.partition(".")[0] for _, name in project.importer.stood_in)):
        lines.append(f"The code uses packages that are not installed, and may need them: {pip_install(packages)}")
    if parts and not search.failures:
        return UsageError(
            "\n".join([*lines, "The file holds several networks. Take one:", *part_commands(parts, command)])
        )
    return UsageError("\n".join([*lines, "Name the class with --model FILE.py:Name, and its arguments with --args."]))


def _commands(project: Project, fits: list[Attempt], command: str) -> list[str]:
    lines = list(dict.fromkeys(f"  {command} {flags_for(project, fit, fits)}" for fit in fits))
    return [*lines[:_MOST_COMMANDS], *([f"and {len(lines) - _MOST_COMMANDS} more"] if lines[_MOST_COMMANDS:] else [])]


def _differences(search: Search, miss: Attempt) -> list[str]:
    gap, tensors = miss.gap, search.tensors_for(miss.start.factory)
    lacks = (("file", gap.missing), ("model", gap.extra))
    lines = [
        f"  the {side} lacks {plural(len(names), 'tensor')}: {listing(sorted(names), 3)}"
        for side, names in lacks
        if names
    ]
    for name in sorted(gap.reshaped)[:2]:
        lines.append(
            f"  {name} is {shape_text(tensors[name].shape)} in the file, {shape_text(gap.shapes[name])} in the model"
        )
    return lines


def _unconfirmed(search: Search, fit: Attempt, origin: ModelOrigin) -> list[str]:
    """A parser's defaults are defaults too."""
    solver, site = search.solver(fit.start), fit.start.site
    found = []
    for name, source in origin.sources.items():
        is_option = site is not None and source == site.source and re.match(r"(args|opt)\w*\.", site.text_of(name))
        value = origin.args[name]
        is_default = source == _DEFAULT or source.startswith("the defaults") or is_option
        if is_default and value is not None and not NO_EFFECT.search(name):
            try:
                found += [] if solver.is_confirmed(fit, (name,)) else [_assignment(name, value)]
            except OutOfTimeError:
                found.append(_assignment(name, value))
    return found + _options_read(search.project, fit)


def _unusable_configs(search: Search, fit: Attempt) -> list[str]:
    """Among those that name an argument."""
    files = search.project.files
    failed = [start.evidence for start, _ in search.unbuilt if start.factory is fit.start.factory]
    paths = [path for path, tree in files.config_trees.items() if not isinstance(tree, dict | list)]
    paths += [evidence.path for evidence in failed if evidence and evidence.path in files.config_trees]
    return [files.shown(path) for path in dict.fromkeys(paths) if path]


def _options_read(project: Project, fit: Attempt) -> list[str]:
    """The options that a class reads straight from a parser's result, which the checkpoint does not store."""
    factory = fit.start.factory
    parsed = (
        re.findall(r"(?m)^ {0,4}(\w+) *= *\w+\.parse_args\(", project.files.text(factory.path)) if factory.path else []
    )
    nodes = ast.walk(factory.node) if factory.node else ()
    read = {dotted_name(n): n for n in nodes if isinstance(n, ast.Attribute) and dotted_name(n.value) in parsed}
    stored = {name for section in project.stored.sections for name in section.own}
    return [
        name
        for name, node in read.items()
        if node.attr not in stored and dotted_name(node.value) not in factory.defaults
    ]


def _assignment(name: str, value: Any) -> str:
    text = (
        value["object"].rpartition(":")[2]
        if isinstance(value, dict) and value.keys() == {"object"}
        else json.dumps(value)
    )
    return f"{name}={text}" if len(text) <= _LONGEST_VALUE else name
