"""Builds a model from its name and arguments, or from a nest of {"class": ..., "args": ...}."""

import inspect
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from nnconvert import _limits
from nnconvert._errors import UsageError, blaming
from nnconvert._runtime.foreign_code import guarded, import_named
from nnconvert._wording import args_flag, listing, suggestion

NN_CLASSES: dict[str, type[nn.Module]] = {
    name: value for name, value in vars(nn).items() if isinstance(value, type) and issubclass(value, nn.Module)
}
_QUOTED_VALUE = re.compile(r"(?i:true|false|null)|None|[-+]?\.?\d[\d.eE+-]*")


def build_named(name: str, args: object, trust_code: bool, find: Callable[[str], Any] = import_named) -> nn.Module:
    """Calls the class or factory that the user typed. `args` may be JSON text, and may hold specs."""
    args = parsed_arguments(args)
    return _as_model(_call(find(name.strip()), name, args, "--args", trust_code, 0), name)


def built_arguments(args: object, trust_code: bool) -> Any:
    """The typed arguments as a dict or a list, with the specs among them built."""
    built = _arguments(parsed_arguments(args), "--args", trust_code, 0)
    return [built] if isinstance(built, nn.Module) else built


def parsed_arguments(args: object) -> object:
    if isinstance(args, str):
        args = _parse(args, "--args", f" Quote it for the shell, as in {args_flag({'num_classes': 10})}.")
    return {} if args is None else args


def build_spec_file(path: Path, trust_code: bool) -> nn.Module:
    with blaming(path):
        try:
            text = path.read_bytes()
        except OSError as error:
            raise UsageError(f"the spec cannot be read: {error.strerror}.") from None
        return build_spec(_parse(text, "the spec"), trust_code)


def build_spec(spec: object, trust_code: bool) -> nn.Module:
    """Without `trust_code` only the module classes of torch.nn may be named."""
    if not _is_spec(spec):
        raise UsageError('a spec is an object such as {"class": "torch.nn.Linear", "args": [4, 2]}.')
    return _as_model(_build(spec, "spec", trust_code, 0), "the spec")


def _parse(text: str | bytes, what: str, advice: str = "") -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what} is not JSON: {error}.{advice}") from None


def _is_spec(value: object) -> bool:
    return isinstance(value, dict) and any(str(key).lower() == "class" for key in value)


def _build(value: Any, place: str, trust_code: bool, depth: int) -> Any:
    _limits.TREE_DEPTH.check(depth)
    if isinstance(value, list):
        return [_build(item, f"{place}[{i}]", trust_code, depth + 1) for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if not _is_spec(value):
        return {key: _build(item, f"{place}.{key}", trust_code, depth + 1) for key, item in value.items()}
    spec = {str(key).lower(): item for key, item in value.items()}
    if unknown := [key for key in spec if key not in ("class", "args")]:
        raise UsageError(
            f'{place}: unknown key "{unknown[0]}". A spec has "class" and "args", which holds all arguments.'
        )
    factory = _find(spec["class"], f"{place}.class", trust_code)
    args = {} if spec.get("args") is None else spec["args"]
    return _call(factory, spec["class"], args, f"{place}.args", trust_code, depth + 1)


def _find(name: object, place: str, trust_code: bool) -> Any:
    if not isinstance(name, str):
        raise UsageError(f'{place}: expected a name such as "torch.nn.Linear", found {json.dumps(name)}.')
    package, _, short = name.strip().replace(":", ".").rpartition(".")
    if package in ("", "nn", "torch.nn") or package.startswith("torch.nn.modules"):
        if short in NN_CLASSES:
            return NN_CLASSES[short]
        if not (trust_code and package == "torch.nn" and hasattr(nn, short)):
            raise UsageError(f"{place}: torch.nn has no module class {short}.{suggestion(short, NN_CLASSES)}")
    if not trust_code:
        raise UsageError(f"{place}: {name} is no torch.nn module class, so it could run any code. Add --trust-code.")
    try:
        return import_named(name)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error


def _arguments(args: object, place: str, trust_code: bool, depth: int) -> Any:
    if not isinstance(args, dict | list):
        raise UsageError(f"{place}: expected an object or a list of arguments, found {json.dumps(args)}.")
    return _build(args, place, trust_code, depth)


def _call(factory: Callable[..., Any], name: str, args: object, place: str, trust_code: bool, depth: int) -> Any:
    built = _arguments(args, place, trust_code, depth)
    if factory is nn.Sequential:
        return _sequential(built, place)
    if isinstance(built, nn.Module):
        built = [built]
    if factory in NN_CLASSES.values() and isinstance(built, dict):
        built = {key: _for_torch(value, f"{place}.{key}") for key, value in built.items()}
    elif factory in NN_CLASSES.values():
        built = [_for_torch(value, f"{place}[{i}]") for i, value in enumerate(built)]
    positional, named = ([], built) if isinstance(built, dict) else (built, {})
    _check_names(factory, name, named, place)
    with guarded(f"{place}: calling {name}", "Check the arguments."):
        return factory(*positional, **named)


def _for_torch(value: Any, place: str) -> Any:
    """JSON has no tuples, and some layers take nothing else. Text such as "false" would pass for true."""
    if isinstance(value, str) and _QUOTED_VALUE.fullmatch(value):
        raise UsageError(f'{place}: "{value}" is text. Write a number, true, false or null without quotes.')
    return tuple(value) if isinstance(value, list) else value


def _sequential(args: Any, place: str) -> nn.Sequential:
    """Takes a list of layers, or an object that names them."""
    if isinstance(args, nn.Module):
        args = [args]
    for key, layer in args.items() if isinstance(args, dict) else enumerate(args):
        if not isinstance(layer, nn.Module):
            step = f"[{key}]" if isinstance(key, int) else f".{key}"
            raise UsageError(f'{place}{step}: a Sequential takes layers, each an object with a "class".')
    with guarded(f"{place}: calling Sequential"):
        return nn.Sequential(OrderedDict(args)) if isinstance(args, dict) else nn.Sequential(*args)


def _check_names(factory: Callable[..., Any], name: str, named: dict[str, Any], place: str) -> None:
    try:
        parameters = inspect.signature(factory).parameters
    except (TypeError, ValueError):  # the call itself will tell
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for key in named:
        if key not in parameters:
            hint = suggestion(key, parameters) or f" It takes: {listing(list(parameters), 12) or 'none'}."
            raise UsageError(f"{place}: {name} has no argument {key!r}.{hint}")


def _as_model(built: object, maker: str) -> nn.Module:
    if not isinstance(built, nn.Module):
        raise UsageError(
            f"{maker} gives a {type(built).__name__}, not a torch.nn.Module. Name a model's class or factory."
        )
    return built
