"""`--take-output`: other values as a model's outputs, and nothing that they do not need."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnconvert._errors import UsageError
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.passes.names import renamed
from nnconvert._model.graph import Graph, Node, Port, needed_nodes
from nnconvert._wording import listing, suggestion


def with_outputs(model: OnnxModel, taken: Sequence[str]) -> OnnxModel:
    """The whole model, but for its outputs, which are those `taken`."""
    if model.graph is None:
        from nnconvert._forward.passes.ports import with_values_as_outputs

        named = {**model.steps, **{value: (value,) for values in model.steps.values() for value in values}}
        return with_values_as_outputs(model, list(_choose(taken, model.outputs, named).values()))
    graph, names = _with_ports(model.graph, taken)
    if all(re.fullmatch(r"output\d+", port.name) for port in model.outputs):
        names = [f"output{position}" for position in range(len(names))]
    names = [f"{name}_out" if any(name == port.name for port in model.inputs) else name for name in names]
    whole = replace(model, structure=graph, outputs=graph.outputs)
    return renamed(whole, {port.name: name for port, name in zip(graph.outputs, names, strict=True)})


def pruned(model: OnnxModel) -> OnnxModel:
    """Without the nodes and weights that no output needs."""
    if model.graph is None:
        from nnconvert._forward.passes.editor import Editor

        return Editor(model).finish()
    graph = _pruned_graph(model.graph)
    values = {port.name for layer in graph.layers for port in layer.outputs}
    layers = {name: given for name, given in model.layers.items() if values.issuperset(given)}
    return replace(model, structure=graph, weights=graph.constants, layers=layers)


def cut_graph(graph: Graph, taken: Sequence[str]) -> Graph:
    """Both steps, for the graph that `shapes` follows."""
    return _pruned_graph(_with_ports(graph, taken)[0]) if taken else graph


def _choose(taken: Sequence[str], outputs: Sequence[Port], layers: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For each new output, a name and the value. A layer may give several."""
    named = {**layers, **{port.name: (port.name,) for port in outputs}}
    by_position = {str(position): port.name for position, port in enumerate(outputs)}
    chosen: dict[str, str] = {}
    for typed in taken:
        name = typed if typed in named else by_position.get(typed, typed)
        if not (values := named.get(name)):
            raise UsageError(
                f"--take-output {name} is no output, layer or value of this model.{suggestion(name, named)} "
                f"The outputs: {listing([port.name for port in outputs])}. `shapes` lists the layers."
            )
        if name in chosen:
            raise UsageError(f"--take-output names {name} twice. Give it once.")
        chosen |= {name if len(values) == 1 else f"{name}.{n}": value for n, value in enumerate(values)}
    return chosen


def _with_ports(graph: Graph, taken: Sequence[str]) -> tuple[Graph, list[str]]:
    """With the names that its new outputs were taken by."""
    results = [port for layer in graph.layers for port in layer.outputs]
    ports = {port.name: port for port in (*graph.inputs, *results, *graph.outputs)}
    layers: dict[str, Sequence[str]] = {port.name: (port.name,) for port in results}
    layers |= {name: values for name, values in graph.containers.items() if ports.keys() >= set(values)}
    layers |= {layer.name: tuple(port.name for port in layer.outputs) for layer in graph.layers}
    chosen = _choose(taken, graph.outputs, layers)
    spare = {value for node in graph.nodes for value in node.outputs}
    nodes, outputs = list(graph.nodes), []
    for name, value in chosen.items():
        outputs.append(ports[value] if value in spare else ports[value]._replace(name=f"{name}/taken"))
        if value not in spare:  # an input, or an output already
            nodes.append(Node("Identity", (value,), (outputs[-1].name,), {}, name))
        spare.discard(value)
    shapes = graph.shapes | {port.name: port.shape for port in outputs}
    return replace(graph, nodes=nodes, outputs=outputs, shapes=shapes), list(chosen)


def _pruned_graph(graph: Graph) -> Graph:
    needed = {port.name for port in graph.outputs}
    nodes = needed_nodes(graph.nodes, needed)
    computed = needed.union(*(node.outputs for node in nodes))
    layers = [layer for layer in graph.layers if all(port.name in computed for port in layer.outputs)]
    constants = {name: tensor for name, tensor in graph.constants.items() if name in needed}
    return replace(graph, nodes=nodes, layers=layers, constants=constants)
