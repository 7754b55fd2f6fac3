"""A diff in a few lines: a bar for each part that changed, then what was cast, renamed, added or removed."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from nnconvert._cli.terminal import Cell, Line, Styled, bar, heading, table
from nnconvert._model.names import in_model_order
from nnconvert._ops.diff import DiffReport, TensorDiff
from nnconvert._ops.diff.distance import relative_change
from nnconvert._weights.pairing.layers import grouped, layer_name
from nnconvert._wording import listing, plural, shape_text

Groups = dict[str, list[TensorDiff]]

_FEW_ROWS, _MOST_ROWS = 12, 28
_NEARLY_ALL = 0.75
_MOST_LISTED = 5
_BAR_WIDTH = 16


def render(report: DiffReport, depth: int | None) -> Iterator[Line]:
    tensors = report.tensors
    compared = [
        tensor for tensor in tensors if tensor.status in ("same", "changed", "cast", "renamed") or tensor.max_abs
    ]
    parameters, buffers = ([t for t in compared if t.is_buffer == wanted] for wanted in (False, True))
    trained = _changed_layers(parameters)
    only_statistics = [name for name in _changed_layers(buffers) if name not in trained]
    yield from _changes("Parameters", parameters, depth)
    yield from _changes("Running statistics and buffers", buffers, depth)
    if only_statistics:
        yield f"Only the statistics changed in: {_parts(only_statistics, trained)}"
        yield ""
    if report.pattern:
        yield report.pattern[0].upper() + report.pattern[1:]
        yield ""
    yield from _by_encoding(tensors)
    by_status = grouped(tensors, lambda tensor: tensor.status)
    for status in ("cast", "renamed", "reshaped", "removed", "added"):
        if status in by_status:
            yield from _section(status, by_status[status], in_full=depth is not None)
    if report.differs:
        counts = ", ".join(f"{len(group):,} {status}" for status, group in sorted(by_status.items()))
        yield [Styled("The models differ", "bold"), f": {counts}"]
    else:
        yield [Styled("The models are the same", "bold green"), f": {plural(len(tensors), 'tensor')}"]


def _by_encoding(tensors: list[TensorDiff]) -> Iterator[Line]:
    """Where a quantizer chose several types, what each of them cost."""
    changed = (tensor for tensor in tensors if tensor.status == "changed" and tensor.dtype != tensor.other_dtype)
    groups = grouped(changed, lambda tensor: f"{tensor.dtype} -> {tensor.other_dtype}")
    if groups:
        rows: list[list[Cell]] = [[Styled("Types", "bold"), *heading("changed", "by")]]
        rows += [[f"  {kind}", f"{len(group):,}", _percent(_change(group), group)] for kind, group in groups.items()]
        yield from table(rows, "<>>")
        yield ""


def _has_changed(tensor: TensorDiff) -> bool:
    distance = tensor._distance
    is_relaid = tensor.status == "reshaped" and distance is not None and not (distance.is_close or distance.is_cast)
    return tensor.status == "changed" or is_relaid


def _changed_layers(tensors: list[TensorDiff]) -> dict[str, None]:
    return dict.fromkeys(layer_name(tensor.name) for tensor in tensors if _has_changed(tensor))


def _changes(title: str, tensors: list[TensorDiff], depth: int | None) -> Iterator[Line]:
    if not any(map(_has_changed, tensors)):
        return
    groups = _groups(tensors, depth) if depth else _fitting_groups(tensors)
    changes = {name: _change(group) for name, group in groups.items() if any(map(_has_changed, group))}
    shown = set(changes if depth else sorted(changes, key=lambda name: -(changes[name] or 0))[:_MOST_ROWS])
    top = max((change for change in changes.values() if change and change < math.inf), default=1)
    rows: list[list[Cell]] = [[Styled(title, "bold"), *heading("changed", "by")]]
    for name, change in changes.items():
        if name in shown:
            count = f"{sum(map(_has_changed, groups[name])):,} of {len(groups[name]):,}"
            drawn = Styled(bar((change or 0) / top, _BAR_WIDTH), "red" if change == math.inf else "cyan")
            rows.append([f"  {name}", count, _percent(change, groups[name]), drawn])
    yield from table([[*row, ""][:4] for row in rows], "<>><")
    if len(changes) > len(shown):
        yield Styled(f"  and {len(changes) - len(shown):,} that changed less; --depth N lists all", "dim")
    if unchanged := [name for name in groups if name not in changes]:
        yield Styled(f"  unchanged: {_parts(unchanged, changes)}", "dim")
    yield ""


def _groups(tensors: list[TensorDiff], depth: int, name_of: Callable[[str], str] = str) -> Groups:
    groups = grouped(tensors, lambda tensor: _start(name_of(tensor.name), depth))
    return {name: groups[name] for name in in_model_order(list(groups))}


def _fitting_groups(tensors: list[TensorDiff]) -> Groups:
    """The finest grouping that takes few rows, and finer still while one row would hold nearly all that changed."""
    changed = _changed_layers(tensors)
    depth = 1
    while depth <= max(name.count(".") for name in changed):
        rows, finer = (Counter(_start(name, steps) for name in changed) for steps in (depth, depth + 1))
        if len(finer) > _FEW_ROWS and max(rows.values()) < _NEARLY_ALL * len(changed):
            break
        depth += 1
    return _groups(tensors, depth, layer_name)


def _start(name: str, steps: int) -> str:
    return ".".join(name.split(".")[:steps])


def _parts(names: Iterable[str], others: Iterable[str]) -> str:
    """Lists `names` by the largest parts of the model that hold none of `others`."""
    mixed = {_start(name, steps + 1) for name in others for steps in range(name.count(".") + 1)}
    parts: dict[str, None] = {}
    for name in names:
        starts = (_start(name, steps + 1) for steps in range(name.count(".")))
        parts[next((start for start in starts if start not in mixed), name)] = None
    return listing(_ranges(in_model_order(list(parts))), _MOST_LISTED)


def _change(group: list[TensorDiff]) -> float | None:
    """Counters are left out where there is anything else, as they would drown it."""
    measured = [(t, t._distance) for t in group if t._distance]
    reals = [(t, d) for t, d in measured if "int" not in (t.dtype or "")]
    if any(_has_changed(t) for t, _ in reals):
        measured = reals
    changes = [distance.change for tensor, distance in measured if _has_changed(tensor)]
    return relative_change(math.hypot(*changes), math.hypot(*(d.norm for _, d in measured))) if changes else None


def _percent(change: float | None, group: list[TensorDiff]) -> str:
    if change is None:
        return "?"
    if change == math.inf:
        return "NaN/inf" if any(tensor.max_abs == math.inf for tensor in group) else "was 0"
    return f"{change:.3g}x" if change >= 10 else f"{change:.0%}" if change >= 0.1 else f"{change * 100:.2g}%"


def _ranges(names: list[str]) -> list[str]:
    """'layer1, layer2, layer3' as 'layer1-3'."""
    ranges: list[str] = []
    first, successor = "", None
    for name in names:
        stem = name.rstrip("0123456789")
        digits = name[len(stem) :]
        number = int(digits[-18:] or -1)  # Python refuses to read a very long one
        if (stem, number) == successor:
            ranges[-1] = f"{first}-{digits}"
        else:
            first = name
            ranges.append(name)
        successor = (stem, number + 1) if digits else None
    return ranges


def _section(status: str, tensors: list[TensorDiff], in_full: bool) -> Iterator[Line]:
    yield [Styled(status.capitalize(), "bold"), f": {plural(len(tensors), 'tensor')}"]
    if status == "cast":
        counts = Counter(f"{tensor.dtype} -> {tensor.other_dtype}" for tensor in tensors)
        lines = [f"{change} ({count:,}), otherwise equal" for change, count in counts.items()]
    else:
        lines = list(dict.fromkeys(_description(tensor) for tensor in tensors))
    shown = lines if in_full else lines[:_MOST_LISTED]
    yield from (f"  {line}" for line in shown)
    if len(lines) > len(shown):
        yield Styled(f"  and {len(lines) - len(shown):,} more", "dim")
    yield ""


def _description(tensor: TensorDiff) -> str:
    if tensor.status == "renamed":
        cast = f", as {tensor.other_dtype}" if tensor.dtype != tensor.other_dtype else ""
        return f"{layer_name(tensor.name)} -> {layer_name(tensor.other_name or '')}{cast}"
    shapes = " -> ".join(shape_text(shape) for shape in (tensor.shape, tensor.other_shape) if shape is not None)
    is_equal = tensor.status == "reshaped" and tensor.relative is not None and not _has_changed(tensor)
    return f"{tensor.name}  {shapes}{', same values in another layout' if is_equal else ''}"
