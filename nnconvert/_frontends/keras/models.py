"""Sequential and Functional models, their inputs, and TimeDistributed."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Any

from nnconvert import _limits
from nnconvert._frontends.keras.arguments import Arguments, Output, flattened, read_call
from nnconvert._frontends.keras.settings import CallRule, KerasSettings
from nnconvert._layers import arithmetic, expect, layout
from nnconvert._layers.size import Size, sample
from nnconvert._layers.value import Data, Value, leaves

Call = tuple[str, int]  # a layer's name, and which of its stored calls
_LOST = "its graph refers to a layer, a call or an output that it lacks"


def _inputs(model: KerasSettings) -> list[Value]:
    """The whole model takes only the sizes that it declares, as in Keras."""
    model.ignore("input_layers", "output_layers")
    model.refuse_training()
    b, given, declared = model.b, model.inputs(), model.module.inputs
    by_name = model.get("0")
    if isinstance(by_name, dict) and by_name.keys() == {each.name for each in declared}:
        given = [given[sorted(by_name).index(each.name)] for each in declared] if len(given) == len(by_name) else given
    for x, each in zip(given, declared if not b.place.name else (), strict=False):
        expect.rank(b, x, len(each.shape or x.shape))
        for axis, (dim, size) in enumerate(zip(x.shape, each.shape or (), strict=False)):
            if size is not None and sample(dim) != size:
                expect.size(b, x, axis, size)
            if size is not None and isinstance(dim, Size) and dim.input_axis:
                dim.input_axis.is_fixed = True
    return given


def _sequential(model: KerasSettings) -> Data:
    given = _inputs(model)
    return model.walk.run_children(model.module, given[0] if len(given) == 1 else tuple(given))


def _functional(model: KerasSettings) -> Data:
    b, children, given = model.b, model.module.children, _inputs(model)
    calls = _read_calls(model)
    inputs, outputs = (_ports(model, side) for side in ("input_layers", "output_layers"))
    if len(given) != len(inputs):
        raise b.misfit(None, f"takes {len(inputs)} inputs, but gets {len(given)}")
    _renumber(model, calls, outputs)
    results = {
        (port.layer, 0): list(leaves(model.walk.run(port.layer, children[port.layer], x)))
        for port, x in zip(inputs, given, strict=True)
    }

    def resolved(item: Any) -> Any:
        if isinstance(item, Output):
            values = results.get((item.layer, item.call), [])
            if not 0 <= item.index < len(values):
                raise b.unsupported(_LOST)
            return values[item.index]
        if isinstance(item, dict):
            return {key: resolved(part) for key, part in item.items()}
        return list(map(resolved, item)) if isinstance(item, list) else item

    for name, number in _in_running_order(model, calls, outputs):
        arguments = Arguments(*map(resolved, calls[name, number]))
        data = tuple(item for item in flattened(arguments) if isinstance(item, Value))
        results[name, number] = list(leaves(model.walk.run(name, children[name], data, arguments)))
    values = resolved(outputs)
    return values[0] if len(values) == 1 else tuple(values)


def _read_calls(model: KerasSettings) -> dict[Call, Arguments]:
    calls: dict[Call, Arguments] = {}
    for name, nodes in model.module.attributes.get("inbound_nodes", {}).items():
        for number, node in enumerate(nodes if isinstance(nodes, list) else [None]):
            _limits.GRAPH_NODES.check(len(calls))
            if (arguments := read_call(node, model.module.children)) is None:
                raise model.b.unsupported(f"the calls of its layer {name} are stored in an unknown form")
            calls[name, number] = arguments
    return calls


def _ports(model: KerasSettings, side: str) -> list[Output]:
    ports = []
    for port in model.get(side, [None]):
        match port:
            case [str(name), int(call), int(index)] if name in model.module.children:
                ports.append(Output(name, call, index))
            case _:
                raise model.b.unsupported(_LOST)
    return ports


def _outputs_in(arguments: Arguments) -> list[Output]:
    return [item for item in flattened(arguments) if isinstance(item, Output)]


def _renumber(model: KerasSettings, calls: dict[Call, Arguments], outputs: list[Output]) -> None:
    """Makes calls count from 0. Those of a nested model count from 1: in Keras 2 mostly, in Keras 3 as outputs."""
    children, between = model.module.children, [item for each in calls.values() for item in _outputs_in(each)]
    uses = defaultdict(list)
    for item in (*between, *outputs) if model.is_before(3) else outputs:
        if item.layer in children and children[item.layer].type in MODELS:
            uses[item.layer].append(item)
    for name, items in uses.items():
        # Every stored call is used, so that in Keras 2 the lowest number is the first call's.
        starts_at_one = (
            min(item.call for item in items) > 0 if model.is_before(3) else children[name].type != "Sequential"
        )
        for item in items:
            item.call -= starts_at_one
    for item in (*between, *outputs):
        if (item.layer, 1) not in calls:  # early releases of Keras 3 also counted the calls in other models
            item.call = 0


def _in_running_order(model: KerasSettings, calls: dict[Call, Arguments], outputs: list[Output]) -> list[Call]:
    """Keras's own order, the calls furthest from the outputs first. It shows where attention takes a mask away."""
    needs = {call: _stored_calls(_outputs_in(arguments), calls) for call, arguments in calls.items()}
    depths: dict[Call, int] = {}
    layer_depths: dict[str, int] = {}
    for call in reversed(_needed_first(model, needs, _stored_calls(outputs, calls))):
        depth = depths[call] = layer_depths[call[0]] = max(depths.get(call, 0), layer_depths.get(call[0], 0))
        for earlier in needs[call]:
            depths[earlier] = max(depth + 1, depths.get(earlier, 0))
    return sorted(depths, key=lambda call: -depths[call])


