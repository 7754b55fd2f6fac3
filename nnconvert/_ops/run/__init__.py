"""The `run` command: a model on the user's samples, batch by batch."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnconvert._errors import UsageError
from nnconvert._formats.output import staged_folder
from nnconvert._model.arrays import Array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.tensor import Shape
from nnconvert._ops.model_code import ModelCode
from nnconvert._ops.open import Model, PathLike, as_checkpoint
from nnconvert._ops.progress import Progress
from nnconvert._ops.run.outputs import FileForEachSample, OneFile
from nnconvert._ops.run.runner import Output, Runner
from nnconvert._ops.run.samples import Input, batches, blocks, count_samples, stored_tensors
from nnconvert._ops.run.summary import OutputSummary, Tally
from nnconvert._runtime.session import check_device


@dataclass(frozen=True)
class Run:
    device: str  # 'cpu' or 'cuda': the one that was really used
    provider: str
    samples: int
    batches: int
    outputs: list[OutputSummary]
    out: Path | None
    notes: list[str]
    _kept: list[list[Output]] = field(repr=False)

    def arrays(self) -> list[Array]:
        """Each output, for all samples together. Only a run with `keep` has them."""
        if not self._kept:
            raise UsageError("this run kept no values. Pass keep=True, or read the file that `out` named.")
        return [np.concatenate([o.values for o in parts], parts[0].axis) for parts in zip(*self._kept, strict=True)]


def run(
    source: Model,
    *inputs: Input,
    out: PathLike | None = None,
    batch_size: int = 32,
    device: str = "auto",
    keep: bool = False,
    input_shapes: Sequence[Sequence[int]] | None = None,
    model: str | None = None,
    args: str | dict[str, Any] | list[Any] | None = None,
    trust_code: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Runs any model that exports to ONNX.

    Each input is a sample or a batch: a file, an array, or a list of arrays for a model with several inputs.
    `out` is an .npz, a .npy or a folder. With `keep`, the result holds the outputs too; see `Run.arrays`.
    """
    if not inputs or batch_size < 1:
        raise UsageError("give at least one input, and a batch size from 1 up.")
    check_device(device)
    checkpoint = as_checkpoint(source)
    files = [*checkpoint.contents.files, *(Path(given) for given in inputs if isinstance(given, str | os.PathLike))]
    notes: list[str] = []
    tallies: list[Tally] = []
    kept = []
    samples = batch_count = 0
    with ExitStack() as cleanup:
        writer = None if out is None else _writer(out, force, files, cleanup)
        shapes = [tuple(shape) for shape in input_shapes] if input_shapes else None
        runner = _runner(checkpoint, ModelCode(model, args, trust_code), device, shapes, inputs[0])
        ports = runner.ports
        total = count_samples(inputs, ports)  # also finds a bad input before any long work
        for batch in batches(blocks(inputs, ports, notes), ports, runner.fixed_batch or batch_size):
            outputs = runner.run(batch)
            tallies = tallies or [Tally(f"output{n}", output) for n, output in enumerate(outputs)]
            for tally, output in zip(tallies, outputs, strict=True):
                tally.add(output)
            if writer:
                writer.add(batch, outputs)
            kept += [outputs] if keep else []
            samples, batch_count = samples + len(batch.blocks), batch_count + 1
            if progress:
                progress(samples, total)
        if not samples:
            raise UsageError("the inputs hold no sample.")
        if writer:
            writer.finish()
    summaries = [tally.summary() for tally in tallies]
    session = runner.session
    return Run(
        session.device, session.provider, samples, batch_count, summaries, Path(out) if out else None, notes, kept
    )


def _writer(out: PathLike, force: bool, inputs: list[Path], cleanup: ExitStack) -> OneFile | FileForEachSample:
    path = Path(out)
    if path.suffix.lower() in (".npz", ".npy"):
        stage = cleanup.enter_context(staged_folder(path.parent, force=force, inputs=inputs))
        return OneFile(stage.path(path.name), cleanup)
    if path.suffix and not path.is_dir() and not os.fspath(out).endswith(("/", os.sep)):
        raise UsageError(f"-o takes an .npz, a .npy or a folder. For a folder, write {out}/.")
    return FileForEachSample(cleanup.enter_context(staged_folder(path, force=force, inputs=inputs)), path)


def _runner(checkpoint: Checkpoint, code: ModelCode, device: str, shapes: list[Shape] | None, first: Input) -> Runner:
    """The model's own rank tells samples from batches. Where it cannot be worked out, the first input shows it."""
    try:
        return Runner(checkpoint, code, device, shapes)
    except UsageError:
        stored = [tensor.shape for tensor in ({} if shapes else stored_tensors(first) or {}).values()]
        for trial in (stored, [(1, *shape) for shape in stored]) if stored else ():
            with suppress(UsageError):
                return Runner(checkpoint, code, device, trial)
        raise
