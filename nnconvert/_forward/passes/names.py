"""`--output-names`, and the names in `--input-shape`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from nnconvert._errors import UsageError
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._model.graph import Graph, Port, renamed_values
from nnconvert._wording import plural


def with_names(model: OnnxModel, inputs: Sequence[str | None], outputs: Sequence[str]) -> OnnxModel:
    """None, or an empty list, keeps the names that there are."""
    if outputs and len(outputs) != len(model.outputs):
        count = plural(len(model.outputs), "output")
        raise UsageError(f"the model has {count}, and --output-names gives {len(outputs)}.")
    pairs = (*zip(model.inputs, inputs, strict=False), *zip(model.outputs, outputs, strict=False))
    names = {port.name: name for port, name in pairs if name and name != port.name}
    old = {port.name for port in (*model.inputs, *model.outputs)}
    if len({names.get(name, name) for name in old}) < len(old) or len(set(outputs)) < len(outputs):
        raise UsageError("two inputs or outputs would have one name. Change --output-names or --input-shape.")
    return renamed(model, names) if names else model


def renamed(model: OnnxModel, names: Mapping[str, str]) -> OnnxModel:
    """An inner value that holds one of the new names gives way."""
    names = {**{name: f"{name}/inner" for name in names.values()}, **names}
    if model.graph is None:
        from nnconvert._forward.passes.editor import Editor

        editor = Editor(model)
        editor.rename(names)
        return editor.finish()
    graph = _renamed_graph(model.graph, names)
    layers = {layer: renamed_values(values, names) for layer, values in model.layers.items()}
    return replace(
        model, structure=graph, weights=graph.constants, inputs=graph.inputs, outputs=graph.outputs, layers=layers
    )


def _renamed_graph(graph: Graph, names: Mapping[str, str]) -> Graph:
    def ports(old: Iterable[Port]) -> tuple[Port, ...]:
        return tuple(port._replace(name=names.get(port.name, port.name)) for port in old)

    return replace(
        graph,
        inputs=list(ports(graph.inputs)),
        outputs=list(ports(graph.outputs)),
        nodes=[node.renamed(names) for node in graph.nodes],
        constants={names.get(name, name): tensor for name, tensor in graph.constants.items()},
        layers=[replace(layer, inputs=ports(layer.inputs), outputs=ports(layer.outputs)) for layer in graph.layers],
        shapes={names.get(name, name): shape for name, shape in graph.shapes.items()},
        containers={container: renamed_values(values, names) for container, values in graph.containers.items()},
    )
