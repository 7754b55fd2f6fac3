"""Shapes, work and receptive fields through a whole model."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.resolve import resolve
from nnconvert._frontends.input_shape.fitting import FittingSizes, fitting_sizes
from nnconvert._frontends.input_shape.probing import shapes_of
from nnconvert._layers.receptive_field import trace
from nnconvert._layers.receptive_field.operators import TracedAxis
from nnconvert._layers.window import Pads
from nnconvert._model.brief import brief
from nnconvert._model.graph import Layer
from nnconvert._model.inputs import TypedNames, TypedShapes, parse_inputs, parse_names, shapes_in
from nnconvert._model.tensor import Shape
from nnconvert._wording import shape_text

_MOST_VALUES = 1 << 44


@brief
@dataclass(frozen=True)
class LayerShapes:
    """One run of a layer. The last two fields count cells of the model's input, on each of its spatial axes."""

    name: str
    type: str
    outputs: list[Shape]
    pads: tuple[Pads, ...] | None
    parameters: int  # a shared tensor counts where it is first used
    multiply_adds: int
    total_stride: tuple[int | float | None, ...]  # None once positions are gone
    receptive_field: tuple[int | str | None, ...]  # 'all' for the whole axis at any size; None if unknown


@brief
@dataclass(frozen=True)
class ModelShapes:
    inputs: list[Shape]
    outputs: list[Shape]
    spatial_axes: list[int]  # of the input
    layers: list[LayerShapes]
    parameters: int
    multiply_adds: int  # for the whole batch
    fits: list[FittingSizes]
    notes: list[str]


def shapes(
    source: Model,
    *,
    input_shapes: TypedShapes | None = None,
    take_output: TypedNames = (),
    code: PathLike | None = None,
    model: str | None = None,
    args: str | dict[str, Any] | list[Any] | None = None,
    method: str | None = None,
    trust_code: bool = False,
) -> ModelShapes:
    """Follows an input through a model's layers, without running it.

    `input_shapes` holds each input's whole shape, batch included; by default they are worked out from the layers.
    A shape that does not fit raises UsageError, which names the layer where it breaks.
    """
    checkpoint, typed = as_checkpoint(source), parse_inputs(input_shapes)
    _check_sizes(shapes_in(typed) or [])
    with blaming(checkpoint.path):
        forward = resolve(checkpoint, ModelCode(model, args, trust_code, code, method), "shapes {}", typed)
        graph, lowering = forward.shape_graph(typed, parse_names(take_output))
        fitting = fitting_sizes(lowering, graph) if lowering else []
    spatial, tracks = trace(graph)
    counted: set[Hashable] = set()
    layers = [_describe(layer, spatial, tracks, counted) for layer in graph.layers]
    return ModelShapes(
        inputs=list(shapes_of(graph)),
        outputs=[port.shape for port in graph.outputs],
        spatial_axes=spatial,
        layers=layers,
        parameters=sum(layer.parameters for layer in layers),
        multiply_adds=sum(layer.multiply_adds for layer in layers),
        fits=fitting,
        notes=graph.notes,
    )


def _check_sizes(input_shapes: Sequence[Shape]) -> None:
    for shape in input_shapes:
        if min(shape, default=1) < 1:
            raise UsageError(f"an input shape is a list of sizes from 1 up, such as [1, 3, 224, 224], not {shape}.")
        if math.prod(shape) > _MOST_VALUES:
            raise UsageError(f"an input of {shape_text(shape)} is larger than any machine holds. Check --input-shape.")


def _describe(
    layer: Layer, spatial: list[int], tracks: Mapping[str, Mapping[int, TracedAxis]], counted: set[Hashable]
) -> LayerShapes:
    modules = [module for _, module in layer.module.named_modules()]
    sizes = {tensor.place: tensor.numel for module in modules for tensor in module.parameters.values()}
    parameters = sum(size for place, size in sizes.items() if place not in counted)
    counted.update(sizes)
    found = tracks.get(layer.outputs[0].name, {}) if layer.outputs else {}
    axes = [found.get(axis, TracedAxis()) for axis in spatial]
    return LayerShapes(
        name=layer.name,
        type=layer.module.type,
        outputs=[port.shape for port in layer.outputs],
        pads=layer.window and layer.window.pads,
        parameters=parameters,
        multiply_adds=layer.multiply_adds,
        total_stride=tuple(track.reach and _number(track.reach.stride) for track in axes),
        receptive_field=tuple("all" if track.sees_all else track.reach and track.reach.size for track in axes),
    )


def _number(fraction: Fraction) -> int | float:
    return int(fraction) if fraction.denominator == 1 else float(fraction)
