"""BigDL's classes, as they compute in evaluation mode. Its dimensions count from 1 and include the batch.

Some share or overwrite their input's memory, and a graph's result may then depend on its order.
"""

from collections import defaultdict

from nnconvert import _limits
from nnconvert._frontends.bigdl import axes, containers, pointwise, windows
from nnconvert._frontends.bigdl.settings import BigDLSettings
from nnconvert._frontends.kernels import stored_layouts as stored_layouts
from nnconvert._frontends.walk import Walk
from nnconvert._layers import expect
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module, Step, join

_PACKAGES = ("com.intel.analytics.bigdl.nn", "com.intel.analytics.bigdl.dllib.nn")
_LAYERS = pointwise.LAYERS | windows.LAYERS | axes.LAYERS
CLASS_NAMES = frozenset({*_LAYERS, *containers.CONTAINERS})
LAYER_ROLES = {"LookupTable": "embedding"}
# These only hand on what they or their children were given.
_WITHOUT_OUTPUT = ("Sequential", "Identity", "Input", "SelectTable")


def check_supported(module: Module, name: str) -> None:
    checked = set()
    for path, part in module.named_modules():
        if part not in checked and (reason := _obstacle(part)):
            raise NeedsCodeError(join(name, path), part, reason)
        checked.add(part)


def _obstacle(module: Module) -> str | None:
    if module.class_name.rpartition(".")[0] not in _PACKAGES or module.type not in CLASS_NAMES:
        return f"is a {module.class_name}, whose forward pass nnconvert does not know"
    if module.type in containers.GRAPHS and module.steps is None:
        return "is a graph whose edges the file does not record beyond doubt"
    if writer := unordered_writer(module):
        return f"is a graph whose result depends on when its node {writer} runs, which works in place"
    return None


def lower_module(walk: Walk, module: Module, data: Data) -> Data:
    layer = BigDLSettings(walk, module)
    if module.type in _LAYERS:
        result: Data = _LAYERS[module.type](layer, expect.tensor(walk.b, data))
    else:
        result = containers.CONTAINERS[module.type](layer, data)
    if isinstance(result, Value) and module.type not in PASSING_ON:
        inputs = walk.values(data)
        result = _in_place(walk, inputs, result) if is_in_place(module) else walk.outputs.in_own_buffer(result, inputs)
    return result if module.type in _WITHOUT_OUTPUT else walk.outputs.give(result)


def _in_place(walk: Walk, inputs: tuple[Value, ...], result: Value) -> Value:
    if inputs[0] in inputs[2:]:
        raise walk.b.unsupported("it works in place on a tensor that it reads again afterwards")
    return walk.memory.overwrite(inputs[0], result)


_CONTAINERS = {"Sequential", "ConcatTable", "ParallelTable", "Graph", "StaticGraph", "TimeDistributed", "Scale"}
# These have no buffer of their own: they give their input, a view of it, or what their children give.
PASSING_ON = _CONTAINERS | {
    "Identity", "Input", "Contiguous", "Reshape", "View", "InferReshape", "Squeeze", "Unsqueeze",
    "SelectTable", "NarrowTable", "FlattenTable", "SplitTable",
}  # fmt: skip


def is_in_place(module: Module) -> bool:
    return module.attributes.get("inplace") is True


def unordered_writer(graph: Module) -> str | None:
    """A node that overwrites what another node reads, with no path between the two to say which runs first."""
    steps = graph.steps or ()
    effects = {name: _effects(child) for name, child in graph.children.items()} if steps else {}
    if not any(writes for _, writes in effects.values()):
        return None
    _limits.NESTING.check(len(steps))
    held: list[set[int]] = []  # for each step, the steps (or inputs, below 0) in whose buffers its result may lie
    users: dict[int, list[tuple[int, bool]]] = defaultdict(list)
    earlier = _ancestors(steps)
    work = 0
    for index, step in enumerate(steps):
        shares, writes = effects[step.child] if step.child else (True, False)
        sources = [held[source] if source >= 0 else {-1 - (step.pick or 0)} for source in step.inputs]
        # A sum in place goes into its first operand.
        touched = sources[0] if step.child and is_in_place(graph.children[step.child]) else set().union(*sources)
        held.append(touched if shares else {index})
        for buffer in set().union(*sources):
            is_written = writes and buffer in touched
            work += 1 + len(users[buffer])
            _limits.PATHS.check(work)
            for other, other_writes in users[buffer]:
                if (is_written or other_writes) and not earlier[index] >> other & 1:
                    return step.child if is_written else steps[other].child
            users[buffer].append((index, is_written))
    return None


def _ancestors(steps: tuple[Step, ...]) -> list[int]:
    """For each step, a bit for each step that must run before it."""
    masks = [0] * len(steps)
    for index, step in enumerate(steps):
        for source in step.inputs:
            masks[index] |= 0 if source < 0 else masks[source] | 1 << source
    return masks


def _effects(module: Module) -> tuple[bool, bool]:
    """Whether its output may lie in its input's memory, and whether it may change that memory."""
    if not module.children:
        is_idle = module.type == "Dropout" and module.attributes.get("scale") is not False
        return module.type in PASSING_ON or is_in_place(module), is_in_place(module) and not is_idle
    if module.type != "Sequential":
        found = [_effects(child) for child in module.children.values()]
        return module.type in PASSING_ON and any(shares for shares, _ in found), any(writes for _, writes in found)
    shares, writes = True, False
    for child in module.children.values():
        if shares:
            shares, child_writes = _effects(child)
            writes |= child_writes
    return shares, writes
