"""The user's word on a copy: --transpose, --permute, and the map, as a text that people edit or as JSON."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from nnconvert._errors import UsageError
from nnconvert._model.layout import inverse
from nnconvert._model.tensor import Shape
from nnconvert._ops.copy.plan import Pair, Plan
from nnconvert._weights.pairing.weights import Weight, find_layouts
from nnconvert._wording import listing, printable, suggestion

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


Index = dict[str, dict[str, Weight]]
_MOST_SUGGESTED_FROM = 5000


def set_axes(sources: list[Weight], targets: list[Weight], permutations: Mapping[str, Sequence[int]]) -> None:
    """Each glob picks tensors of SRC or, if it fits none there, of DST. Tensors of another rank are passed over."""
    for glob, order in permutations.items():
        axes = _checked(tuple(order), f"--permute {glob}")
        for side, forwards in ((sources, axes), (targets, inverse(axes))):
            picked = [w for w in side if len(w.tensor.shape) == len(axes) and _fits(glob, w)]
            if picked:
                _set_shapes(picked, side, axes, forwards)
                break
        else:
            names = listing([w.name for w in sources if len(w.tensor.shape) == len(axes)], 3) or "(there is none)"
            raise UsageError(
                f"no tensor with {len(axes)} axes fits {glob!r}. A glob fits a whole name, as in: {names}."
            )


def _fits(glob: str, weight: Weight) -> bool:
    return any(fnmatchcase(name, pattern) for name in (weight.name, weight.alias) for pattern in (glob, f"{glob}.*"))


def _set_shapes(picked: list[Weight], side: list[Weight], axes: Shape, forwards: Shape) -> None:
    """So that structure pairs them by the shape that they will have."""
    shapes = {weight.alias: weight.tensor.shape for weight in side}
    shapes |= {weight.alias: weight.tensor.permute(forwards).shape for weight in picked}
    layouts = find_layouts(shapes, None, {})
    for weight in picked:
        weight.axes, weight.layout = axes, weight.layout._replace(shape=layouts[weight.alias].shape)


def _checked(axes: Shape, place: str) -> Shape:
    if sorted(axes) != list(range(len(axes))):
        raise UsageError(f"{place}: {','.join(map(str, axes))} is no order of axes. Give each once, from 0: 3,2,0,1.")
    return axes


def apply_map(plan: Plan, entries: list[Entry], notes: list[str]) -> None:
    sources, targets = _index(plan.sources), _index(plan.targets)
    known = (sources.keys() | targets.keys()) - {""}
    first = next((n for n, entry in enumerate(entries) if not known.isdisjoint(entry[:2])), max(len(entries) - 1, 0))
    if first:
        notes.append(f"the map's {listing([entry.place for entry in entries[:first]])}: taken as a title")
    if not entries:
        raise UsageError("the map holds no pairs. Write one a line: SRC_NAME -> DST_NAME.")
    # A line about a tensor overrules one about its layer, wherever the two stand.
    entries = sorted(entries[first:], key=lambda entry: len(targets.get(entry.target, ())))
    decided: dict[Weight, Entry] = {}
    for entry in entries:
        for target, pair in _entry_pairs(entry, sources, targets):
            earlier = decided.setdefault(target, entry)
            if earlier is entry and pair:
                plan.add([pair])
            elif earlier is entry and entry.target != EVERYTHING:
                plan.reasons[target] = "the map keeps it"
            elif earlier.target == entry.target and earlier[:3] != entry[:3]:
                raise UsageError(f"{earlier.place} and {entry.place} both fill {entry.target}. Delete one of them.")
    plan.closed.update(decided)


def _entry_pairs(entry: Entry, sources: Index, targets: Index) -> Iterator[tuple[Weight, Pair | None]]:
    is_kept = entry.source.lower() == KEEP
    if not entry.target:
        raise UsageError(f"{entry.place} is not a pair: {entry.source[:80]!r}. Write just SRC_NAME -> DST_NAME.")
    if not is_kept and entry.source not in sources and entry.source in targets and entry.target in sources:
        raise UsageError(f"{entry.place} has DST's name first. Write {entry.target} -> {entry.source}.")
    inside = _look_up(entry, entry.target, targets, "DST")
    if is_kept:
        yield from ((target, None) for target in inside.values())
        return
    offered = _look_up(entry, entry.source, sources, "SRC")
    if not offered.keys() & inside.keys():
        raise UsageError(f"{entry.place}: {entry.source} and {entry.target} hold no tensors of one name. Pair those.")
    axes = _checked(entry.axes, entry.place) if entry.axes else entry.axes
    for rest, target in inside.items():
        if source := offered.get(rest):
            own_axes = tuple(range(len(source.tensor.shape))) if axes == () else axes
            applies = own_axes and (not rest or len(own_axes) == len(source.tensor.shape))
            yield target, Pair(source, target, "map", own_axes if applies else None)


def _look_up(entry: Entry, name: str, index: Index, side: str) -> dict[str, Weight]:
    if name not in index:
        near = suggestion(name, list(index)[:_MOST_SUGGESTED_FROM]) or " See inspect --params for its names."
        raise UsageError(f"{entry.place}: {side} has no tensor or layer {name!r}.{near}")
    return index[name]


def _index(weights: Iterable[Weight]) -> Index:
    """The tensors at or below each name, by the rest of their own."""
    index: Index = {EVERYTHING: {}}
    for weight in weights:
        index[EVERYTHING][weight.name] = weight
        for name in {weight.name, weight.alias}:
            steps = name.split(".")
            for length in range(1, len(steps) + 1):
                index.setdefault(".".join(steps[:length]), {})[".".join(steps[length:])] = weight
    return index
