"""The page's module tree, cut where a browser would slow down."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from nnconvert._ops.inspect import ModuleInfo, TensorInfo
from nnconvert._weights.statistics import Statistics

_MOST_BARE_LAYERS = 2500  # those without tensors, such as activations
_ALL_OPEN_UP_TO = 40


class Row(NamedTuple):
    tensor: TensorInfo
    statistics: Statistics | None
    histogram: str
    is_flagged: bool


class Node(NamedTuple):
    step: str
    module: ModuleInfo
    rows: list[Row]
    children: list["Node"]
    has_finding: bool
    is_open: bool

    @property
    def options(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.module.options.items())


def build_tree(
    modules: list[ModuleInfo], rows: dict[str, Row], in_order: Callable[[Iterable[str]], list[str]]
) -> Node | None:
    """A small tree starts open. In a large one containers start closed, but on the way to a finding."""
    by_name = {module.name: module for module in modules}
    room = _MOST_BARE_LAYERS

    def node_at(name: str, parent: str, is_only_child: bool) -> Node | None:
        nonlocal room
        module = by_name[name]
        own = [rows[tensor] for tensor in module.tensors if tensor in rows]
        found = (node_at(child, name, len(module.children) == 1) for child in in_order(module.children))
        children = list(filter(None, found))
        is_bare_layer = not (module.tensors or module.children)
        room -= is_bare_layer
        if not (own or children or (is_bare_layer and room >= 0)):
            return None
        has_finding = any(row.is_flagged for row in own) or any(child.has_finding for child in children)
        is_open = has_finding or is_only_child or not children or len(rows) <= _ALL_OPEN_UP_TO
        return Node(name.removeprefix(f"{parent}."), module, own, children, has_finding, is_open)

    return node_at("", "", True) if modules else None
