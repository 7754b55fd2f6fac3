"""The map: which tensor or layer fills which, as a text that people edit, or as JSON."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nnconvert._errors import UsageError
from nnconvert._wording import printable

KEEP, EVERYTHING = "(keep)", "*"
_ARROW = re.compile(r"\s*(?:-+>|=>|→)\s*")
_COMMENT = re.compile(r"(^[\s\"]*|\s)#.*")
_LAYOUT = re.compile(r"[\s,;|]+\"?(transposed?|as[- ]is|permute(?:[\s=]+[0-9]{1,2}(?:[ ,x]+[0-9]{1,2})*))$", re.I)
_SEPARATORS = "\t;,|= "
_HEADER = f"""\
# One pair a line: a name in SRC -> a name in DST. Name a tensor, or a whole layer or block.
# A line may end with: transpose, as-is, or permute 3,2,0,1. Otherwise layouts are adapted where that is certain.
# '{KEEP} -> NAME' leaves NAME as it is.
"""


class Entry(NamedTuple):
    source: str
    target: str  # empty where a line holds no two names
    axes: tuple[int, ...] | None = None  # empty for as-is
    place: str = ""  # for messages


def read_map(path: Path) -> list[Entry]:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"the map cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError("the map is not UTF-8 text. Save it again with that encoding.") from None
    if not text.lstrip().startswith(("{", "[")):
        lines = (_COMMENT.sub("", line).strip(" \t\xa0;,|") for line in text.splitlines())
        return [_parse_line(line, f"line {number}") for number, line in enumerate(lines, 1) if line.strip('",; \t')]
    try:
        return entries_of(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the map is not valid JSON: {error}.") from None


def entries_of(data: object) -> list[Entry]:
    """From {SRC name: DST name}, or from a list of objects with `from`, `to` and perhaps `permute`."""
    rows = [{"from": key, "to": value} for key, value in data.items()] if isinstance(data, Mapping) else data
    entries = []
    for number, row in enumerate(rows if isinstance(rows, list) else [None], 1):
        match row:
            case {"from": str(source), "to": str(target), "permute": [*axes]} if all(type(a) is int for a in axes):
                entries.append(Entry(source, target, tuple(axes), f"entry {number}"))
            case {"from": str(source), "to": str(target), **rest} if "permute" not in rest:
                entries.append(Entry(source, target, None, f"entry {number}"))
            case _:
                raise UsageError(f'entry {number} is neither "SRC name": "DST name" nor {{"from": ..., "to": ...}}.')
    return entries


def _parse_line(line: str, place: str) -> Entry:
    axes = None
    if layout := _LAYOUT.search(line.rstrip('"')):
        line, word = line[: layout.start()], layout[1].lower()
        axes = (1, 0) if word.startswith("t") else tuple(map(int, re.findall("[0-9]+", word)))
    for fields in _splits(line):
        names = [name for field in fields if (name := field.strip(" \t\xa0\"',;"))]
        if len(names) == 2:
            return Entry(names[0].removesuffix(":"), names[1], axes, place)
    return Entry(line, "", axes, place)


def _splits(line: str) -> Iterator[list[str]]:
    if _ARROW.search(line):
        yield _ARROW.split(line)
    elif len(line) < csv.field_size_limit():
        yield from (next(csv.reader([line], delimiter=separator)) for separator in _SEPARATORS)


def map_text(pairs: list[Entry], still_open: Mapping[str, list[str]], as_json: bool) -> str:
    """`still_open` gives each unfilled tensor's candidates. The last entry makes a deleted pair stay deleted."""
    if as_json:
        rows = [{"from": e.source, "to": e.target} | ({"permute": e.axes} if e.axes else {}) for e in pairs]
        rows.append({"from": KEEP, "to": EVERYTHING})
        return "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n]\n"
    lines = [f"{e.source} -> {e.target}" + (f"  permute {','.join(map(str, e.axes))}" if e.axes else "") for e in pairs]
    if still_open:
        lines += ["", "# Still open. Remove the # from a pair that is right, or write your own."]
        lines += [f"# {source} -> {name}" for name, sources in still_open.items() for source in sources or ["?"]]
    lines += ["", "# Without the next line, what is not named above is paired by name and structure."]
    return _HEADER + "\n" + "".join(f"{printable(line)}\n" for line in [*lines, f"{KEEP} -> {EVERYTHING}"])
