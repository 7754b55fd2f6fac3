"""The user's word on a copy: the map, --transpose and --permute."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from nnconvert._errors import UsageError
from nnconvert._model.layout import inverse
from nnconvert._model.tensor import Shape
from nnconvert._ops.copy.map_file import EVERYTHING, KEEP, Entry
from nnconvert._ops.copy.plan import Pair, Plan
from nnconvert._weights.pairing.layout import find_layouts
from nnconvert._weights.pairing.weights import Weight
from nnconvert._wording import listing, suggestion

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
