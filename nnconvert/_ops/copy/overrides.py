"""The user's word on a copy: --transpose, --permute, and the map, as a text that people edit or as JSON."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from nnconvert._errors import UsageError
from nnconvert._model.cast import dequantized
from nnconvert._model.layout import inverse
from nnconvert._model.tensor import Shape
from nnconvert._ops.copy.parts import SLICE, as_weight, parse_slice
from nnconvert._ops.copy.plan import Pair, Plan
from nnconvert._weights.pairing.weights import Weight, find_layouts
from nnconvert._wording import listing, printable, suggestion

KEEP, EVERYTHING = "(keep)", "*"
_ARROW = re.compile(r"\s*(?:-+>|=>|→)\s*")
_COMMENT = re.compile(r"(^[\s\"]*|\s)#.*")
_LAYOUT = re.compile(r"[\s,;|]+\"?(transposed?|as[- ]is|permute(?:[\s=]+[0-9]{1,2}(?:[ ,x]+[0-9]{1,2})*))$", re.I)
_INSIDE_SLICE = re.compile(r" ?\[ ?-?[0-9]*:[-0-9:, ]*\]")
_SEPARATORS = "\t;,|= "
_HEADER = f"""\
# One pair a line: a name in SRC -> a name in DST. Name a tensor, or a whole layer or block.
# A line may end with: transpose, as-is, or permute 3,2,0,1. Otherwise layouts are adapted where that is certain.
# '{KEEP} -> NAME' leaves NAME as it is. A name may end with a slice, such as [0:768] or [:, 0:768].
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
        masked = _INSIDE_SLICE.sub(lambda found: "".join(found[0].split()).replace(",", "\0"), line)
        for separator in _SEPARATORS:
            yield [field.replace("\0", ",") for field in next(csv.reader([masked], delimiter=separator))]


def map_text(pairs: list[Entry], still_open: Mapping[str, list[str]], as_json: bool) -> str:
    """`still_open` gives each unfilled tensor's candidates. The last entry makes a deleted pair stay deleted."""
    if pairs and all(map(SLICE.search, pairs[0][:2])):
        pairs = [Entry(KEEP, EVERYTHING), *pairs]  # a release that knows no slices would skip that pair as a title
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
    is_pair = (not known.isdisjoint(entry[:2]) or any(map(SLICE.search, entry[:2])) for entry in entries)
    first = next((number for number, found in enumerate(is_pair) if found), max(len(entries) - 1, 0))
    if first:
        notes.append(f"the map's {listing([entry.place for entry in entries[:first]])}: taken as a title")
    if not entries:
        raise UsageError("the map holds no pairs. Write one a line: SRC_NAME -> DST_NAME.")
    # A line about a tensor overrules one about its layer, wherever the two stand.
    entries = sorted(entries[first:], key=lambda entry: _breadth(entry, targets))
    decided: dict[Weight, Entry] = {}
    slices: dict[Weight, list[tuple[Entry, Pair]]] = {}
    for entry in entries:
        for target, pair in _entry_pairs(entry, sources, targets):
            earlier = decided.setdefault(target.whole, entry)
            if target.part and (earlier is entry or target.whole in slices):
                slices.setdefault(target.whole, []).extend([(entry, pair)] if pair else [])
            elif earlier is entry and pair:
                plan.add([pair])
            elif earlier is entry and entry.target != EVERYTHING:
                plan.reasons[target] = "the map keeps it"
            elif _unsliced(earlier.target, targets)[0] == _unsliced(entry.target, targets)[0]:
                _require_same(earlier, entry)
    for target, pieces in slices.items():
        _add_slices(plan, target, pieces)
    plan.closed.update(decided)


def _breadth(entry: Entry, targets: Index) -> tuple[int, bool]:
    return len(targets.get(_unsliced(entry.target, targets)[0], ())), entry.target == EVERYTHING


def _require_same(earlier: Entry, entry: Entry) -> None:
    if earlier[:3] != entry[:3]:
        raise UsageError(f"{earlier.place} and {entry.place} both fill {entry.target}. Delete one of them.")


def _add_slices(plan: Plan, target: Weight, pieces: list[tuple[Entry, Pair]]) -> None:
    parts = [(pair.target.part, entry, pair) for entry, pair in pieces if pair.target.part]
    parts.sort(key=lambda item: item[0].start)
    for (before, earlier, _), (after, entry, _) in pairwise(parts):
        if before.axis != after.axis:
            raise UsageError(f"{earlier.place} and {entry.place} slice {target.name} along two axes. Use one.")
        if before.stop > after.start:
            _require_same(earlier, entry)
    if in_order := tuple({part: pair for part, _, pair in parts}.values()):
        plan.add([Pair(in_order[0].source, target, "map", parts=in_order)])
    else:
        plan.reasons[target] = "the map keeps it"


def _unsliced(name: str, index: Index) -> tuple[str, str]:
    """The name and its slice. A tensor whose own name looks like a slice has none."""
    found = None if name in index else SLICE.search(name)
    return (name[: found.start()], found[0]) if found else (name, "")


def _entry_pairs(entry: Entry, sources: Index, targets: Index) -> Iterator[tuple[Weight, Pair | None]]:
    is_kept = entry.source.lower() == KEEP
    if not entry.target:
        raise UsageError(f"{entry.place} is not a pair: {entry.source[:80]!r}. Write just SRC_NAME -> DST_NAME.")
    source_name, source_slice = _unsliced(entry.source, sources)
    name, target_slice = _unsliced(entry.target, targets)
    if not is_kept and source_name not in sources and source_name in targets and name in sources:
        raise UsageError(f"{entry.place} has DST's name first. Write {entry.target} -> {entry.source}.")
    inside = _look_up(entry, name, targets, "DST")
    if target_slice:
        inside = {rest: as_weight(parse_slice(target_slice, w, entry.place), w.tensor) for rest, w in inside.items()}
    if is_kept:
        yield from ((target, None) for target in inside.values())
        return
    offered = _look_up(entry, source_name, sources, "SRC")
    if not offered.keys() & inside.keys():
        raise UsageError(f"{entry.place}: {entry.source} and {entry.target} hold no tensors of one name. Pair those.")
    axes = _checked(entry.axes, entry.place) if entry.axes else entry.axes
    for rest, target in inside.items():
        if source := offered.get(rest):
            if source_slice:
                source = as_weight(parse_slice(source_slice, source, entry.place), dequantized(source.tensor))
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
