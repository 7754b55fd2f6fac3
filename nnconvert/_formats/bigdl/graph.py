"""A BigDL graph's dataflow. Its nodes are stored in no useful order, and go by their stored position here."""

from collections.abc import Mapping
from typing import NamedTuple

from nnconvert._model.module import Step


class Edge(NamedTuple):
    source: int
    item: int | None  # of the source's table, from 1; None takes its whole output


class Wiring(NamedTuple):
    inputs: list[int]
    outputs: list[int]
    edges: Mapping[int, list[Edge]]  # into each node, in argument order

    def steps(self, names: dict[int, str]) -> tuple[Step, ...]:
        """`names` holds the nodes in running order."""
        steps: list[Step] = []
        done: dict[int, int] = {}
        arguments = {node: position for position, node in enumerate(self.inputs)}

        def add(step: Step) -> int:
            steps.append(step)
            return len(steps) - 1

        for node, name in names.items():
            sources = tuple(
                done[source] if item is None else add(Step(None, (done[source],), item - 1))
                for source, item in self.edges[node]
            )
            pick = arguments[node] if not sources and len(self.inputs) > 1 else None
            done[node] = add(Step(name, sources or (-1,), pick))
        add(Step(None, tuple(done[node] for node in self.outputs)))
        return tuple(steps)


def running_order(wiring: Wiring) -> list[int] | None:
    """The nodes that the outputs need, each after its sources. None for a loop, or a node that nothing feeds."""
    order: dict[int, None] = {}
    started, inputs = set(), set(wiring.inputs)
    pending = [(node, False) for node in reversed([*wiring.inputs, *wiring.outputs])]
    while pending:
        node, has_its_sources = pending.pop()
        if has_its_sources:
            order[node] = None
        elif node not in order:
            edges = wiring.edges[node]
            is_fed = bool(edges) or node in inputs
            if node in started or not is_fed or any(edge.item is not None and edge.item < 1 for edge in edges):
                return None
            started.add(node)
            pending += [(node, True), *((edge.source, False) for edge in reversed(edges))]
    return list(order) if wiring.outputs else None
