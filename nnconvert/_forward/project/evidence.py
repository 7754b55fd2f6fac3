"""Named values that may be a model's arguments: those in the checkpoint, in config files and in argument parsers."""

import ast
import json
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nnconvert._forward.project.files import Files
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.record import Record
from nnconvert._model.traverse import members
from nnconvert._runtime.project.source import calls_in, last_name

MOST_CONFIGS = 200
_MOST_VALUES = 20_000  # in one file, where shared references could spell far more
_DEEPEST = 8
_ABOUT_TRAINING = re.compile(r"(?i)optim|sched|loss|criteri|callback|^loops$|scaler|param_groups|metrics|history")
_PROGRESS = re.compile(r"(?i)(global_|best_|start_)?(epoch|step|iter|iteration)s?|loss|lr|version|date|format")
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")  # YAML 1.1 reads 1e-5 as text
_INTERPOLATION = re.compile(r"\$\{\.*([\w.]+)\}")
_FLAG = re.compile(r" --([A-Za-z][\w-]*)((?:[ =]+(?!-[-A-Za-z])[^\s`|>#&;]+)*)")
_LEFT_OUT = object()


class Section(NamedTuple):
    own: dict[Any, Any]
    inherited: dict[Any, Any]  # the entries of the sections around it


@dataclass(eq=False)
class Evidence:
    source: str  # as the notes name it
    tree: dict[Any, Any]
    path: Path | None = None

    @cached_property
    def sections(self) -> list[Section]:
        return list(_sections(self.tree, {}))

    @cached_property
    def strings(self) -> set[str]:
        return set(_strings(self.tree))

    def best_sections(self, names: Collection[str]) -> list[Section]:
        """Those that hold the most of `names`."""
        counts = [len(section.own.keys() & names) for section in self.sections]
        return [section for section, count in zip(self.sections, counts, strict=True) if count == max(counts) > 0]

    def lookup(self, name: str) -> Any:
        """The one value that it has under `name`, at any depth. Raises KeyError for none or several."""
        values = [section.own[name] for section in self.sections if name in section.own]
        if len(set(map(repr, values))) != 1:
            raise KeyError(name)
        return values[0]


def stored_evidence(checkpoint: Checkpoint) -> Evidence:
    metadata = {key: _decoded(value) for key, value in checkpoint.contents.metadata.items()}
    root = _plain(checkpoint.contents.root, iter(range(_MOST_VALUES)), 0)
    tree = _plain(metadata, iter(range(_MOST_VALUES)), 0) | (root if isinstance(root, dict) else {})
    kept = {key: _decoded(value) for key, value in tree.items() if not _PROGRESS.fullmatch(str(key))}
    return Evidence("the checkpoint", kept)


def config_evidence(files: Files, names: Collection[str]) -> list[Evidence]:
    """The YAML and JSON files that have any of `names` as a key."""
    key = re.compile(rf"\b(?:{'|'.join(map(re.escape, names))})[\"']? *[:=]")
    relevant = (path for path in files.configs if names and key.search(files.text(path)))
    found = []
    for path in islice(relevant, MOST_CONFIGS):
        if path not in files.config_trees:
            files.config_trees[path] = _parse_config(path, files.text(path))
        if isinstance(tree := files.config_trees[path], dict):
            found.append(Evidence(files.shown(path), tree, path))
    return found


