"""How a stored tensor differs from the form that torch.nn gives it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from nnconvert._model.module import Module, join
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._weights.pairing.names import numbered_block

_GROUPED_CONVOLUTIONS = frozenset(
    {"SpatialConvolution", "SpatialShareConvolution", "SpatialFullConvolution", "VolumetricFullConvolution"}
)
_TRANSPOSED_CLASSES = {"Conv1D": True, "Linear": False}  # Conv1D is GPT-2's
# Layers that move no axis, so that a convolution's channels are still last when they are flattened.
_KEEPING_AXES = (
    *("Sequential", "Convolution", "Pooling", "Normalization", "LRN", "Dropout", "Linear", "Reshape", "View"),
    *("ReLU", "ReLU6", "ELU", "Tanh", "Sigmoid", "Threshold", "SoftMax", "Identity", "Input", "LookupTable"),
)
_SQUARE_DOUBT = "it is square, in a model that stores some matrices transposed"
_FLATTEN_DOUBT = "it follows a channels-last convolution, and the order of its inputs is not certain"


class Layout(NamedTuple):
    """Viewed as `split`, permuted by `axes` and viewed as `shape`, the stored tensor is in torch.nn's form."""

    split: Shape
    axes: Shape
    shape: Shape
    doubt: str | None = None

    @property
    def moves_values(self) -> bool:
        moved = [axis for axis in self.axes if self.split[axis] != 1]
        return moved != sorted(moved)

    def to_standard(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.split).permute(self.axes) if self.moves_values else tensor

    def to_stored(self, tensor: Tensor) -> Tensor:
        if not self.moves_values:
            return tensor
        return tensor.reshape([self.split[axis] for axis in self.axes]).permute(inverse(self.axes))


def inverse(axes: Shape) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _plain_layout(name: str, shape: Shape) -> Layout:
    return _unmoved(shape, name.endswith("weight"))


@lru_cache(maxsize=1024)
def _unmoved(shape: Shape, is_weight: bool) -> Layout:
    """A 1x1 kernel is a matrix, and a vector is one however it is broadcast. Other axes of 1 tell shapes apart."""
    if is_weight:
        shape = _without_unit_kernel(shape)
    elif sum(size != 1 for size in shape) <= 1:
        shape = (math.prod(shape),)
    return Layout(shape, tuple(range(len(shape))), shape)


def _without_unit_kernel(shape: Shape) -> Shape:
    return shape[:2] if all(size == 1 for size in shape[2:]) else shape


def _permuted(split: Shape, axes: Shape) -> Layout:
    return Layout(split, axes, _without_unit_kernel(tuple(split[axis] for axis in axes)))


def find_layouts(shapes: Mapping[str, Shape], module: Module | None, stated: Mapping[str, bool]) -> dict[str, Layout]:
    """`stated` says of some matrices whether they are stored transposed."""
    layouts = {name: _plain_layout(name, shape) for name, shape in shapes.items()}
    layers = {join(path, "weight"): layer for path, layer in module.named_modules()} if module else {}
    by_class = {name: _TRANSPOSED_CLASSES[m.type] for name, m in layers.items() if m.type in _TRANSPOSED_CLASSES}
    layouts |= _matrix_layouts(shapes, {**by_class, **stated})
    if module and module.framework in ("torch7", "bigdl"):
        found = {name: _kernel_layout(layer) for name, layer in layers.items()} | dict(_flatten_layouts(layers))
        layouts |= {name: layout for name, layout in found.items() if layout and name in shapes}
    return layouts


def _matrix_layouts(shapes: Mapping[str, Shape], stated: dict[str, bool]) -> dict[str, Layout]:
    """A bias shows which axis holds the outputs. A square matrix follows the others of its numbered block."""
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    biases = {name: shapes.get(name.removesuffix("weight") + "bias") for name in matrices if name.endswith("weight")}
    shown = {
        name: bias[0] == matrices[name][1]
        for name, bias in biases.items()
        if bias and len(bias) == 1 and matrices[name].count(bias[0]) == 1
    }
    is_transposed = {name: value for name, value in stated.items() if name in matrices} | shown
    if not any(is_transposed.values()):
        return {}
    votes: defaultdict[str | None, set[bool]] = defaultdict(set)
    for name, value in is_transposed.items():
        votes[numbered_block(name)].add(value)
    doubts = {}
    for name, bias in biases.items():
        block = numbered_block(name)
        if name in is_transposed or len(set(matrices[name])) > 1 or (block and votes[block] == {False}):
            continue
        if block and bias and votes[block] == {True}:
            is_transposed[name] = True
        elif bias or (block and votes[block]):  # what has no bias, outside such blocks, is an embedding
            doubts[name] = _plain_layout(name, matrices[name])._replace(doubt=_SQUARE_DOUBT)
    return doubts | {name: _permuted(matrices[name], (1, 0)) for name, value in is_transposed.items() if value}


def _kernel_layout(layer: Module) -> Layout | None:
    weight, settings = layer.parameters.get("weight"), layer.attributes
    if weight is None or "Convolution" not in layer.type:
        return None
    shape = weight.shape
    if layer.framework == "bigdl" and layer.type in _GROUPED_CONVOLUTIONS and len(shape) >= 5:
        if _is_channels_last(layer):
            return _permuted(shape[1:], (3, 2, 0, 1)) if shape[0] == 1 else None
        return _unmoved((shape[0] * shape[1], *shape[2:]), True)
    is_temporal = layer.type == "TemporalConvolution"
    kernel = [settings.get("kW")] if is_temporal else [settings.get("kH"), settings.get("kW")]
    sizes = [int(size) for size in kernel if isinstance(size, int | float) and 1 <= size <= weight.numel]
    if len(shape) != 2 or len(sizes) < len(kernel) or shape[1] % math.prod(sizes):
        return None
    channels = shape[1] // math.prod(sizes)
    if is_temporal:
        return _permuted((shape[0], *sizes, channels), (0, 2, 1))
    return _unmoved((shape[0], channels, *sizes), True)


def _is_channels_last(layer: Module) -> bool:
    return layer.type == "TemporalConvolution" or layer.attributes.get("format") == "NHWC"


def _flatten_layouts(layers: dict[str, Module]) -> Iterator[tuple[str, Layout]]:
    """After a channels-last convolution, a Linear's inputs run over height, width and then channels."""
    weights = {name: layer.parameters["weight"].shape for name, layer in layers.items() if "weight" in layer.parameters}
    kernels = {name: _kernel_layout(layers[name]) for name in weights if _is_channels_last(layers[name])}
    channels = {name: kernel.shape[0] for name, kernel in kernels.items() if kernel}
    if not channels:
        return
    dense = {name: shape for name, shape in weights.items() if layers[name].type in ("Linear", "BatchNormalization")}
    widths = {*channels.values(), *(shape[0] for shape in dense.values() if len(shape) == 2)}
    flattened = {name: shape for name, shape in dense.items() if shape and shape[-1] not in widths}
    is_chain = all(layer.type.endswith(_KEEPING_AXES) for layer in layers.values())
    if not is_chain or any(len(shape) != 2 for shape in flattened.values()):
        for name, shape in flattened.items():
            yield name, _plain_layout(name, shape)._replace(doubt=_FLATTEN_DOUBT)
        return
    width = 0
    for name, shape in weights.items():
        if name in channels:
            width = channels[name]
        elif name in dense and len(shape) == 2:
            if width and shape[1] % width == 0:
                yield name, Layout((shape[0], shape[1] // width, width), (0, 2, 1), shape)
            width = 0
