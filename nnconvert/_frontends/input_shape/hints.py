"""What the buffers that Torch7 saves with a net tell about the last input that it saw."""

from collections.abc import Sequence
from dataclasses import replace

from nnconvert._frontends.input_shape.probing import Shapes
from nnconvert._frontends.input_shape.search import TRIAL_BATCH, find_shapes, usual_shape
from nnconvert._frontends.lower import check_supported, lower
from nnconvert._layers.errors import ShapeError, Wanted
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Graph
from nnconvert._model.module import Module
from nnconvert._model.tensor import Shape, Tensor


def cached_shapes(checkpoint: Checkpoint) -> list[Shapes]:
    """The input shapes that the saved buffers imply. They may be stale, so they are only where a search starts."""
    first = checkpoint.module
    if first.framework != "torch7":
        return []
    gradient = _cached(first, "gradInput")
    while first.type == "Sequential" and first.children:
        first = next(iter(first.children.values()))
    if len(gradient) > 1:
        return [((TRIAL_BATCH, *gradient[1:]),)]
    if len(output := _cached(first, "output")) < 3:
        return []
    check_supported(checkpoint.module)  # so that a refusal names its layer in the whole model
    found = _input_that_gives(replace(checkpoint, stored_module=first), output)
    return [found] if found else []


def _cached(module: Module, name: str) -> Shape:
    tensor = module.attributes.get(name)
    return tensor.shape if isinstance(tensor, Tensor) and tensor.numel else ()


def _input_that_gives(layer: Checkpoint, output: Shape) -> Shapes | None:
    def lowering(shapes: Sequence[Shape]) -> Graph:
        graph = lower(layer, shapes)
        found = graph.outputs[0].shape
        for axis in range(max(len(found) - len(output), 1), len(found)):  # the last axes, without the batch
            size = output[axis - len(found)]
            if found[axis] != size:
                wanted = Wanted(axis=axis, size=size, found=found[axis], input_axes=((0, axis),))
                raise ShapeError(f"{found} is not the cached output", "", found, wanted, len(graph.layers))
        return graph

    return find_shapes(lowering, (usual_shape(2),))
