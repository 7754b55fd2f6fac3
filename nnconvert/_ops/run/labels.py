"""The names of a classifier's classes, from `--labels` or from the config beside the weights."""

import csv
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nnconvert import _limits
from nnconvert._errors import UnreadableError, blaming
from nnconvert._formats.open import PathLike
from nnconvert._formats.parsing.budget import parse_json
from nnconvert._forward.images.configs import beside
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

_JSON_START = re.compile(r'\s*[\[{]\s*["\[]')
_LABEL_TITLE = re.compile(r"((display|class|label)[ _]?)?(name|label|class|category)\s*", re.IGNORECASE)
# Also a line of a Python dict, as the ImageNet labels are often kept.
_NUMBERED = re.compile(r"""\{?\s*"?(\d{1,9})"?\s*[:,;|\s]\s*(.+?)[,}]?""")


class Labels(NamedTuple):
    names: list[str]
    is_typed: bool = False
    is_multi_label: bool = False
    has_classes: bool = True  # false where the config says that the output is features or a quantity


def find_labels(given: PathLike | Sequence[str] | None, contents: Contents, notes: list[str]) -> Labels:
    config = beside(contents, "config.json", notes)[1]
    labels = Labels([], is_multi_label=config.get("problem_type") == "multi_label_classification")
    if isinstance(given, str | os.PathLike):
        with blaming(Path(given)):
            return labels._replace(names=_read_labels(Source(Path(given))), is_typed=True)
    if given is not None:
        return labels._replace(names=list(map(str, given)), is_typed=True)
    has_classes = config.get("num_classes") != 0 and config.get("problem_type") != "regression"
    return labels._replace(names=_names_in(config) or [], has_classes=has_classes)


def _read_labels(file: Source) -> list[str]:
    _limits.HEADER_BYTES.check(file.size)
    text = file.read(0, file.size).decode("utf-8-sig", "replace")
    if "\0" in text:
        raise UnreadableError("this is no UTF-8 text. Save it as UTF-8, with one label a line.")
    if _JSON_START.match(text):
        try:
            value = parse_json(text)
        except (ValueError, RecursionError) as error:
            raise UnreadableError(f"this is not valid JSON: {error}.") from None
        names = _names_in(value) or _in_order(value)
    else:
        lines = [line for line in text.splitlines() if line.strip(" \t,;")]
        names = _columns(lines) or _lines(lines)
    if not names:
        raise UnreadableError("it holds no labels. Give one a line, or a JSON list, or an object by class number.")
    return names


def _columns(lines: list[str]) -> list[str] | None:
    """The labels in a table whose heading names their column; by its column of numbers, if it has one."""
    for separator in ",;\t":
        with suppress(csv.Error, ValueError):  # rows of several lengths are no table
            columns = list(zip(*csv.reader(lines, delimiter=separator, skipinitialspace=True), strict=True))
            numbers = [cells for _, *cells in columns if all(cell.strip().isdecimal() for cell in cells)]
            named = [cells for title, *cells in columns if _LABEL_TITLE.fullmatch(title) and cells not in numbers]
            if named and len(columns) > 1:
                names = [cell.strip() for cell in named[0]]
                return _in_order(dict(zip(map(str.strip, numbers[0]), names, strict=True))) if numbers else names
    return None


def _lines(lines: list[str]) -> list[str]:
    lines = [line.strip().strip(",;").strip() for line in lines]
    parts = [_NUMBERED.fullmatch(line) for line in lines]
    first = next((n for n, found in enumerate(parts) if found), len(parts))  # what stands above is a heading
    numbered = [(found[1], _unquoted(found[2])) for found in parts[first:] if found]
    is_table = len(numbered) == len(parts) - first == len(dict(numbered)) > first
    return (is_table and _in_order(dict(numbered))) or [_unquoted(line) for line in lines]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _names_in(config: Any) -> list[str] | None:
    """transformers' `id2label`, or timm's `label_names` with their descriptions."""
    if not isinstance(config, dict):
        return None
    names = _in_order(config.get("id2label") or config.get("label_names"))
    descriptions = config.get("label_descriptions")
    return [str(descriptions.get(name, name)) for name in names] if names and isinstance(descriptions, dict) else names


def _in_order(value: Any) -> list[str] | None:
    """The labels in a list, in an object by number from 0 or 1, or in an object that gives each its number."""
    if isinstance(value, dict):
        if all(type(number) is int for number in value.values()):
            value = {str(number): name for name, number in value.items()}
        first = 0 if "0" in value else 1
        value = [value.get(str(number + first)) for number in range(len(value))]
    if not isinstance(value, list):
        return None
    names = [name[-1] if isinstance(name, list) and name else name for name in value]  # after a WordNet id
    return [str(name) for name in names] if all(isinstance(name, str | int) for name in names) else None
