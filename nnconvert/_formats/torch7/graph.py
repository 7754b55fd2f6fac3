"""Reads the dataflow of an nngraph gModule from its nodes."""

from itertools import count, takewhile
from typing import Any

from nnconvert._errors import damaged
from nnconvert._model.module import Module, Step
from nnconvert._model.record import Record

# The fields that hold the nodes. They nest thousands deep, and `steps` says all that they say.
NODE_FIELDS = ("fg", "bg", "forwardnodes", "backwardnodes", "innode", "outnode")


def graph_children(fields: dict[str, Any]) -> list[tuple[Any, Module]]:
    """Each node's module with the node's name, in running order. Old files have no `modules` list."""
    return [(_name(data), data["module"]) for data in _nodes(fields) if isinstance(data.get("module"), Module)]


def graph_steps(fields: dict[str, Any], child_names: list[str]) -> tuple[Step, ...] | None:
    """The dataflow; None for a graph that runs in another way: those of 2013 have dispatching nodes and criteria."""
    first, last = _data(fields.get("innode")), _data(fields.get("outnode"))
    names = iter(child_names)
    positions: dict[int, int] = {}
    steps: list[Step] = []
    for data in _nodes(fields):
        sources = [id(source) for source in _list_part(data.get("mapindex"))]
        module, item = data.get("module"), data.get("selectindex")
        is_plain = isinstance(module, Module | None) and (item is None or (type(item) is int and item > 0))
        if not is_plain or "criterion" in data or not all(source in positions for source in sources):
            return None
        inputs = (-1,) if data is first else tuple(positions[source] for source in sources)
        positions[id(data)] = len(steps)
        steps.append(Step(next(names) if module else None, inputs, None if item is None else item - 1))
    return tuple(steps) if id(first) in positions and positions.get(id(last)) == len(steps) - 1 else None


def _nodes(fields: dict[str, Any]) -> list[dict[Any, Any]]:
    nodes = fields.get("forwardnodes")
    if not isinstance(nodes, list):
        raise damaged("a gModule has no list of nodes")
    return [_data(node) for node in nodes]


def _data(node: object) -> dict[Any, Any]:
    data = node.fields.get("data") if isinstance(node, Record) else None
    return data if isinstance(data, dict) else {}


def _name(data: dict[Any, Any]) -> Any:
    annotations = data.get("annotations")
    return annotations.get("name") if isinstance(annotations, dict) else None


def _list_part(table: Any) -> list[Any]:
    if isinstance(table, dict):
        return [table[key] for key in takewhile(table.__contains__, count(1))]
    return table if isinstance(table, list) else []
