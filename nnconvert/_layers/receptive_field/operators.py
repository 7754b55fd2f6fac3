"""What each ONNX operator does to one axis that is being followed."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from nnconvert._layers.onnx_window import WINDOW_OPERATORS, slide_of
from nnconvert._layers.receptive_field.reach import Reach
from nnconvert._layers.window import same_pads, transposed_pads
from nnconvert._model.dtype import INT64
from nnconvert._model.graph import Graph, Node
from nnconvert._model.tensor import Shape


class TracedAxis(NamedTuple):
    """What became of one input axis in a later value. Without a `reach` it has no known place there."""

    axis: int = 0
    reach: Reach | None = None
    sees_all: bool = False  # every position depends on the whole of it
    in_order: bool = True  # false once it was flattened together with another axis

    def moved(self, change: Callable[[Reach], Reach | None]) -> "TracedAxis":
        return self._replace(reach=change(self.reach) if self.reach and self.in_order else None)

    def lost(self) -> "TracedAxis":
        return self._replace(reach=None)

    def mixed(self, is_mixed: bool = True) -> "TracedAxis":
        return self._replace(sees_all=self.sees_all or is_mixed)


class Passage(NamedTuple):
    """From a node's input at `position` to its output."""

    graph: Graph
    node: Node
    position: int

    @property
    def before(self) -> Shape:
        return self.graph.shapes[self.node.inputs[self.position]]

    @property
    def after(self) -> Shape:
        return self.graph.shapes[next(filter(None, self.node.outputs))]

    def axis(self, default: int) -> int:
        return int(self.node.attributes.get("axis", default)) % len(self.before)

    def numbers(self, attribute: str, position: int, default: Sequence[int]) -> Sequence[int] | None:
        """An attribute that newer opsets take as an input. None if it is computed as the model runs."""
        inputs = self.node.inputs
        if position >= len(inputs) or not inputs[position]:
            stated: Sequence[int] = self.node.attributes.get(attribute, default)
            return stated
        tensor = self.graph.constants.get(inputs[position])
        if tensor is None or tensor.storage is None or tensor.dtype != INT64:
            return None
        return memoryview(tensor.read()).cast("q").tolist()

    def axes(self, position: int) -> list[int] | None:
        axes = self.numbers("axes", position, range(len(self.before)))
        return None if axes is None else [axis % len(self.before) for axis in axes]


_WHOLE = TracedAxis(sees_all=True)


def carry(track: TracedAxis, passage: Passage) -> TracedAxis:
    if track.reach is None:
        return track.mixed(passage.node.op in ("Gemm", "GlobalAveragePool", "GlobalMaxPool"))
    rule = _RULES.get(passage.node.op)
    return rule(track, passage) if rule else track.lost()


def _elementwise(track: TracedAxis, passage: Passage) -> TracedAxis:
    axis = track.axis + len(passage.after) - len(passage.before)
    is_broadcast = passage.before[track.axis] != passage.after[axis]
    return _WHOLE if is_broadcast else track._replace(axis=axis)


def _window(track: TracedAxis, passage: Passage) -> TracedAxis:
    slide = slide_of(passage.node, passage.graph.shapes)
    if passage.position or (track.axis == 1 and not slide.is_pooling):
        return _WHOLE
    if track.axis < 2:
        return track
    axis = slide.axes[track.axis - 2]
    if slide.op == "deconv":
        return track.moved(lambda reach: reach.transposed(axis, transposed_pads(slide, axis, "onnx")[0]))
    before, _ = same_pads(axis, passage.before[track.axis]) if isinstance(axis.padding, str) else axis.padding
    return track.moved(lambda reach: reach.windowed(axis.span, axis.stride, before))


def _resize(track: TracedAxis, passage: Passage) -> TracedAxis:
    """Also for operators that spread channels over space."""
    size, new_size = passage.before[track.axis], passage.after[track.axis]
    if size == new_size:
        return track
    taps = {"linear": 2, "cubic": 4}.get(passage.node.attributes.get("mode", ""), 1)
    return track.moved(lambda reach: reach.resized(Fraction(new_size, size), taps))


def _space_to_depth(track: TracedAxis, passage: Passage) -> TracedAxis:
    return _in_blocks(track, passage.node.attributes["blocksize"]) if track.axis >= 2 else track.lost()


def _in_blocks(track: TracedAxis, block: int) -> TracedAxis:
    return track.moved(lambda reach: reach.windowed(block, block, 0))


def _pad(track: TracedAxis, passage: Passage) -> TracedAxis:
    pads, axes = passage.numbers("pads", 1, ()), passage.axes(3)
    if axes is not None and track.axis not in axes:
        return track
    growth = passage.after[track.axis] - passage.before[track.axis]
    before = pads[axes.index(track.axis)] if pads and axes else growth // 2  # computed pads are 'same' padding
    return track.moved(lambda reach: reach.windowed(1, 1, before)) if before else track


