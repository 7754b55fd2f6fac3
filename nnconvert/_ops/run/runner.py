"""A model in onnxruntime, exported anew when the data has a shape that its graph has fixed otherwise."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnconvert._errors import NnconvertError, UnsupportedError, UsageError
from nnconvert._forward.batches import Batch, picked
from nnconvert._forward.forward import Forward, OnnxRequest
from nnconvert._forward.onnx_model import fits
from nnconvert._forward.runnable import runnable_onnx
from nnconvert._forward.samples import batch_axis, batch_size_of, lead, wrong_shape
from nnconvert._model.arrays import Array
from nnconvert._model.inputs import BATCH, parse_inputs
from nnconvert._model.notes import FixedSizeNote, GuessNote
from nnconvert._model.tensor import Shape
from nnconvert._runtime.session import Session

_NOTICEABLE = 0.01  # of the largest output; rounding in half precision stays below


class Output(NamedTuple):
    values: Array
    axis: int | None  # along which the samples lie; None if they cannot be told apart


class BatchRunner:
    def __init__(self, forward: Forward, request: OnnxRequest, device: str, shapes: Sequence[Shape] | None) -> None:
        self._forward, self._request, self._device = forward, request, device
        self.can_export_again = not forward.has_own_sizes
        self._load(shapes)

    @property
    def fixed_batch(self) -> int | None:
        """The only batch size that a finished graph takes."""
        size = batch_size_of(lead(self.ports))
        return size if isinstance(size, int) and not self.can_export_again else None

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self._outputs]

    @property
    def keeps_batch(self) -> tuple[bool, bool]:
        """Whether the graph takes any number of samples, and whether it gives as many."""
        return BATCH in self.ports[0].axes, BATCH in self._outputs[0].axes

    def mixes_samples(self, pair: Batch) -> bool:
        """Whether the second of two samples gives another output alone. Only a model that takes both can tell."""
        if len(pair.blocks) != 2:
            return False
        with suppress(NnconvertError):
            together = self.run(pair)[0]
            alone = self.run(Batch(picked(pair.arrays, self.ports, [1]), pair.blocks[1:]))[0]
            if together.axis is not None:
                second = np.array_split(together.values, 2, together.axis)[1]
                return second.shape == alone.values.shape and _differ(second, alone.values)
        return False

    def run(self, batch: Batch, is_alone: bool = False) -> list[Output]:
        """`is_alone` if the whole run is one sample."""
        count = len(batch.blocks)
        size = self.fixed_batch or count
        filled_up = [min(sample, count - 1) for sample in range(size)]
        arrays = picked(batch.arrays, self.ports, filled_up) if size > count else batch.arrays
        block, ports = batch.blocks[0], self.ports
        try:
            if not all(fits(port.axes, array.shape) for port, array in zip(ports, arrays, strict=True)):
                if not self.can_export_again:
                    raise UsageError("The graph fixes those sizes.")
                self._load([array.shape for array in arrays])
            results = self.session.run(arrays)
        except (UsageError, UnsupportedError) as error:
            reason = error.args[0].partition("\n")[0]
            if all(array.shape == port.axes for port, array in zip(ports, arrays, strict=True)):
                raise UsageError(f"{block.origin} fits the model's shapes, but {reason}") from error
            raise UsageError(f"{wrong_shape(block.origin, block.given_shapes, ports)}\n{reason}") from error
        # An ONNX file that was given exactly one call's inputs gives exactly that call's outputs.
        is_one_call = is_alone and self._forward.onnx_file and block.given_shapes == [x.shape for x in arrays]
        stacks = size == 1 and not is_one_call
        outputs = [self._with_axis(index, values, size, stacks) for index, values in enumerate(results)]
        return [_first_samples(output, count, size) for output in outputs]

    def _load(self, shapes: Sequence[Shape] | None) -> None:
        inputs = parse_inputs(shapes)
        if shapes and self._request.inputs:  # their names and dtypes still hold
            inputs = [spec._replace(shape=shape) for spec, shape in zip(self._request.inputs, shapes, strict=True)]
        with runnable_onnx(self._forward, replace(self._request, inputs=inputs)) as (path, model):
            self.session = Session(path, self._device)
        # Only a graph built from the stored layers knows which indices each input takes.
        self.ports = [port if model.graph else port._replace(index_range=None) for port in model.inputs]
        if not self.ports:
            raise UnsupportedError("the model takes no input, so there is nothing to run it on.")
        self._outputs = model.outputs
        # The data gives the shapes here, so what was guessed or fixed is no news.
        self.notes = [note for note in model.notes if not isinstance(note, GuessNote | FixedSizeNote)]

    def _with_axis(self, index: int, values: Array, size: int, stacks: bool) -> Output:
        if not isinstance(values, np.ndarray) or values.dtype.kind == "O":
            raise UnsupportedError(f"output {index} is no array of numbers. Run this model with onnxruntime itself.")
        declared, first = self._outputs[index].axes[: values.ndim], lead(self.ports)
        batch = batch_size_of(first)
        if isinstance(batch, str) and batch in declared:
            return Output(values, declared.index(batch))
        counted = self._outputs[index].counted_axes  # each sample has its own number of detections
        varying = [axis for axis, length in enumerate(declared) if not isinstance(length, int) and axis not in counted]
        whole = [axis for axis in varying[:1] if values.shape[axis] % size == 0]
        exact = [axis for axis in (batch_axis(first), 0) if values.shape[axis : axis + 1] == (size,)]
        if axes := whole + exact:
            return Output(values, axes[0])
        return Output(values[None], 0) if stacks else Output(values, None)


def _differ(a: Array, b: Array) -> bool:
    with np.errstate(all="ignore"):
        gap = np.abs(a.real.astype(float) - b.real).max(initial=0)
        return bool(gap > _NOTICEABLE * np.abs(a).max(initial=0))


def _first_samples(output: Output, count: int, size: int) -> Output:
    if count == size:
        return output
    if output.axis is None:
        raise UsageError(f"the model takes exactly {size} samples and mixes them. Give it a multiple of {size}.")
    kept = np.arange(output.values.shape[output.axis] // size * count)
    return Output(output.values.take(kept, output.axis), output.axis)
