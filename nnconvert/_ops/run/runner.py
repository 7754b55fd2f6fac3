"""A model in onnxruntime, exported anew when the data has a shape that its graph has fixed otherwise."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from nnconvert._errors import NnconvertError, UnsupportedError, UsageError
from nnconvert._forward.batches import Batch, picked
from nnconvert._forward.forward import Forward, OnnxRequest
from nnconvert._forward.onnx_model import fits
from nnconvert._forward.runnable import runnable_onnx
from nnconvert._forward.samples import Block, batch_size_of, lead, wrong_shape
from nnconvert._model.arrays import Array
from nnconvert._model.inputs import BATCH, parse_inputs
from nnconvert._model.module import Module
from nnconvert._model.notes import FixedSizeNote, GuessNote
from nnconvert._model.tensor import Shape
from nnconvert._ops.run.sample_axis import Output, counts_findings, differ, is_own_share, share, with_axis
from nnconvert._runtime.ort_errors import OrtError
from nnconvert._runtime.session import Session

_SAMPLES_TRIED = 64  # alone, before a guess counts as right in a graph that counts no findings


class BatchRunner:
    def __init__(
        self, forward: Forward, request: OnnxRequest, device: str, cleanup: ExitStack, shapes: Sequence[Shape] | None
    ) -> None:
        self._forward, self._request, self._device = forward, request, device
        self.can_export_again = not forward.has_own_sizes
        self.device_notes: list[str] = []
        self._cleanup, self._tried = cleanup, 0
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
    def lists_findings(self) -> bool:
        """As a detector does, whose one row is then no row of class scores."""
        return self._counts or any(port.counted_axes for port in self._outputs)

    @property
    def keeps_batch(self) -> tuple[bool, bool]:
        """Whether the graph takes any number of samples, and whether it gives as many."""
        return BATCH in self.ports[0].axes, BATCH in self._outputs[0].axes

    def keep_declared_batch(self, stored: Module | None) -> None:
        """Where a file declares one sample and a layer relies on that, an export for more would run them together."""
        if stored and stored.inputs and batch_size_of(lead(self.ports)) == 1:
            self.can_export_again = False

    def mixes_samples(self, pair: Batch) -> bool:
        """Whether the second of two samples gives another output alone. Only a model that takes both can tell."""
        if len(pair.blocks) != 2:
            return False
        with suppress(NnconvertError):
            together = self.run(pair)[0]
            alone = self.run(Batch(picked(pair.arrays, self.ports, [1]), pair.blocks[1:]))[0]
            if together.axis is not None:
                second = share(together.values, together.axis, 1, 2)
                return second.shape == alone.values.shape and differ(second, alone.values)
        return False

    def run(self, batch: Batch, is_alone: bool = False, by_sample: bool = False) -> list[Output]:
        """`is_alone` if the whole run is one sample; `by_sample` if the outputs will be split."""
        count = len(batch.blocks)
        size = self.fixed_batch or count
        filled_up = [min(sample, count - 1) for sample in range(size)]
        arrays = picked(batch.arrays, self.ports, filled_up) if size > count else batch.arrays
        block = batch.blocks[0]
        results = zip(self._results(arrays, block), self._outputs, strict=True)
        outputs = [with_axis(values, port, self.ports, size, self._counts) for values, port in results]
        # An ONNX file that was given exactly one call's inputs gives exactly that call's outputs.
        is_one_call = is_alone and self._forward.onnx_file and block.given_shapes == [x.shape for x in arrays]
        if size == 1 and not is_one_call:
            outputs = [Output(output.values[None], 0) if output.axis is None else output for output in outputs]
        if size > 1 and (by_sample or size > count):
            outputs = self._without_wrong_guesses(outputs, batch, size)
        return [_first_samples(output, count, size) for output in outputs]

    def _without_wrong_guesses(self, outputs: list[Output], batch: Batch, size: int) -> list[Output]:
        """Runs the samples apart: a detector's rows may divide by their number, yet not belong to them evenly."""
        copies = size if isinstance(batch_size_of(lead(self.ports)), int) else 1
        outputs = list(outputs)
        for sample, block in enumerate(batch.blocks):
            guessed = [index for index, output in enumerate(outputs) if output.is_guess]
            if not guessed or (self._tried >= _SAMPLES_TRIED and not self._counts):
                break
            alone = self._results(picked(batch.arrays, self.ports, [sample] * copies), block)
            self._tried += 1
            for index in guessed:
                if not is_own_share(outputs[index], sample, size, alone[index], copies, self._counts):
                    outputs[index] = Output(outputs[index].values, None)
        return outputs

    def _results(self, arrays: list[Array], block: Block) -> list[Array]:
        ports, shapes = self.ports, [array.shape for array in arrays]
        try:
            if not all(fits(port.axes, shape) for port, shape in zip(ports, shapes, strict=True)):
                if not self.can_export_again:
                    raise UsageError("The graph fixes those sizes.")
                self._load(shapes)
            results = self.session.run(arrays)
        except (UsageError, UnsupportedError) as error:
            reason = error.args[0].partition("\n")[0]
            if isinstance(error, OrtError) and not error.is_about_shapes:
                raise UsageError(f"the run stopped at {block.origin.rstrip(',')}: {reason}") from error
            if shapes == [port.axes for port in ports]:
                raise UsageError(f"{block.origin} fits the model's shapes, but {reason}") from error
            raise UsageError(f"{wrong_shape(block.origin, block.given_shapes, ports)}\n{reason}") from error
        self._device = self.session.device  # a later export stays where this one ran
        self.device_notes = self.device_notes or self.session.notes
        for index, values in enumerate(results):
            if not isinstance(values, np.ndarray) or values.dtype.kind == "O":
                raise UnsupportedError(
                    f"output {index} is no array of numbers. Run this model with onnxruntime itself."
                )
        return results

    def _load(self, shapes: Sequence[Shape] | None) -> None:
        inputs = parse_inputs(shapes)
        if shapes and self._request.inputs:  # their names and dtypes still hold
            inputs = [spec._replace(shape=shape) for spec, shape in zip(self._request.inputs, shapes, strict=True)]
        with ExitStack() as file:
            path, model = file.enter_context(runnable_onnx(self._forward, replace(self._request, inputs=inputs)))
            self.session = Session(path, self._device)
            if self.session.may_fall_back:
                self._cleanup.push(file.pop_all())
        self.ports = model.sample_ports
        if not self.ports:
            raise UnsupportedError("the model takes no input, so there is nothing to run it on.")
        self._outputs, self._counts = model.outputs, counts_findings(model)
        # The data gives the shapes here, so what was guessed or fixed is no news.
        self.notes = [note for note in model.notes if not isinstance(note, GuessNote | FixedSizeNote)]


def _first_samples(output: Output, count: int, size: int) -> Output:
    if count == size:
        return output
    if output.axis is None:
        raise UsageError(f"the model takes exactly {size} samples and mixes them. Give it a multiple of {size}.")
    kept = np.arange(output.values.shape[output.axis] // size * count)
    return output._replace(values=output.values.take(kept, output.axis))
