"""The model of a checkpoint, from the project that --code names."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._forward.built_model import ModelOrigin, UserModel
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.project import choice, report, typed, whole
from nnconvert._forward.project.factories import Factory, defaults_of, factory_of
from nnconvert._forward.project.hints import find_hints, width_hints
from nnconvert._forward.project.inference import follow_inference
from nnconvert._forward.project.loose_sizes import with_loose_sizes
from nnconvert._forward.project.matching import MOST_UNLIKELY, Candidate, find_candidates, parts_with_a_class, views
from nnconvert._forward.project.passed_over import passed_over, require_no_inference_class
from nnconvert._forward.project.project import Project
from nnconvert._forward.project.recipes import find_recipes
from nnconvert._forward.project.search import OutOfTimeError, Search
from nnconvert._forward.project.solver import Attempt
from nnconvert._forward.project.starts import STATED, Start
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.inputs import InputSpec
from nnconvert._model.tensor import Tensor
from nnconvert._progress import Progress
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.load_weights import differences, load_unlisted
from nnconvert._runtime.prepare import prepared
from nnconvert._runtime.project.stand_ins import MissingPackageError
from nnconvert._runtime.project.trial import Gap
from nnconvert._wording import quoted


def build_from_project(
    checkpoint: Checkpoint, code: ModelCode, inputs: Sequence[InputSpec] | None, command: str, progress: Progress | None
) -> UserModel:
    """`command` starts the commands that a refusal prints."""
    assert code.code is not None
    project = Project(Path(code.code), checkpoint, code.trust_code)
    use = choice.Use(inputs, code.method)
    if " --code " not in command:
        command = f"{command} --code {quoted(code.code)}"
    if code.method and " --method " not in command:
        command = f"{command} --method {quoted(code.method)}"
    try:
        unrestored = None
        if checkpoint.module.framework == "pytorch" and code.args is None:
            try:
                return _restored(project, checkpoint, code, use)
            except UnsupportedError as error:  # its constructor may still give the same model
                unrestored = error.args[0]
        return _searched(project, checkpoint, code, use, command, progress, unrestored)
    except choice.OpenChoiceError as error:
        raise report.open_choice(project, error.fits, command) from None
    except choice.NoForwardError as error:
        problem = f"the weights fit {error.name}, which has no {use.method or 'forward'}. Take a part or a method:"
        raise UsageError("\n".join([problem, *(f"  {command} {flag}" for flag in error.flags)])) from None


def _restored(project: Project, checkpoint: Checkpoint, code: ModelCode, use: choice.Use) -> UserModel:
    stored = checkpoint.module
    tops = whole.stored_classes(project, stored)
    if code.model is not None:
        path, name = typed.locate(project, code.model)
        if path is None or not any(part.type == name for _, part in stored.named_modules()):
            raise UnsupportedError(f"{name} is not the class that the file stores.")
        tops = [Factory(name, path, typed.named_object(project, code.model), "", {})]
    if not tops:  # a container of torch.nn's, with the project's layers in it
        return UserModel(whole.restored(project, stored, None), ["restored the stored model on the project's classes."])
    no_gap = Gap({}, frozenset(), frozenset(), frozenset(), frozenset())
    fits = [Attempt(Start(top, STATED, STATED), {}, no_gap, (0, 0)) for top in tops]
    hints = find_hints(project, tops[0], None, stored.options, None)

    def make(fit: Attempt) -> choice.Built:
        return choice.Built(prepared(whole.restored(project, stored, fit.start.factory)), [])

    fit = choice.choose(fits, make, use, hints)
    model, label = make(fit).module, project.label(fit.start.factory.path, fit.start.factory.name)
    notes = [
        f"restored {label} from the attributes that the file stores; no constructor ran.",
        *differences(model, stored),
        *follow_inference(project, fit.start.factory, model, code.method, {}),
    ]
    return UserModel(model, notes + report.stand_in_notes(project, model), ModelOrigin(label, {}, {}), hints)


def _searched(
    project: Project,
    checkpoint: Checkpoint,
    code: ModelCode,
    use: choice.Use,
    command: str,
    progress: Progress | None,
    unrestored: str | None,
) -> UserModel:
    tensors = checkpoint.tensors
    search = Search(project, tensors, typed.typed_arguments(project, code.args, code.trust_code), progress)
    try:
        for factories in _rounds(search, tensors, code.model):
            search.run(factories)
            if search.fits:
                break
        fits = choice.contenders(search)
    except OutOfTimeError:
        raise report.out_of_time(search, command) from None
    if not fits:
        error = report.no_fit(search, [] if checkpoint.part else parts_with_a_class(project.files, tensors), command)
        raise UsageError(f"{unrestored}\n{error}") if unrestored else error
    if code.args is None and (better := passed_over(search, fits[0])):
        raise report.unbuilt(project, *better, fits[0], command)
    if code.model is None:
        require_no_inference_class(project, fits[0], tensors, command)
    first = fits[0].start
    hints = find_hints(project, first.factory, first.site, fits[0].values, first.evidence)
    hints += width_hints(project, fits[0])
    make = partial(choice.build, search, tensors=tensors, use=use)
    fit = choice.choose(fits, make, use, hints)
    model, load_notes = make(fit)
    stand_ins = report.stand_in_notes(project, model)
    if (unlike := differences(model, checkpoint.module)) and code.model is None:
        raise UsageError(
            "\n".join([str(unrestored), f"{first.factory.name} fits the weights, but is built otherwise:", *unlike])
        )
    load_unlisted(model, checkpoint.module)
    if checkpoint.stored_module is None:
        choice.require_no_chance(model, partial(make, fit), use, hints)
    origin = report.origin_of(project, fit)
    notes = [*report.notes_on(search, fit, origin, len(fits) - 1), *stand_ins, *load_notes, *unlike]
    notes += follow_inference(project, fit.start.factory, model, code.method, fit.start.typed)
    return UserModel(model, notes, origin, hints)


def _rounds(search: Search, tensors: Mapping[str, Tensor], model: str | None) -> Iterator[list[Factory]]:
    """The factories to try. A later round is for when no earlier one fits."""
    project = search.project
    candidates = find_candidates(project.files, tensors)
    by_prefix = views(tensors)
    recipes = partial(find_recipes, project, by_prefix=by_prefix)
    if model is not None:
        named = [c for c in candidates if (c.path, c.node.name) == typed.locate(project, model)]
        try:
            yield _named(search, model, candidates, tensors, recipes({c.node.name for c in candidates}))
        except CodeError:
            if not any(_factories(search, named, with_loose_sizes)):
                raise
        yield [*_factories(search, named, with_loose_sizes)]
        return
    names = {candidate.node.name for candidate in candidates if candidate.is_likely}
    likely = [candidate for candidate in candidates if candidate.is_likely and not _adds_numpy(candidate.node, names)]
    made = list(recipes({candidate.node.name for candidate in likely}))
    is_numbered = all(top.isdigit() for top in list(by_prefix.values())[-1])
    early = [
        recipe for recipe in made if is_numbered or any(c.node.name in ast.unparse(recipe.trees[0]) for c in likely)
    ]
    yield [*_factories(search, likely), *early]
    unlikely = [candidate for candidate in candidates if candidate not in likely][:MOST_UNLIKELY]
    yield [*_factories(search, unlikely), *(recipe for recipe in made if recipe not in early)]
    yield [*_factories(search, likely, with_loose_sizes)]


def _factories(
    search: Search, candidates: list[Candidate], made: Callable[[Project, Candidate], Factory | None] = factory_of
) -> Iterator[Factory]:
    for candidate in candidates:
        search.check_time()
        try:
            yield from filter(None, [made(search.project, candidate)])
        except (CodeError, MissingPackageError) as error:
            search.failures[search.project.label(candidate.path, candidate.node.name)] = str(error)


def _named(
    search: Search, model: str, candidates: list[Candidate], tensors: Mapping[str, Tensor], recipes: Iterator[Factory]
) -> list[Factory]:
    """What --model names, for the whole file and for each part of it."""
    project = search.project
    path, name = typed.locate(project, model)
    found: Any = (
        next((recipe for recipe in recipes if (recipe.path, recipe.name) == (path, name)), None)
        if "@" in name
        else None
    )
    for node in reversed(project.definitions(path) if path and not found else []):
        if path and not found and name in (node.name, f"{node.name}@{node.lineno}"):
            known = next(
                (candidate for candidate in candidates if candidate.node is node), Candidate(path, node, "", True)
            )
            with suppress(MissingPackageError):
                found = factory_of(project, known)
    if found is None:
        make = typed.named_object(project, model)
        found = Factory(name if path else model, path, make, "", defaults_of(make))
    by_prefix = views(tensors)
    deepest = list(by_prefix)[-1]
    parts = [f"{deepest}{top}." for top in sorted(by_prefix[deepest]) if not top.isdigit()]
    return [replace(found, prefix=prefix) for prefix in [*by_prefix, *(parts if len(parts) <= 6 else ())]]


def _adds_numpy(node: ast.AST, networks: set[str]) -> bool:
    """A subclass of one of `networks` whose `forward` takes and gives numpy arrays, as a demo's may."""
    if not isinstance(node, ast.ClassDef) or not networks.intersection(map(ast.unparse, node.bases)):
        return False
    text = "".join(ast.unparse(method) for method in node.body if getattr(method, "name", "") == "forward")
    return "from_numpy(" in text and ".numpy()" in text
