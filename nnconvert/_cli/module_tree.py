"""The module tree as rows: repeated blocks folded, and no deeper than a screen can show."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count, islice
from typing import Any

from nnconvert._cli.terminal import Cell, Styled
from nnconvert._model.module import is_running_statistic
from nnconvert._model.names import in_model_order, naturally_sorted, without_numbers
from nnconvert._ops.inspect import Inspection, ModuleInfo, TensorInfo
from nnconvert._wording import count_text, listing, shape_text

_SCREENFUL = 30
_LONGEST_PATTERN = 8  # of layers that repeat, as in Conv, BatchNorm, ReLU
_MOST_TENSORS_IN_A_ROW = 5
_SIZES_IN_AND_OUT = (
    ("in_channels", "out_channels"),
    ("in_features", "out_features"),
    ("nInputPlane", "nOutputPlane"),
    ("inputSize", "outputSize"),
)
_SIZE_NAME = re.compile(r"kernel|stride|pad|dilation|adj|size$|shape$", re.IGNORECASE)
_TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True, eq=False)
class _Branch:
    label: str
    text: str
    parameters: str
    branches: tuple["_Branch", ...] = ()
    repeats: int = 1
    kind: str | None = None  # its class, where its label is only a position
    is_pattern: bool = False  # several layers that repeat together


def tree_rows(inspection: Inspection, depth: int | None) -> list[list[Cell]]:
    top = _Tree(inspection).top()
    if depth is not None:
        return list(_rows(top, depth))
    rows = list(_rows(top, 1))
    for deeper in count(2):
        candidate = list(islice(_rows(top, deeper), _SCREENFUL + 1))
        if len(candidate) > _SCREENFUL or len(candidate) == len(rows):
            break
        rows = candidate
    if len(rows) > 2 * _SCREENFUL:
        gap: list[Cell] = [Styled("┊", "dim"), Styled(f"{len(rows) - _SCREENFUL:,} more rows (--depth 1)", "dim"), ""]
        rows[_SCREENFUL - 5 : -5] = [gap]
    return rows


def describe(module: ModuleInfo, tensors: list[TensorInfo]) -> str:
    """Its class and options or, where the file has no classes, its own tensors."""
    ties = [f"{_leaf(tensor)} tied to {tensor.tied_to}" for tensor in tensors if tensor.tied_to]
    if module.type:
        settings = ", ".join(_settings(module.options))
        return "; ".join([f"{module.type}({settings})" if settings else module.type, *ties])
    parts = [f"{_leaf(t)} {shape_text(t.shape)}" for t in tensors if not is_running_statistic(t.name)]
    statistics = ["running statistics"] if len(parts) < len(tensors) else []
    return "; ".join([", ".join(parts + statistics), *ties])


class _Tree:
    def __init__(self, inspection: Inspection) -> None:
        self._modules = {module.name: module for module in inspection.modules}
        self._tensors = {tensor.name: tensor for tensor in inspection.tensors}
        self._keeps_order = inspection._keeps_order
        self._counts = inspection._counts
        self._kinds: dict[object, int] = {}
        self._kind = cache(self._kind_of)

    def top(self) -> _Branch:
        return self._branch(self._modules[""], "")

    def _kind_of(self, name: str) -> int:
        """Equal for modules that look alike in all but their names."""
        module = self._modules[name]
        start = len(name)
        own = [self._tensors[full] for full in module.tensors]
        looks = (
            module.class_,
            str(module.options),
            frozenset((t.name[start:], t.shape, t.dtype, t.tied_to is None) for t in own),
            tuple((child[start:], self._kind(child)) for child in self._children(module)),
        )
        return self._kinds.setdefault(looks, len(self._kinds))

    def _children(self, module: ModuleInfo) -> list[str]:
        """Stored order, but where that means nothing, by name, with 2 before 10."""
        if not self._keeps_order:
            return naturally_sorted(module.children)
        return module.children if module.type else in_model_order(module.children)

    def _branch(self, module: ModuleInfo, label: str, repeats: int = 1) -> _Branch:
        own = [self._tensors[full] for full in module.tensors]
        branches = list(self._folded(module))
        if module.type is None and (branches or not label or len(own) > _MOST_TENSORS_IN_A_ROW):
            branches = [*(_tensor_branch(t, self._counts.get(t.name)) for t in own), *branches]
            own = []
        parameters = count_text(module.parameters * repeats) if module.parameters else ""
        kind = module.type if label[:1].isdigit() else None
        return _Branch(label, describe(module, own), parameters, tuple(branches), repeats, kind)

    def _folded(self, module: ModuleInfo) -> Iterator[_Branch]:
        names = self._children(module)
        steps = [name.removeprefix(f"{module.name}.") for name in names]
        # Only numbered layers and blocks fold: q, k and v are alike too, but their names are the news.
        kinds = [
            (self._kind(name), without_numbers(step) if step.isdigit() or self._modules[name].children else step)
            for name, step in zip(names, steps, strict=True)
        ]
        at = 0
        while at < len(names):
            period, repeats = _repetition(kinds, at)
            label = _span(steps[at], steps[at + period * repeats - 1])
            if period == 1:
                yield self._branch(self._modules[names[at]], label, repeats)
            else:
                group = [self._modules[name] for name in names[at : at + period]]
                total = sum(member.parameters for member in group) * repeats
                branches = tuple(self._branch(member, steps[at + n]) for n, member in enumerate(group))
                yield _Branch(label, "", count_text(total) if total else "", branches, repeats, is_pattern=True)
            at += period * repeats


def _repetition(kinds: list[tuple[int, str]], start: int) -> tuple[int, int]:
    """The length of the pattern that covers most from `start`, and how often it stands there."""
    best = (1, 1)
    for period in range(1, _LONGEST_PATTERN + 1):
        end = start + period
        while end < len(kinds) and kinds[end] == kinds[end - period]:
            end += 1
        repeats = (end - start) // period
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = period, repeats
    return best


def _span(first: str, last: str) -> str:
    return first if first == last else f"{first}-{last.removeprefix(first.rstrip('0123456789'))}"


def _tensor_branch(tensor: TensorInfo, parameters: int | None) -> _Branch:
    text = shape_text(tensor.shape) + (f" tied to {tensor.tied_to}" if tensor.tied_to else "")
    return _Branch(_leaf(tensor), text, "" if parameters is None else count_text(parameters))


def _rows(top: _Branch, depth: int) -> Iterator[list[Cell]]:
    if top.text or depth == 0:
        yield ["model", _text(top, is_open=depth > 0), top.parameters]
    yield from _rows_below(top, depth, "")


def _rows_below(parent: _Branch, depth: int, indent: str) -> Iterator[list[Cell]]:
    for branch in parent.branches if depth else ():
        is_last = branch is parent.branches[-1]
        times = f" {_TIMES}{branch.repeats}" if branch.repeats > 1 else ""
        yield [f"{indent}{'└' if is_last else '├'} {branch.label}{times}", _text(branch, depth > 1), branch.parameters]
        yield from _rows_below(branch, depth - 1, indent + ("  " if is_last else "│ "))


def _text(branch: _Branch, is_open: bool) -> Cell:
    """A closed branch names what is inside."""
    if is_open or not branch.branches:
        return Styled(branch.text, "cyan")
    return Styled(f"{branch.text} {{{listing(list(_inside(branch)), 12)}}}".lstrip(), "dim cyan")


def _inside(parent: _Branch) -> Iterator[str]:
    for branch in parent.branches:
        name = branch.kind or branch.label
        if branch.is_pattern:
            name = f"({', '.join(_inside(branch))})"
        yield f"{name} {_TIMES}{branch.repeats}" if branch.repeats > 1 else name


def _leaf(tensor: TensorInfo) -> str:
    return tensor.name.rpartition(".")[2]


def _settings(options: dict[str, Any]) -> Iterator[str]:
    """Sizes in and out first, as 3→64, which leaves room for the rest on a narrow screen."""
    sizes = next((pair for pair in _SIZES_IN_AND_OUT if options.keys() >= set(pair)), ())
    if sizes:
        yield "→".join(str(options[name]) for name in sizes)
    for name, value in options.items():
        if name not in sizes:
            yield f"{name.replace('kernel_size', 'kernel')}={_option_text(name, value)}"


def _option_text(name: str, value: Any) -> str:
    """A size is spelt 3x3. Any other list, such as one of axes or layers, stays a list."""
    is_size = isinstance(value, list | tuple) and value and all(type(item) is int and item >= 0 for item in value)
    if is_size and _SIZE_NAME.search(name):
        return "x".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
