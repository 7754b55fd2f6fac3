"""Rewrites the places where an exporter baked the batch size into a graph.

The graph's shapes are followed at two sizes at once, so the axis that differs in a value is the one with the batch.
Where a baked number could mean several things the likeliest is taken: the caller verifies the result.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from onnx import NodeProto

from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.passes.editor import Editor, attribute
from nnconvert._frontends.onnx.inference import LARGEST_VALUE, Known, MisfitError, as_node, infer
from nnconvert._model.tensor import Shape

_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3}
_INITIAL_STATES = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
_ELEMENTWISE = ("Add", "And", "Div", "Equal", "Max", "Min", "Mul", "Or", "Sub", "Where")


class TwoSizes:
    """What is known of each value at the example's sizes (`small`), and at others (`large`)."""

    def __init__(self, editor: Editor, model: OnnxModel, shapes: Sequence[Shape]) -> None:
        self.opset = editor.opset
        stored = {
            name: Known(t.dtype.onnx or 0, t.shape, editor.value(name) if t.numel <= LARGEST_VALUE else None)
            for name, t in editor.weights.items()
            if t.dtype.kind != "packed"
        }
        self.small = stored | {port.name: Known(port.dtype.onnx or 0, port.shape) for port in model.inputs}
        self.large = stored | {
            port.name: Known(port.dtype.onnx or 0, shape) for port, shape in zip(model.inputs, shapes, strict=True)
        }

    def follow(self, node: NodeProto, known: dict[str, Known]) -> None:
        if all(name in known for name in node.input if name):
            with suppress(MisfitError):
                known |= infer(node, as_node(node), {name: known[name] for name in node.input if name}, self.opset)

    def varying(self, name: str) -> list[int]:
        """The axes whose sizes differ."""
        if name not in self.small or name not in self.large:
            return []
        pairs = zip(self.small[name].shape, self.large[name].shape, strict=False)
        return [axis for axis, (small, large) in enumerate(pairs) if small != large]

    def baked_shape(self, node: NodeProto) -> list[int] | None:
        """The shape that a node is given for a value that varies, if that shape does not."""
        name = "".join(node.input[_SHAPE_INPUTS.get(node.op_type, len(node.input)) :][:1])
        if not name or not self.varying(node.input[0]) or name not in self.small or name not in self.large:
            return None
        small, large = self.small[name].value, self.large[name].value
        return small.tolist() if small is not None and large is not None and np.array_equal(small, large) else None


def free_batch(model: OnnxModel, batched: Sequence[int]) -> OnnxModel:
    """`batched` are the positions of the inputs whose first axis is the batch. Nothing is declared anew."""
    editor = Editor(model)
    editor.rewrite(_Rewriter(editor, model, batched).rule)
    return editor.finish()


