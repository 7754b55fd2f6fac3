"""A model in onnxruntime, exported anew when the data has a shape that its graph has fixed otherwise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.arrays import Array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.tensor import Shape
from nnconvert._ops.export_onnx import runnable_onnx
from nnconvert._ops.model_code import ModelCode
from nnconvert._ops.onnx.draft import fits
from nnconvert._ops.run.samples import Batch, batch_axis, wrong_shape
from nnconvert._runtime.session import Session


class Output(NamedTuple):
    values: Array
    axis: int | None  # along which the samples lie; None if they cannot be told apart


class Runner:
    def __init__(self, checkpoint: Checkpoint, code: ModelCode, device: str, shapes: Sequence[Shape] | None) -> None:
        self._checkpoint, self._code, self._device = checkpoint, code, device
        self._load(shapes)

    @property
    def fixed_batch(self) -> int | None:
        """The only batch size that a finished graph takes."""
        size = self.ports[0].axes[batch_axis(self.ports[0])] if self.ports[0].axes else None
        return size if isinstance(size, int) and not self._can_export_again else None

    def run(self, batch: Batch) -> list[Output]:
        count = len(batch.blocks)
        size = self.fixed_batch or count
        picks = np.minimum(np.arange(size), count - 1)  # a short batch is filled up with its last sample
        arrays = [
            a.take(picks, batch_axis(p)) if size > count else a for a, p in zip(batch.arrays, self.ports, strict=True)
        ]
        block, ports = batch.blocks[0], self.ports
        try:
            if not all(fits(port.axes, array.shape) for port, array in zip(ports, arrays, strict=True)):
                if not self._can_export_again:
                    raise UsageError("The graph fixes those sizes.")
                self._load([array.shape for array in arrays])
            results = self.session.run(arrays)
        except (UsageError, UnsupportedError) as error:
            reason = error.args[0].partition("\n")[0].partition(" Give an --input-shape")[0]
            raise UsageError(f"{wrong_shape(block.origin, block.given_shapes, ports)}\n{reason}") from error
        outputs = [self._with_axis(index, values, size) for index, values in enumerate(results)]
        return [_first_samples(output, count, size) for output in outputs]

    def _load(self, shapes: Sequence[Shape] | None) -> None:
        with runnable_onnx(self._checkpoint, shapes, self._code) as runnable:
            self.session = Session(runnable.path, self._device)
        # Only a graph built from the stored layers knows which indices each input takes.
        self.ports = [port if runnable.graph else port._replace(index_range=None) for port in runnable.inputs]
        self._outputs = runnable.outputs
        is_finished = self._checkpoint.format in ("onnx", "pt2") and self._code.model is None
        self._can_export_again = not is_finished

    def _with_axis(self, index: int, values: Array, size: int) -> Output:
        if not isinstance(values, np.ndarray) or values.dtype.kind == "O":
            raise UnsupportedError(f"output {index} is no array of numbers. Run this model with onnxruntime itself.")
        declared, first = self._outputs[index].axes, self.ports[0]
        batch = first.axes[batch_axis(first)] if first.axes else None
        if isinstance(batch, str) and batch in declared:
            return Output(values, declared.index(batch))
        varying = [axis for axis, length in enumerate(declared) if not isinstance(length, int)]
        whole = [axis for axis in varying[:1] if values.shape[axis] % size == 0]
        exact = [axis for axis in (batch_axis(first), 0) if values.shape[axis : axis + 1] == (size,)]
        if axes := whole + exact:
            return Output(values, axes[0])
        return Output(values[None], 0) if size == 1 else Output(values, None)


def _first_samples(output: Output, count: int, size: int) -> Output:
    if count == size:
        return output
    if output.axis is None:
        raise UsageError(f"the model takes exactly {size} samples and mixes them. Give it a multiple of {size}.")
    kept = np.arange(output.values.shape[output.axis] // size * count)
    return Output(output.values.take(kept, output.axis), output.axis)
