"""The direct export: a forward pass that the file's stored layers determine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from nnconvert._errors import NnconvertError, UnsupportedError, UsageError
from nnconvert._forward.forward import DEFAULT_OPSET, Forward, OnnxRequest, ShapeGraph, TorchModel
from nnconvert._forward.needs_code import is_loadable_by_torch
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.passes.outputs import cut_graph
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._frontends.lower import lower
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Graph
from nnconvert._model.inputs import BATCH, Dynamic, InputSpec, in_order_of, shapes_in
from nnconvert._model.module import Module
from nnconvert._model.notes import FixedSizeNote, GuessNote
from nnconvert._model.tensor import Shape

if TYPE_CHECKING:
    from nnconvert._runtime.runner import Runner

_LOWEST_OPSET = 17  # that the layers are written in; a pass goes further down
# From a size and the number of its axis, so that height and width part.
_RESIZINGS: tuple[Callable[[int, int], int], ...] = (
    lambda size, turn: (size // 2 | 1) + 2 * turn,
    lambda size, turn: size + 1 + 2 * turn,
    lambda size, turn: size + 32,
    lambda size, turn: size * 2,
)


class StoredLayers(Forward):
    leaves_ports_to_passes = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._shapes: list[Shape] | None = None  # of the latest export

    def onnx_model(self, request: OnnxRequest) -> OnnxModel:
        opset = max(request.opset or DEFAULT_OPSET, _LOWEST_OPSET)
        graph = lower_with_guess(self._checkpoint, self._typed_shapes(request.inputs), opset=opset)
        if request.dynamic not in (None, "auto"):
            graph = self._with_only(graph, request.dynamic)
        self._shapes = [port.shape for port in graph.inputs]
        layers: dict[str, tuple[str, ...]] = {}
        for layer in graph.layers:
            name = layer.name if layer.name not in layers else f"{layer.name}#{len(layers)}"
            layers[name] = tuple(port.name for port in layer.outputs)
        trials = self._trial_shapes(graph) if request.verify else []
        return OnnxModel(graph, graph.constants, opset, graph.inputs, graph.outputs, layers, list(graph.notes), trials)

    def _typed_shapes(self, inputs: Sequence[InputSpec] | None) -> list[Shape] | None:
        names = [each.name for each in self._checkpoint.module.inputs] or [
            f"input{n}" for n in range(len(inputs or ()))
        ]
        return shapes_in(in_order_of(names, inputs or ()))

    def _with_only(self, graph: Graph, dynamic: Dynamic) -> Graph:
        """The graph with its other axes fixed. Raises UnsupportedError if a layer fixes one of these."""
        places = {(n, axis): size for n, port in enumerate(graph.inputs) for axis, size in enumerate(port.axes)}
        if isinstance(dynamic, tuple):
            wanted = [place for place in places if place[1] in dynamic]
            if missing := set(dynamic) - {axis for _, axis in wanted}:
                raise UsageError(f"--dynamic names axis {min(missing)}, which no input has.")
        else:
            wanted = [] if dynamic == "none" else [place for place in places if places[place] == BATCH] or [(0, 0)]
        reasons = [note for note in graph.notes if isinstance(note, FixedSizeNote)]
        for n, axis in wanted:
            if isinstance(places[n, axis], int):
                problem = f"axis {axis} of {graph.inputs[n].name} cannot be dynamic."
                raise UnsupportedError("\n".join([problem, *reasons, "Leave it out of --dynamic."]))
        shapes = [port.shape for port in graph.inputs]
        fixed = lower(self._checkpoint, shapes, opset=graph.opset, fixed=places.keys() - wanted)
        return replace(fixed, notes=[note for note in graph.notes if note not in reasons])

    def _trial_shapes(self, graph: Graph) -> list[list[Shape]]:
        """Two batches, and another size of the other dynamic axes: a smaller one, which is quicker, if it fits."""
        from nnconvert._forward.trials import trial_shapes

        trials = trial_shapes(graph.inputs)
        symbols = list(
            dict.fromkeys(a for port in graph.inputs for a in port.axes if isinstance(a, str) and a != BATCH)
        )
        for resize in _RESIZINGS if symbols else ():
            shapes = [
                tuple(
                    resize(size, symbols.index(axis)) if axis in symbols else size
                    for axis, size in zip(port.axes, port.shape, strict=True)
                )
                for port in graph.inputs
            ]
            if min(size for shape in shapes for size in shape) > 0 and shapes not in trials:
                with suppress(NnconvertError):
                    lower(self._checkpoint, shapes)
                    return [*trials, shapes]
        return trials

    def shape_graph(self, inputs: Sequence[InputSpec] | None, taken: Sequence[str] = ()) -> ShapeGraph:
        graph = lower_with_guess(self._checkpoint, self._typed_shapes(inputs))
        graph.notes = [note for note in graph.notes if isinstance(note, GuessNote)]  # the rest are about an export
        return ShapeGraph(cut_graph(graph, taken), partial(lower, self._checkpoint))

    def torch_model(self, inputs: Sequence[InputSpec] | None) -> TorchModel | None:
        graph = lower_with_guess(self._checkpoint, self._typed_shapes(inputs))
        reference = self.reference_model() if is_loadable_by_torch(self._checkpoint) else None
        if reference is None or reference.call is None:
            return None
        from nnconvert._runtime.examples import Examples

        return TorchModel(Examples(reference.call, graph.inputs), graph, [])

    def import_framework(self) -> None:
        if is_loadable_by_torch(self._checkpoint):
            import nnconvert._runtime.trace  # noqa: F401

    def reference_model(self) -> "Runner | None":
        from nnconvert._runtime.runner import own_framework

        runner = own_framework(self._checkpoint)
        if runner and runner.writer and not _computes_alike(self._checkpoint, runner.writer, self._shapes):
            release = " on ".join(runner.writer.values())
            raise UnsupportedError(
                f"{runner.name} {release} computes some of its layers otherwise than its writer did."
            )
        return runner


def _computes_alike(checkpoint: Checkpoint, writer: Mapping[str, str], shapes: list[Shape] | None) -> bool:
    """Whether the layers would give the same graph if they had been saved with these attributes."""

    def resaved(module: Module) -> Module:
        children = {step: resaved(child) for step, child in module.children.items()}
        return replace(module, children=children, attributes={**module.attributes, **writer})

    try:
        graph = lower_with_guess(checkpoint, shapes)
        shapes = [port.shape for port in graph.inputs]
        return lower(replace(checkpoint, stored_module=resaved(checkpoint.module)), shapes).nodes == graph.nodes
    except NnconvertError:
        return False