class _Rewriter:
    def __init__(self, editor: Editor, model: OnnxModel, batched: Sequence[int]) -> None:
        self.editor, self.lead = editor, model.inputs[batched[0]]
        self.batch = self.lead.shape[0]
        shapes = [(2 * p.shape[0], *p.shape[1:]) if n in batched else p.shape for n, p in enumerate(model.inputs)]
        self.sizes = TwoSizes(editor, model, shapes)
        self.is_rest_fixed = all(isinstance(axis, int) for port in model.inputs for axis in port.axes[1:])
        # Within its axis, how many elements lie outside the batch: `length` where that axis is length * batch.
        self.outer: dict[str, int] = {}
        self.measured = ""

    def rule(self, node: NodeProto) -> list[NodeProto]:
        sizes = self.sizes
        sizes.follow(node, sizes.small)
        source = next((name for name in node.input if sizes.varying(name)), None)
        if source and node.output[0] in sizes.small:
            axis, outer = sizes.varying(source)[0], self.outer.get(source, 1)
            before, after = sizes.small[source].shape, sizes.small[node.output[0]].shape
            if node.op_type in ("Reshape", "Flatten"):
                axis, outer = _batch_after_reshape(math.prod(before[:axis]) * outer, self.batch, after)
            else:
                axis += len(after) - len(before) if node.op_type in (*_ELEMENTWISE, "Expand") else 0
            self.outer |= dict.fromkeys(node.output, outer)
            if (shape := sizes.baked_shape(node)) and not attribute(node, "axes"):
                self._free_shape(node, shape, axis, after)
            self._repeat_constants(node, axis, len(after))
        sizes.follow(node, sizes.large)
        return [node]

    def _free_shape(self, node: NodeProto, shape: list[int], axis: int, after: Shape) -> None:
        position = _SHAPE_INPUTS[node.op_type]
        axis -= len(after) - len(shape)
        if not 0 <= axis < len(shape) or shape[axis] <= 0 or (node.op_type == "Expand" and shape[axis] == 1):
            return
        is_constant = self.is_rest_fixed or node.input[position] in self.editor.weights
        if node.op_type == "Reshape" and self.is_rest_fixed:
            shape = list(after)
        large = [2 * size if n == axis else size for n, size in enumerate(shape)]
        if is_constant and node.op_type != "Resize" and -1 not in shape:
            shape[axis] = large[axis] = -1 if node.op_type == "Reshape" else 1
            name = self.editor.constant(shape)
        else:
            name = self.editor.add("Mul", node.input[position], self._batch_at(axis, len(shape), self.batch))
            name = self.editor.add("Div", name, self.editor.constant(self.batch)) if self.batch > 1 else name
        self.sizes.large[name] = self.sizes.large[node.input[position]]._replace(value=np.array(large, np.int64))
        node.input[position] = name

    def _repeat_constants(self, node: NodeProto, axis: int, rank: int) -> None:
        """A class token, a mask or a first state that was stored once for each sample."""
        for position, name in enumerate(node.input):
            if name not in self.sizes.large or self.sizes.varying(name):
                continue
            shape = self.sizes.large[name].shape
            if position in _INITIAL_STATES.get(node.op_type, ()):
                node.input[position] = self._repeated(name, 0 if attribute(node, "layout") else 1)
            elif node.op_type == "Concat" and attribute(node, "axis") % rank != axis:
                node.input[position] = self._repeated(name, axis)
            elif node.op_type in _ELEMENTWISE and (own := axis + len(shape) - rank) >= 0 and shape[own] > 1:
                node.input[position] = self._repeated(name, own)

    def _repeated(self, name: str, axis: int) -> str:
        editor, known = self.editor, self.sizes.large[name]
        if self.batch > 1:
            name = editor.add("Gather", name, editor.constant(range(known.shape[axis] // self.batch)), axis=axis)
        name = editor.add("Tile", name, self._batch_at(axis, len(known.shape), 1))
        shape = tuple(2 * size if n == axis else size for n, size in enumerate(known.shape))
        self.sizes.large[name] = Known(known.element_type, shape)
        return name

    def _batch_at(self, axis: int, length: int, others: int) -> str:
        """A vector that holds the batch size of each run at `axis`."""
        editor, is_batch = self.editor, np.arange(length) == axis
        self.measured = self.measured or editor.add("Gather", editor.add("Shape", self.lead.name), editor.constant(0))
        placed = editor.add("Mul", self.measured, editor.constant(is_batch))
        return editor.add("Add", placed, editor.constant(np.where(is_batch, 0, others)))


def _batch_after_reshape(outer: int, batch: int, shape: Shape) -> tuple[int, int]:
    """The axis that holds the batch, and how many elements lie outside the batch within it.

    `outer` counts those in the whole value. A batch of 1 may lie between two axes: it then takes an axis of 1 if there
    is one, or joins the axis after it, as heads do, unless that is the last, which holds features.
    """
    starts = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    fitting = [n for n in range(len(shape)) if outer % starts[n] == 0 and starts[n + 1] % (outer * batch) == 0]
    own = [axis for axis in fitting if shape[axis] == batch]
    inner = [axis for axis in fitting if axis < len(shape) - 1]
    axis = own[0] if own else (inner or fitting or [0])[-1]
    return axis, max(outer // starts[axis], 1)
