"""A copy's plan by layer. Layers whose names differ only in digits share a line, unless every pair is wanted."""

import re
from collections import Counter
from collections.abc import Iterator

from nnconvert._cli.terminal import Line, Styled, cell_width, screen_width, wrote
from nnconvert._model.names import natural_key, without_numbers
from nnconvert._ops.copy.parts import SLICE
from nnconvert._ops.copy.report import Copied, CopyReport, Kept
from nnconvert._weights.pairing.layers import grouped, layer_name
from nnconvert._wording import listing, plural

_MOST_LINES = 12
_SHORT_LIST = 12
_KERAS_ROLE = re.compile(r"\.(\w*kernel|gamma|beta|moving_mean|moving_variance|embeddings)$")
_PAST_TENSE = {"transpose": "transposed", "permute": "permuted", "reshape": "reshaped"}


def render(report: CopyReport, in_full: bool) -> Iterator[Line]:
    if report.copied:
        yield from _section("Paired", _paired(report.copied, in_full), in_full)
    if needed := [kept for kept in report.kept if kept.needed]:
        yield from _section("Kept from DST", _kept(needed, in_full), in_full)
    if unused := list(dict.fromkeys(map(layer_name, report.unused))):
        yield from _section("Unused in SRC", _unused(report, unused, in_full), in_full)
    yield _summary(report)
    if report.files:
        yield wrote(report.files)


def _section(title: str, items: list[list[Line]], in_full: bool) -> Iterator[Line]:
    yield Styled(title, "bold")
    shown = items if in_full else items[:_MOST_LINES]
    yield from (line for item in shown for line in item)
    if len(items) > len(shown):
        yield Styled(f"  and {len(items) - len(shown):,} more; --dry-run lists all", "dim")
    yield ""


def _paired(copied: list[Copied], in_full: bool) -> list[list[Line]]:
    layers = grouped(copied, lambda pair: (_layer(pair.from_), _layer(pair.to)))
    rows = [(source, target, _method(pairs)) for (source, target), pairs in layers.items()]
    items: list[list[Line]] = []
    if in_full:
        groups = [[row] for row in rows]
    else:
        news = [row for row in rows if row[2] != "name"]
        groups = list(grouped(news, lambda row: tuple(map(without_numbers, row))).values())
        # A folded line reads as first to first, so any other order is spelt out, and before the list is cut.
        reordered = [[row] for group in groups if not _keeps_order(group) for row in group]
        groups = reordered + list(filter(_keeps_order, groups))
        if len(news) < len(rows):
            items.append([f"  {plural(len(rows) - len(news), 'layer')} by name"])
    for group in groups:
        source, target = (_common([row[side] for row in group]) for side in (0, 1))
        method = Styled(f"  {group[0][2]}{_times(len(group))}", "dim")
        origin = "" if source == target else f" <- {source}"
        if cell_width(f"  {target}{origin}{method.text}") <= screen_width():
            items.append([["  ", Styled(target, "cyan"), origin, method]])
        else:
            items.append([["  ", Styled(target, "cyan"), method], f"   {origin}"])
    return items


def _layer(name: str) -> str:
    return layer_name(_KERAS_ROLE.sub(".weight", SLICE.sub("", name)))


def _keeps_order(rows: list[tuple[str, str, str]]) -> bool:
    by_target = sorted(rows, key=lambda row: natural_key(row[1]))
    return by_target == sorted(by_target, key=lambda row: natural_key(row[0]))


def _method(pairs: list[Copied]) -> str:
    transforms = (_PAST_TENSE[pair.transform] for pair in pairs if pair.transform)
    cuts = [word for pair in pairs for word, name in (("split", pair.from_), ("joined", pair.to)) if SLICE.search(name)]
    return ", ".join(dict.fromkeys([*(pair.how for pair in pairs), *cuts, *transforms]))


def _kept(kept: list[Kept], in_full: bool) -> list[list[Line]]:
    layers = grouped(kept, lambda tensor: layer_name(tensor.name))
    rows = {name if len(tensors) > 1 else tensors[0].name: _main_reason(tensors) for name, tensors in layers.items()}
    items: list[list[Line]] = []
    for names in grouped(rows, lambda name: name if in_full else (without_numbers(name), rows[name].why)).values():
        first = rows[names[0]]
        label = Styled(_common(names) + _times(len(names)), "yellow")
        fits = cell_width(label) + cell_width(first.why) + 4 <= screen_width()
        items.append([["  ", label, f"  {first.why}"]] if fits else [["  ", label], f"    {first.why}"])
        if first.candidates:
            items[-1].append(Styled(f"    candidates: {listing(list(map(layer_name, first.candidates)), 4)}", "dim"))
    return items


def _main_reason(tensors: list[Kept]) -> Kept:
    return next((tensor for tensor in tensors if tensor.name.endswith("weight")), tensors[0])


def _unused(report: CopyReport, layers: list[str], in_full: bool) -> list[list[Line]]:
    partly_used = {_layer(pair.from_) for pair in report.copied}
    names = [name for name in layers if _layer(name) not in partly_used]
    names += [name for name in report.unused if _layer(name) in partly_used]
    groups = grouped(names, lambda name: name if in_full else without_numbers(name)).values()
    return [[f"  {_common(group)}{_times(len(group))}"] for group in groups]


def _summary(report: CopyReport) -> Line:
    copied = {SLICE.sub("", pair.to): pair for pair in report.copied}
    counts = Counter(f"by {pair.how}" for pair in copied.values())
    changes = Counter(_PAST_TENSE[pair.transform] for pair in copied.values() if pair.transform)
    changes += Counter(f"cast to {pair.cast}" for pair in copied.values() if pair.cast)
    changes += Counter("kept as not trained" for kept in report.kept if not kept.needed)
    details = "; ".join(", ".join(f"{n:,} {what}" for what, n in part.items()) for part in (counts, changes) if part)
    total = plural(len(copied.keys() | {SLICE.sub("", kept.name) for kept in report.kept}), "tensor")
    return [Styled(f"{len(copied):,} of {total} paired", "bold"), f": {details}" if details else ""]


def _common(names: list[str]) -> str:
    """One name for several that differ only in digits, with a * where they do."""
    if len(joined := ", ".join(dict.fromkeys(names))) <= _SHORT_LIST:
        return joined
    columns = zip(*(re.split(r"([0-9]+)", name) for name in names), strict=False)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _times(count: int) -> str:
    return f" ({count:,}x)" if count > 1 else ""