def _slice(track: TracedAxis, passage: Passage) -> TracedAxis:
    size, axes = passage.before[track.axis], passage.axes(3)
    if size == passage.after[track.axis]:
        return track
    starts, steps = passage.numbers("starts", 1, ()), passage.numbers("steps", 4, [1] * len(passage.before))
    if not (axes and starts and steps):
        return track.lost()
    start, step = (numbers[axes.index(track.axis)] for numbers in (starts, steps))
    first = start if start >= 0 else max(start + size, 0)
    return track.moved(lambda reach: reach.windowed(1, step, -first)) if step > 0 else track.lost()


def _if_untouched(track: TracedAxis, passage: Passage) -> TracedAxis:
    keeps_size = passage.before[track.axis] == passage.after[track.axis]
    return track if keeps_size or not track.in_order else track.lost()


def _transpose(track: TracedAxis, passage: Passage) -> TracedAxis:
    order = passage.node.attributes.get("perm") or range(len(passage.before))[::-1]
    return track._replace(axis=order.index(track.axis))


def _reshape(track: TracedAxis, passage: Passage) -> TracedAxis:
    """Axes are matched by how many elements precede them."""
    size = passage.before[track.axis]
    if not passage.after or 0 in passage.after:
        return _WHOLE
    if size == 1:  # it matches any axis, and its one position still reaches as far
        return track._replace(axis=min(track.axis, len(passage.after) - 1), in_order=False)
    start = math.prod(passage.before[: track.axis])
    for axis, new_size in enumerate(passage.after):
        new_start = math.prod(passage.after[:axis])
        moved = track._replace(axis=axis)
        if (start, size) == (new_start, new_size):
            return moved
        if start == new_start and new_size > 1 and size % new_size == 0:
            return _in_blocks(moved, size // new_size)
        if start % new_start == 0 and (new_start * new_size) % (start * size) == 0:
            return moved._replace(in_order=False)
    return track.lost()


def _gather(track: TracedAxis, passage: Passage) -> TracedAxis:
    axis = passage.node.attributes.get("axis", 0) % len(passage.graph.shapes[passage.node.inputs[0]])
    if passage.position == 1:
        return track._replace(axis=track.axis + axis)
    if track.axis == axis:
        return track.lost()
    return track._replace(axis=track.axis + (len(passage.after) - len(passage.before)) * (track.axis > axis))


def _matrix_product(track: TracedAxis, passage: Passage) -> TracedAxis:
    ranks = [len(passage.graph.shapes[name]) for name in passage.node.inputs[:2]]
    if min(ranks) < 2 or track.axis == len(passage.before) - 1 - passage.position:
        return _WHOLE
    return _elementwise(track, passage)


def _reduction(track: TracedAxis, passage: Passage) -> TracedAxis:
    axes = [passage.axis(0)] if passage.node.op.startswith("Arg") else passage.axes(1)
    if axes is None:
        return track.lost()
    if not axes or track.axis in axes:
        return _WHOLE
    removed = sum(axis < track.axis for axis in axes) if len(passage.after) < len(passage.before) else 0
    return track._replace(axis=track.axis - removed)


def _softmax(track: TracedAxis, passage: Passage) -> TracedAxis:
    if passage.graph.opset < 13:  # it then ran over all later axes too
        return track.mixed(track.axis >= passage.axis(1))
    return track.mixed(track.axis == passage.axis(-1))


_RULES_BY_KIND: dict[Callable[[TracedAxis, Passage], TracedAxis], str] = {
    _elementwise: """Abs Acos Acosh Add And Asin Asinh Atan Atanh BatchNormalization Cast CastLike Ceil Celu Clip Cos
        Cosh DequantizeLinear Div Dropout Elu Equal Erf Exp Expand Floor Gelu Greater GreaterOrEqual HardSigmoid
        HardSwish Identity IsInf IsNaN LRN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow
        QuantizeLinear Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan
        Tanh ThresholdedRelu Where Xor""",
    _window: " ".join(WINDOW_OPERATORS),
    _resize: "Resize Upsample DepthToSpace",
    _space_to_depth: "SpaceToDepth",
    _pad: "Pad",
    _slice: "Slice",
    _if_untouched: "Concat Split Tile",
    _transpose: "Transpose",
    _reshape: "Flatten Reshape Squeeze Unsqueeze",
    _gather: "Gather",
    _matrix_product: "MatMul MatMulInteger",
    _reduction: """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
        ReduceProd ReduceSum ReduceSumSquare""",
    _softmax: "Hardmax LogSoftmax Softmax",
    lambda track, passage: track.mixed(track.axis == passage.axis(-1)): "LpNormalization",
    lambda track, passage: track.mixed(track.axis >= passage.axis(-1)): "LayerNormalization RMSNormalization",
    lambda track, _: track.mixed(track.axis >= 2): "GroupNormalization InstanceNormalization",
    lambda track, _: _WHOLE if track.axis >= 2 else track: "GlobalAveragePool GlobalLpPool GlobalMaxPool",
    lambda track, _: _WHOLE if track.axis == 1 else track: "Gemm",
    lambda track, _: _WHOLE: "GRU LSTM RNN",
}
_RULES = {op: rule for rule, ops in _RULES_BY_KIND.items() for op in ops.split()}