def parser_evidence(files: Files) -> list[Evidence]:
    """The literal defaults of each file that calls `add_argument`."""
    found = []
    for path in files.mentioning(["add_argument"], MOST_CONFIGS // 5):
        options = (call for call in calls_in(files.tree(path)) if last_name(call.func) == "add_argument")
        defaults = dict(pair for call in options for pair in _default_of(call))
        found.append(Evidence(f"the defaults in {files.shown(path)}", defaults, path))
    return found


def command_evidence(files: Files) -> Evidence:
    """The flags on which all agree of the commands, in READMEs and shell scripts, that name the checkpoint."""
    commands = [
        {name.replace("-", "_"): _flag_value(text.lstrip("=").split()) for name, text in _FLAG.findall(line)}
        for line in files.commands
    ]
    merged = {name: value for command in commands for name, value in command.items()}
    agreed = {name: value for name, value in merged.items() if all(c.get(name, value) == value for c in commands)}
    return Evidence("a command in the project's manual", agreed)


def keys_in(value: Any) -> Iterator[str]:
    """Those that are text, at any depth."""
    if isinstance(value, dict):
        yield from (key for key in value if isinstance(key, str))
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from keys_in(item)


def _flag_value(words: list[str]) -> Any:
    values = []
    for word in words:
        try:
            values.append(ast.literal_eval(word))
        except (ValueError, SyntaxError, TypeError):
            values.append(word)
    return values if values[1:] else values[0] if values else True


def _default_of(call: ast.Call) -> Iterator[tuple[str, Any]]:
    keywords: dict[str | None, Any] = {}
    for keyword in call.keywords:
        with suppress(ValueError, TypeError, SyntaxError):
            keywords[keyword.arg] = (
                last_name(keyword.value) if keyword.arg == "type" else ast.literal_eval(keyword.value)
            )
    flags = [arg.value for arg in call.args if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
    if "action" in keywords and keywords["action"] in ("store_true", "store_false"):
        keywords.setdefault("default", keywords["action"] == "store_false")
    if flags and "default" in keywords:
        name = max(flags, key=lambda flag: flag.startswith("--")).lstrip("-").replace("-", "_")
        is_number = keywords.get("type") in ("int", "float") and isinstance(keywords["default"], str)
        with suppress(ValueError):
            yield keywords.get("dest", name), json.loads(keywords["default"]) if is_number else keywords["default"]


def _parse_config(path: Path, text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Reads a tagged value as the plain one under the tag."""

    def untagged(loader: Any, _tag: str, node: Any) -> Any:
        return getattr(loader, f"construct_{node.id}")(node)

    Loader.add_multi_constructor("", untagged)
    try:
        parse = {".json": json.loads, ".toml": tomllib.loads}.get(path.suffix.lower())
        tree = parse(text) if parse else yaml.load(text.expandtabs(), Loader)
    except (ValueError, RecursionError, yaml.YAMLError):
        return None
    plain = _plain(tree, iter(range(_MOST_VALUES)), 0)
    return _resolved(plain, plain)


def _resolved(value: Any, root: Any) -> Any:
    """With OmegaConf's `${a.b}` filled in."""
    if isinstance(value, dict):
        return {key: _resolved(item, root) for key, item in value.items()}
    if isinstance(value, str) and (reference := _INTERPOLATION.fullmatch(value)):
        with suppress(KeyError, TypeError):
            for step in reference[1].split("."):
                root = root[step]
            return root
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _decoded(value: Any) -> Any:
    """A header can hold only text, so a config is often stored as JSON."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.startswith("{"):
            return _plain(json.loads(value), iter(range(_MOST_VALUES)), 0)
    return value


def _plain(value: Any, allowance: Iterator[int], depth: int) -> Any:
    """As dicts, lists and scalars. Tensors, other objects and the state of training are left out."""
    if isinstance(value, bool | int | float | str | None):
        return value
    if depth > _DEEPEST or not isinstance(value, dict | list | tuple | Record) or next(allowance, None) is None:
        return _LEFT_OUT
    if isinstance(value, Record) and value.class_name.startswith("omegaconf."):
        return _plain(value.fields.get("_content", value.fields.get("_val")), allowance, depth)
    if isinstance(value, list | tuple):
        items = [_plain(item, allowance, depth + 1) for item in value[:1000]]
        is_whole = len(items) == len(value) and all(item is not _LEFT_OUT for item in items)
        return (items if isinstance(value, list) else tuple(items)) if is_whole else _LEFT_OUT
    if isinstance(value, Record) and not (value.items or value.fields):
        return _LEFT_OUT
    entries = {k: _plain(v, allowance, depth + 1) for k, v in members(value).items() if isinstance(k, str | int)}
    kept = {key: item for key, item in entries.items() if item is not _LEFT_OUT}
    return kept if kept or not entries else _LEFT_OUT


def _sections(tree: dict[Any, Any], inherited: dict[Any, Any]) -> Iterator[Section]:
    yield Section(tree, inherited)
    for key, value in tree.items():
        if isinstance(value, dict) and not _ABOUT_TRAINING.search(str(key)):
            yield from _sections(value, inherited | tree)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