def _stored_calls(results: list[Output], calls: Container[Call]) -> list[Call]:
    return [(item.layer, item.call) for item in results if (item.layer, item.call) in calls]


def _needed_first(model: KerasSettings, needs: dict[Call, list[Call]], last: list[Call]) -> list[Call]:
    """The calls that lead to `last`, depth first, each after those that it needs."""
    finished: dict[Call, None] = {}
    begun, pending = set(), [(call, False) for call in reversed(last)]
    while pending:
        call, is_ready = pending.pop()
        if is_ready:
            finished[call] = None
        elif call not in begun:
            begun.add(call)
            pending += [(call, True), *((earlier, False) for earlier in reversed(needs[call]))]
        elif call not in finished:
            raise model.b.unsupported("its graph has a cycle")
    return list(finished)


def _input_layer(layer: KerasSettings) -> Value:
    layer.ignore("batch_shape", "optional")
    return layer.input()


def _time_distributed(layer: KerasSettings) -> Value:
    b, x = layer.b, layer.input()
    layer.refuse_training()
    expect.rank_from(b, x, 3)

    def apart(merged: Value) -> Value:
        return layout.reshape(b, merged, (*x.shape[:2], *merged.shape[1:]))

    inner_mask = layout.flatten(b, x.mask, 0, 1) if x.mask and x.mask.rank > 2 else None
    merged = replace(layout.flatten(b, x, 0, 1), mask=inner_mask)
    y = expect.tensor(b, layer.walk.run("layer", layer.child("layer"), merged))
    expect.rank_from(b, y, 1)
    mask = None if x.mask and not layer.is_before(3, 16) else x.mask
    if (y.mask or inner_mask) and layer.is_before(3):
        mask = apart(y.mask) if y.mask else mask and arithmetic.reduce(b, "Max", mask, range(2, mask.rank))
    return replace(apart(y), mask=mask)


MODELS: dict[str, CallRule] = {"Sequential": _sequential, "Functional": _functional, "Model": _functional}
CALLS: dict[str, CallRule] = {
    **MODELS,
    "Pipeline": _sequential,
    "InputLayer": _input_layer,
    "TimeDistributed": _time_distributed,
}
