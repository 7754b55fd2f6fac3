"""The sliding window that an ONNX node's attributes describe."""

from collections.abc import Mapping

from nnconvert._layers.window import Axis, Op, Pads, Same, Slide
from nnconvert._model.graph import Node
from nnconvert._model.tensor import Shape

# Each operator's kind, and which of its inputs is the weight.
WINDOW_OPERATORS: dict[str, tuple[Op, int | None]] = {
    "Conv": ("conv", 1),
    "ConvInteger": ("conv", 1),
    "QLinearConv": ("conv", 3),
    "ConvTranspose": ("deconv", 1),
    "MaxPool": ("maxpool", None),
    "AveragePool": ("avgpool", None),
    "LpPool": ("avgpool", None),
}
_SAME: dict[str, Same] = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def slide_of(node: Node, shapes: Mapping[str, Shape]) -> Slide:
    op, weight = WINDOW_OPERATORS[node.op]
    options = node.attributes
    kernel = options["kernel_shape"] if weight is None else shapes[node.inputs[weight]][2:]
    ones, zeros = [1] * len(kernel), [0] * len(kernel)
    pads = options.get("pads", 2 * zeros)
    same = _SAME.get(options.get("auto_pad", ""))
    padding: list[Pads | Same] = [same or pair for pair in zip(pads, pads[len(kernel) :], strict=False)]
    columns = options.get("strides", ones), options.get("dilations", ones), padding
    axes = [Axis(*row) for row in zip(kernel, *columns, options.get("output_padding", zeros), strict=True)]
    if "output_shape" in options:
        axes = list(map(_cropped_to, axes, shapes[node.inputs[0]][2:], options["output_shape"][-len(axes) :]))
    return Slide(op, tuple(axes), bool(options.get("ceil_mode")))


def _cropped_to(axis: Axis, size: int, output: int) -> Axis:
    surplus = (size - 1) * axis.stride + axis.span + axis.output_padding - output
    if surplus < 0:
        return axis._replace(padding=(0, 0), output_padding=axis.output_padding - surplus)
    before = surplus // 2 if axis.padding == "same" else surplus - surplus // 2
    return axis._replace(padding=(before, surplus - before))
