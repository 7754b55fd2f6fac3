"""Where a run's outputs go: one file of arrays, or one file for each sample. Neither holds more than a batch."""

import math
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from nnconvert._errors import OutputWarning, UsageError
from nnconvert._formats.write.npz import write_npy, write_npz
from nnconvert._formats.write.output import Stage
from nnconvert._forward.batches import Batch
from nnconvert._forward.samples import without
from nnconvert._model.arrays import Array, array_bytes, from_array
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._ops.run.sample_axis import Output
from nnconvert._wording import listing, shape_text

_SAMPLE_FILE = re.compile(r"\d{6,}-.*\.np[yz]", re.DOTALL)


class OneFile:
    """An .npz of output0.., or a .npy of the only output. Batches wait on disk until their count is known."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self._path, self._cleanup = path, cleanup
        self._spools: list[_Spool] = []

    def add(self, batch: Batch, outputs: list[Output]) -> None:
        if len(outputs) > 1 and self._path.suffix.lower() == ".npy":
            raise UsageError(f"the model has {len(outputs)} outputs, and a .npy holds one. Name an .npz with -o.")
        for output in outputs[len(self._spools) :]:
            file = self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._path.parent))  # noqa: SIM115
            self._spools.append(_Spool(file, output))
        for spool, output in zip(self._spools, outputs, strict=True):
            spool.add(output, batch.blocks[0].origin)

    def finish(self) -> None:
        if self._path.suffix.lower() == ".npy":
            write_npy(self._path, self._spools[0].tensor())
        else:
            write_npz(self._path, {f"output{n}": spool.tensor() for n, spool in enumerate(self._spools)})


class FileForEachSample:
    """Numbered in the order of the inputs, and named after them."""

    def __init__(self, stage: Stage, folder: Path) -> None:
        self._stage, self._folder, self._count = stage, folder, 0

    def add(self, batch: Batch, outputs: list[Output]) -> None:
        count = len(batch.blocks)
        for sample, block in enumerate(batch.blocks):
            tensors = {f"output{n}": sample_of(output, sample, count) for n, output in enumerate(outputs)}
            name = f"{self._count:06}-{block.stem}"
            if len(tensors) == 1:
                write_npy(self._stage.path(f"{name}.npy"), tensors["output0"])
            else:
                write_npz(self._stage.path(f"{name}.npz"), tensors)
            self._count += 1

    def finish(self) -> None:
        if others := self._stage.replace_series(_SAMPLE_FILE):  # a longer run's files would pass for this one's
            warnings.warn(f"{self._folder} also holds {listing(others, 3)}, not from this run", OutputWarning, 1)


class _Spool:
    def __init__(self, file: IO[bytes], first: Output) -> None:
        self._file, self._axis, self._dtype = file, first.axis, BY_NAME[first.values.dtype.name]
        self._first_shape: Shape = first.values.shape
        self._pieces: list[tuple[int, int, int]] = []  # of each batch: start, bytes, length along the axis

    def add(self, output: Output, origin: str) -> None:
        values, axis = output.values, self._axis
        if self._pieces and (axis is None or output.axis is None):
            raise _inseparable()
        if self._pieces and (output.axis, without(values.shape, axis)) != (axis, without(self._first_shape, axis)):
            raise UsageError(
                f"the output for {origin} is {shape_text(values.shape)}, and the first was "
                f"{shape_text(self._first_shape)}, so they do not stack. Write one file a sample, with -o FOLDER/."
            )
        self._pieces.append((self._file.tell(), values.nbytes, 0 if axis is None else values.shape[axis]))
        self._file.write(array_bytes(values))

    def tensor(self) -> Tensor:
        shape = list(self._first_shape)
        if self._axis is not None:
            shape[self._axis] = sum(length for _, _, length in self._pieces)
        return Tensor.computed(self._dtype, tuple(shape), self._joined)

    def _joined(self) -> Iterator[bytes]:
        """Where the batch is not the first axis, each of the leading indices takes a run from every batch."""
        runs = math.prod(self._first_shape[: self._axis or 0])
        for run in range(runs):
            for start, size, _ in self._pieces:
                self._file.seek(start + run * (size // runs))
                yield self._file.read(size // runs)


def joined(parts: Sequence[Output]) -> Array:
    """One output, from all of its batches."""
    if len(parts) == 1:
        return parts[0].values
    if len({(part.axis, without(part.values.shape, part.axis)) for part in parts}) > 1:
        raise UsageError("an output's shape differs between batches, so they do not stack. Write to a folder.")
    if parts[0].axis is None:
        raise _inseparable()
    return np.concatenate([part.values for part in parts], parts[0].axis)


def sample_of(output: Output, sample: int, count: int) -> Tensor:
    if output.axis is None and count == 1:
        return from_array(output.values)
    if output.axis is None:
        raise _inseparable()
    rows = output.values.shape[output.axis] // count
    picks = sample if rows == 1 and not output.lists_findings else np.arange(sample * rows, (sample + 1) * rows)
    return from_array(np.asarray(output.values.take(picks, output.axis)))


def _inseparable() -> UsageError:
    return UsageError("an output has no batch axis, so it cannot be split by sample. Add --batch-size 1.")
