"""What both formats share: a layer's stored fields become a Module, under the same names, and a graph's nodes Steps."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from nnconvert._formats.parsing.layer_names import named_children, pop_window
from nnconvert._model.module import Module, Step
from nnconvert._model.tensor import Tensor
from nnconvert._wording import plural


class Edge(NamedTuple):
    source: int
    item: int | None  # of the source's table, from 1; None takes its whole output


class Wiring(NamedTuple):
    """A graph's dataflow. Its nodes are stored in no useful order, and go by their stored position here."""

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


_Held = TypeVar("_Held")

BUFFER_NAMES = {"runningMean": "running_mean", "runningVar": "running_var"}
# These run before a layer's other held layers, or contain them.
_FIRST_HOLDERS = ("preTopology", "cell", "cmul")
_SPELLINGS = {
    "ceil_mode": "ceilMode", "dataFormat": "format", "ip": "inplace", "minV": "minValue", "maxV": "maxValue",
    "kernelW": "kW", "kernelH": "kH", "strideW": "dW", "strideH": "dH",
}  # fmt: skip
_SIZES = ("nInputPlane", "nOutputPlane", "inputSize", "outputSize", "inputFrameSize", "outputFrameSize")
# A Java stream holds timers and caches too, so the settings to show are listed, with the value that is not worth it.
_SHOWN = {
    **dict.fromkeys(("nIndex", "nOutput", "hiddenSize", "size", "sizes", "dimension", "dim", "dims", "index")),
    **dict.fromkeys(("offset", "length", "pad", "permutations", "eps", "momentum", "alpha", "beta", "k", "negval")),
    **dict.fromkeys(("initP", "power", "shift", "constant", "constant_scalar", "lambda", "batchMode")),
    **dict.fromkeys(("padLeft", "padRight", "padTop", "padBottom", "minValue", "maxValue")),
    **dict.fromkeys(("ceilMode", "globalPooling", "noBias", "inplace"), False),
    **dict.fromkeys(("withBias", "affine", "countIncludePad", "divide", "scale"), True),
    "th": 0, "v": 0, "nGroup": 1, "format": "NCHW", "scaleW": 1, "scaleB": 1,
}  # fmt: skip


def build_module(
    class_name: str,
    settings: dict[str, Any],
    tensors: dict[str, Tensor],
    children: list[Module],
    wiring: Wiring | None,
) -> Module:
    """`settings` are plain values, with the user's `name`. `tensors` are the parameters and running statistics."""
    attributes = {_SPELLINGS.get(name, name): value for name, value in settings.items()}
    module = Module(class_name, "bigdl", options=_options(attributes), attributes=attributes)
    order = running_order(wiring) if wiring else None
    if order is not None:
        children = [children[node] for node in dict.fromkeys([*order, *range(len(children))])]
    module.children = named_children([(child.attributes.get("name"), child) for child in children])
    if wiring and order is not None:
        module.steps = wiring.steps(dict(zip(order, module.children, strict=False)))
    module.buffers = {name: tensors[stored] for stored, name in BUFFER_NAMES.items() if stored in tensors}
    module.parameters = _not_below(module, {name: t for name, t in tensors.items() if name not in BUFFER_NAMES})
    return module


def _not_below(module: Module, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """A layer that wraps others lists their parameters again."""
    if not (parameters and module.children):
        return parameters
    below = {tensor.place for _, inner in module.named_modules() for tensor in inner.parameters.values()}
    return {name: tensor for name, tensor in parameters.items() if tensor.place not in below}


def in_holding_order(held: Iterable[tuple[str, _Held]]) -> list[_Held]:
    """One order, whatever the format, for the layers that a layer keeps in its attributes."""
    return [value for _, value in sorted(held, key=lambda entry: entry[0] not in _FIRST_HOLDERS)]


def notes_on(left_out: int) -> list[str]:
    tensors = plural(left_out, "quantized or integer tensor")
    return [f"Left out {tensors}: nnconvert reads only BigDL's floats."] if left_out else []


def _options(attributes: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in attributes.items() if value is not None}
    sizes = {name: settings[name] for name in _SIZES if type(settings.get(name)) is int}
    others = {name: settings[name] for name, usual in _SHOWN.items() if settings.get(name, usual) != usual}
    return sizes | pop_window(settings) | others
