"""How Torch7 and BigDL store their kernels. The lowering reads them through this, and so do `copy` and `scaling`."""

import math
from collections.abc import Iterator

from nnconvert._model.layout import Layout, permuted, unmoved
from nnconvert._model.module import Module, join
from nnconvert._model.tensor import Shape, Tensor

_GROUPED_CONVOLUTIONS = frozenset(
    {"SpatialConvolution", "SpatialShareConvolution", "SpatialFullConvolution", "VolumetricFullConvolution"}
)
# Layers that move no axis, so that a convolution's channels are still last when they are flattened.
_KEEPING_AXES = (
    *("Sequential", "Convolution", "Pooling", "Normalization", "LRN", "Dropout", "Linear", "Reshape", "View"),
    *("ReLU", "ReLU6", "ELU", "Tanh", "Sigmoid", "Threshold", "SoftMax", "Identity", "Input", "LookupTable"),
)
_FLATTEN_DOUBT = "it follows a channels-last convolution, and the order of its inputs is not certain"


def stored_layouts(root: Module) -> dict[str, Layout]:
    layers = {join(path, "weight"): layer for path, layer in root.named_modules()}
    weights = {name: layer.parameters["weight"].shape for name, layer in layers.items() if "weight" in layer.parameters}
    kernels = {name: layout for name, shape in weights.items() if (layout := _kernel_layout(layers[name], shape))}
    channels = {name: kernel.shape[0] for name, kernel in kernels.items() if _is_channels_last(layers[name])}
    return kernels | dict(_flatten_layouts(layers, weights, channels) if channels else ())


def standard_kernel(layer: Module, weight: Tensor) -> Tensor:
    """The weight in torch.nn's form. The caller has checked its shape against the layer's settings."""
    layout = _kernel_layout(layer, weight.shape)
    return weight.reshape(layout.split).permute(layout.axes) if layout else weight


def _kernel_layout(layer: Module, shape: Shape) -> Layout | None:
    if "Convolution" not in layer.type:
        return None
    if layer.framework == "bigdl" and layer.type in _GROUPED_CONVOLUTIONS and len(shape) >= 5:
        if _is_channels_last(layer):
            return permuted(shape[1:], (3, 2, 0, 1)) if shape[0] == 1 and len(shape) == 5 else None
        return unmoved((shape[0] * shape[1], *shape[2:]))
    is_temporal = layer.type == "TemporalConvolution"
    kernel = [layer.attributes.get(name) for name in (["kW"] if is_temporal else ["kH", "kW"])]
    sizes = [int(size) for size in kernel if isinstance(size, int | float) and 1 <= size <= math.prod(shape)]
    if len(shape) != 2 or len(sizes) < len(kernel) or shape[1] % math.prod(sizes):
        return None
    channels = shape[1] // math.prod(sizes)
    if is_temporal:
        return permuted((shape[0], *sizes, channels), (0, 2, 1))
    return unmoved((shape[0], channels, *sizes))


def _is_channels_last(layer: Module) -> bool:
    return layer.type == "TemporalConvolution" or layer.attributes.get("format") == "NHWC"


def _flatten_layouts(
    layers: dict[str, Module], weights: dict[str, Shape], channels: dict[str, int]
) -> Iterator[tuple[str, Layout]]:
    """After a channels-last convolution, a Linear's inputs run over height, width and then channels."""
    dense = {name: shape for name, shape in weights.items() if layers[name].type in ("Linear", "BatchNormalization")}
    widths = {*channels.values(), *(shape[0] for shape in dense.values() if len(shape) == 2)}
    flattened = {name: shape for name, shape in dense.items() if shape and shape[-1] not in widths}
    is_chain = all(layer.type.endswith(_KEEPING_AXES) for layer in layers.values())
    if not is_chain or any(len(shape) != 2 for shape in flattened.values()):
        for name, shape in flattened.items():
            yield name, unmoved(shape)._replace(doubt=_FLATTEN_DOUBT)
        return
    width = 0
    for name, shape in weights.items():
        if name in channels:
            width = channels[name]
        elif name in dense and len(shape) == 2:
            if width and shape[1] % width == 0:
                yield name, Layout((shape[0], shape[1] // width, width), (0, 2, 1), shape)
            width = 0
