"""What --model and --args say under --code, and how a candidate is spelt with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnconvert._errors import UsageError
from nnconvert._forward.project.factories import Factory
from nnconvert._forward.project.guesses import same
from nnconvert._forward.project.project import Project
from nnconvert._forward.project.solver import Attempt
from nnconvert._runtime.foreign_code import guarded, import_named
from nnconvert._runtime.project.source import CODE_SUFFIXES
from nnconvert._runtime.spec import NN_CLASSES, built_arguments
from nnconvert._wording import args_flag, quoted

_NAMED = "object"  # {"object": "torch.nn.SiLU"} is that class itself, where {"class": ...} is an instance


def locate(project: Project, model: str) -> tuple[Path | None, str]:
    """The project's file that `model` names, or None for an installed module; and the name in it."""
    where, _, name = model.strip().rpartition(":" if ":" in model else ".")
    if not where.lower().endswith(CODE_SUFFIXES):
        found = project.importer.locate(where, project.root / "_") if where else None
        return (found / "__init__.py" if found and found.is_dir() else found), name
    for path in (Path(where).expanduser(), project.root / where):
        if path.is_file():
            return path.resolve(), name
    raise UsageError(f"there is no file {where}. Check the name and the folder.")


def named_object(project: Project, spec: str) -> Any:
    path, name = locate(project, spec)
    if path is None:
        return import_named(spec)
    with guarded(f"taking {spec}"):
        found: Any = project.importer.module_at(path)
        for step in name.split("."):
            found = getattr(found, step)
    return found


def typed_arguments(project: Project, args: object, trust_code: bool) -> dict[str, Any] | list[Any]:
    def resolved(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {_NAMED}:
            return named_object(project, str(value[_NAMED]))
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        return [resolved(item) for item in value] if isinstance(value, list) else value

    arguments: dict[str, Any] | list[Any] = resolved(built_arguments(args, trust_code))
    return arguments


def as_json(project: Project, value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): as_json(project, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(project, item) for item in value]
    if isinstance(value, int | str | None) or (isinstance(value, float) and value - value == 0):
        return value
    name = getattr(value, "__qualname__", None) if callable(value) else None
    if not isinstance(name, str) or "<" in name:
        return str(value) if isinstance(value, float) else f"<{type(value).__name__}>"
    if value in NN_CLASSES.values():
        return {_NAMED: f"torch.nn:{name}"}
    path = project.importer.path_of(value.__module__)
    return {_NAMED: project.label(path, name) if path else f"{value.__module__}:{name}"}


def flags_for(project: Project, fit: Attempt, others: list[Attempt]) -> str:
    """The flags that single `fit` out among `others`."""
    factory = fit.start.factory
    own = factory.defaults | fit.values
    telling = {knob[0] for knob in fit.invented | fit.changed} | set(fit.start.typed)
    for other in others:
        if other.start.factory is factory:
            telling |= {name for name, value in other.values.items() if not same(value, own.get(name))}
            telling |= {
                name
                for name, value in fit.values.items()
                if not same(value, (factory.defaults | other.values).get(name))
            }
    args = _spellable({name: as_json(project, value) for name, value in own.items() if name in telling})
    return f"{model_flag(project, factory)} {args_flag(args)}" if args else model_flag(project, factory)


def model_flag(project: Project, factory: Factory) -> str:
    return f"--model {quoted(project.label(factory.path, factory.name))}"


def _spellable(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in values.items() if not (isinstance(value, str) and value.startswith("<"))}
    return {name: _spellable(value) if isinstance(value, dict) else value for name, value in kept.items()}
