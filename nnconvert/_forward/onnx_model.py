"""An ONNX model that is ready to be written, whichever route it came by."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nnconvert._errors import UsageError
from nnconvert._formats.write.onnx import expose, write_onnx
from nnconvert._formats.write.stream import Track
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import DType
from nnconvert._model.graph import Graph, Port
from nnconvert._model.module import Module
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import plural, shape_text

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

BATCH = "batch"
_GUESSED_SIZE = 32


@dataclass(frozen=True)
class Draft:
    write: Callable[[Path, Track], None]
    weight_bytes: int
    opset: int
    inputs: list[Port]  # `shape` is the size to try it at
    outputs: list[Port]
    layers: dict[str, tuple[str, ...]]  # the values that each layer gives, in running order
    notes: list[str] = field(default_factory=list)
    witness: "Callable[[], nn.Module] | None" = None  # makes the float32 PyTorch model that it must match
    graph: Graph | None = None  # if it was built straight from the stored layers
    nodes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # like `layers`, for a model that has none
    # In case torch has baked in a size that it calls dynamic.
    with_fixed_batch: "Callable[[], Draft] | None" = None


def from_layers(checkpoint: Checkpoint, shapes: Sequence[Shape] | None, opset: int, dtype: DType) -> Draft:
    graph = lower_with_guess(checkpoint, shapes, opset=opset, dtype=dtype)
    layers: dict[str, tuple[str, ...]] = {}
    for layer in graph.layers:
        name = layer.name if layer.name not in layers else f"{layer.name}#{len(layers)}"
        layers[name] = tuple(port.name for port in layer.outputs)
    return Draft(
        write=lambda path, track: write_onnx(path, graph, track),
        weight_bytes=sum(tensor.nbytes for tensor in graph.constants.values()),
        opset=opset,
        inputs=graph.inputs,
        outputs=graph.outputs,
        layers=layers,
        notes=list(graph.notes),
        witness=partial(_rebuilt, checkpoint.module) if checkpoint.module.framework == "pytorch" else None,
        graph=graph,
    )


def from_onnx(checkpoint: Checkpoint, shapes: Sequence[Shape] | None) -> Draft:
    """The same graph, with its weights gathered in one file."""
    from nnconvert._formats.onnx.proto import read_model

    proto, weights = read_model(checkpoint)
    return at_shapes(from_proto(proto, weights, checkpoint.contents.metadata["opset"] or 1), shapes)


def from_proto(proto: "ModelProto", weights: Mapping[str, Tensor], opset: int) -> Draft:
    """A graph that others made. `weights` are the initializers that were taken out of it."""
    from nnconvert._formats.onnx.proto import declared_port, node_outputs, write_proto

    stored = {*weights, *(tensor.name for tensor in proto.graph.initializer)}  # old models list these as inputs too
    return Draft(
        write=lambda path, track: write_proto(path, proto, weights, track),
        weight_bytes=sum(tensor.nbytes for tensor in weights.values()),
        opset=opset,
        inputs=[declared_port(value) for value in proto.graph.input if value.name not in stored],
        outputs=[declared_port(value) for value in proto.graph.output],
        layers={},
        nodes=node_outputs(proto),
    )


def at_shapes(draft: Draft, shapes: Sequence[Shape] | None) -> Draft:
    """Sets the sizes to try for a graph whose declared inputs we did not choose. Without `shapes` it guesses."""
    notes = draft.notes
    if shapes is None:
        shapes = [tuple(_guess(size, axis) for axis, size in enumerate(port.axes)) for port in draft.inputs]
        if any(not isinstance(size, int) for port in draft.inputs for size in port.axes[1:]):
            notes = [*notes, f"guessed the input {' and '.join(map(shape_text, shapes))}; --input-shape sets another."]
    check_fit(draft.inputs, shapes, "--input-shape")
    inputs = [port._replace(shape=tuple(shape)) for port, shape in zip(draft.inputs, shapes, strict=True)]
    return replace(draft, inputs=inputs, notes=notes)


def exposure(draft: Draft) -> bytes:
    """What to append to the written file, to make every layer's values outputs as well."""
    outputs = {port.name for port in draft.outputs}
    parts = draft.layers or draft.nodes
    return expose(dict.fromkeys(value for values in parts.values() for value in values if value not in outputs))


def check_fit(ports: Sequence[Port], shapes: Sequence[Shape], giver: str) -> None:
    if len(ports) != len(shapes):
        raise UsageError(f"the model has {plural(len(ports), 'input')}, and {giver} gives {len(shapes)}.")
    for port, shape in zip(ports, shapes, strict=True):
        if port.axes and not fits(port.axes, shape):
            raise UsageError(f"{port.name} takes {axes_text(port.axes)}, and {giver} gives {shape_text(shape)}.")


def fits(axes: Sequence[int | str | None], shape: Shape) -> bool:
    return len(axes) == len(shape) and all(a == n for a, n in zip(axes, shape, strict=True) if isinstance(a, int))


def axes_text(axes: Sequence[int | str | None]) -> str:
    return shape_text("?" if axis is None else axis for axis in axes)


def _guess(size: int | str | None, axis: int) -> int:
    return size if isinstance(size, int) else _GUESSED_SIZE if axis else 1


def _rebuilt(module: Module) -> "nn.Module":
    from nnconvert._runtime.rebuild import rebuild

    return rebuild(module).float()
