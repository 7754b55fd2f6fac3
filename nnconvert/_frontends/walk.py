"""What all frameworks share: running a module under its name, recording layers, and following graphs.

A frontend is a module of this package, named in `lower.py`, with three names:

    CLASS_NAMES: Iterable[str]                        the classes that it lowers, for the manual
    check_supported(module, name) -> None             raises NeedsCodeError for the first module, this one or one that
                                                      it would run, whose forward pass the file does not determine
    lower_module(walk, module, data) -> Data          emits one module, through `walk.b` and the `_layers` functions

`lower_module` looks the class up in its framework's table of rules, whose signature settings.py gives.
`check_supported` has passed before `lower_module` is called. Data is a Value, or a tuple of Data for a table; a model's
several inputs arrive as one. A container calls `walk.run` for each child. A module that runs no child is recorded as
a Layer; a container that also computes something, such as joining its branches, calls `walk.record` for that part.
Frameworks whose layers work in place use `walk.memory` and `walk.outputs`. `facts.py` lists the optional names.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nnconvert import _limits
from nnconvert._layers import expect
from nnconvert._layers.assemble import PendingLayer
from nnconvert._layers.builder import Builder, Place
from nnconvert._layers.memory import Memory
from nnconvert._layers.value import Data, Value, leaves
from nnconvert._model.module import Module, join


class Outputs:
    """In Torch7 and BigDL a module has one `output`, so running it again changes what it gave before."""

    def __init__(self, b: Builder, memory: Memory) -> None:
        self._b, self._memory = b, memory
        self._buffers: dict[Module, Value] = {}
        self._given: dict[Module, Data] = {}

    def in_own_buffer(self, result: Value, still_read: Sequence[Value] = ()) -> Value:
        """A copy, even of an unchanged input. `still_read` are the inputs that the module needs while it writes."""
        result = replace(result)
        buffer = self._buffers.setdefault(self._b.place.module, result)
        if any(self._memory.is_shared(buffer, x) for x in still_read):
            raise self._b.unsupported("it is fed its own output, which it overwrites as it runs")
        return self._memory.overwrite(buffer, result)

    def give(self, result: Data) -> Data:
        """`result`, now the module's `output`. Its earlier result is given up: classes differ on what that holds."""
        module = self._b.place.module
        for earlier, later in zip(leaves(self._given.get(module, ())), leaves(result), strict=False):
            self._memory.give_up(earlier, later)
        self._given[module] = result
        return result


class Walk:
    def __init__(self, b: Builder, lower_module: Callable[["Walk", Module, Data], Data]) -> None:
        self.b = b
        self.top = b.place.module
        self.arguments: Any = None  # those of the call that has just begun, where a graph stores more than its tensors
        self.memory = Memory(b)
        self.outputs = Outputs(b, self.memory)
        self.runs: list[PendingLayer] = []
        self.containers: dict[str, tuple[Value, ...]] = {}  # what each gave
        self.strided: set[Value] = set()  # Torch7's views that are not contiguous
        self.pooled: dict[Module, Value] = {}  # the input of each of its max poolings, for their unpoolings
        self._lower_module = lower_module
        self._visits = self._depth = self._ports = 0

    def run(self, step: str, module: Module, data: Data, arguments: Any = None) -> Data:
        """Runs `module`, which is called `step` within the module now running."""
        self._visits += 1
        self._depth += 1
        _limits.GRAPH_NODES.check(self._visits)
        _limits.TREE_DEPTH.check(self._depth)
        outer, visits, recorded = self.b.place, self._visits, len(self.runs)
        self.b.place = Place(join(outer.name, step), module)
        data, self.arguments = self.memory.current(data), arguments
        result = self.memory.current(self._lower_module(self, module, data))
        if self._visits == visits and len(self.runs) == recorded:
            self.record(data, result)
        else:
            self.containers[self.b.place.name] = self.values(result)
        self.b.place = outer
        self._depth -= 1
        return result

    def run_children(self, module: Module, data: Data) -> Data:
        """The last child's result, where each feeds the next."""
        for step, child in module.children.items():
            data = self.run(step, child, data)
        return data

    def run_steps(self, module: Module, data: Data) -> Data:
        """Follows a graph container's `steps`."""
        results: dict[int, Data] = {-1: data}
        for index, step in enumerate(module.steps or ()):
            if not results.keys() >= set(step.inputs) or (step.child is not None and step.child not in module.children):
                raise self.b.unsupported("its graph refers to a node that it lacks")
            data = results[step.inputs[0]] if len(step.inputs) == 1 else tuple(results[i] for i in step.inputs)
            if step.pick is not None:
                data = expect.table(self.b, data, step.pick + 1)[step.pick]
            if step.child is not None:
                data = self.run(step.child, module.children[step.child], data)
            results[index] = data
        return data

    def record(self, inputs: Data, outputs: Data) -> None:
        """Adds a Layer for the running module, with the work that was counted since the last one."""
        b = self.b
        self.runs.append(PendingLayer(b.place, self.values(inputs), self.values(outputs), b.multiply_adds, b.window))
        b.multiply_adds, b.window, b.layers_passed = 0, None, len(self.runs)

    def values(self, data: Data) -> tuple[Value, ...]:
        found = []
        for value in leaves(data):
            self._ports += 1
            _limits.PATHS.check(self._ports)
            found.append(value)
        return tuple(found)
