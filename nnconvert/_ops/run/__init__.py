"""The `run` command: a model on the user's samples, batch by batch."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._formats.write.output import names_a_folder, staged_folder
from nnconvert._forward.batches import batches
from nnconvert._forward.forward import OnnxRequest
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.resolve import resolve
from nnconvert._forward.samples import Input, blocks, stored_tensors
from nnconvert._model.arrays import Array
from nnconvert._model.inputs import TypedNames, TypedShapes, parse_inputs, parse_names, shapes_in
from nnconvert._ops.run.input_rank import runner_for
from nnconvert._ops.run.outputs import FileForEachSample, OneFile, joined
from nnconvert._ops.run.runner import BatchRunner, Output
from nnconvert._ops.run.summary import OutputSummary, Tally
from nnconvert._progress import Progress
from nnconvert._runtime.session import check_device

_MIXING = (
    "the model mixes the samples of a batch, so its outputs depend on --batch-size. "
    "If the first axis is time, or all belong together, give them as one input, with --batch-size {}"
)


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
        return [joined(parts) for parts in zip(*self._kept, strict=True)]


def run(
    source: Model,
    *inputs: Input,
    out: PathLike | None = None,
    batch_size: int = 32,
    device: str = "auto",
    keep: bool = False,
    input_shapes: TypedShapes | None = None,
    take_output: TypedNames = (),
    code: PathLike | None = None,
    model: str | None = None,
    args: str | dict[str, Any] | list[Any] | None = None,
    method: str | None = None,
    trust_code: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Runs any model that exports to ONNX.

    Each input is a sample or a batch: a file, an array, or a list or dict of arrays for a model with several inputs.
    `out` is an .npz, a .npy or a folder. With `keep`, the result holds the outputs too; see `Run.arrays`.
    """
    if not inputs or batch_size < 1:
        raise UsageError("give at least one input, and a batch size from 1 up.")
    check_device(device)
    checkpoint = as_checkpoint(source)
    if checkpoint.path.suffix.lower() == ".npy":
        raise UsageError(f"{checkpoint.path} is an array, not a model. Name the model first, then its inputs.")
    files = [*checkpoint.contents.files, *(Path(given) for given in inputs if isinstance(given, str | os.PathLike))]
    notes: list[str] = []
    tallies: list[Tally] = []
    kept = []
    samples = batch_count = 0
    with ExitStack() as cleanup:
        writer = None if out is None else _writer(out, force, files, cleanup)
        typed = parse_inputs(input_shapes)
        given = [] if typed else [tensor.shape for tensor in (stored_tensors(inputs[0]) or {}).values()]
        with blaming(checkpoint.path):
            forward = resolve(
                checkpoint, ModelCode(model, args, trust_code, code, method), "run {} INPUT", typed, progress
            )
            load = partial(BatchRunner, forward, OnnxRequest(typed, take_outputs=parse_names(take_output)), device)
            runner = load(shapes_in(typed)) if typed else runner_for(load, given, batch_size)
        ports = runner.ports
        total = sum(block.count for block in blocks(inputs, ports, []))  # also finds a bad input before any long work
        if not total:
            raise UsageError("the inputs hold no sample.")
        for batch in batches(blocks(inputs, ports, notes), ports, runner.fixed_batch or batch_size):
            outputs = runner.run(batch, is_alone=total == 1)
            tallies = tallies or [Tally(f"output{n}", output) for n, output in enumerate(outputs)]
            for tally, output in zip(tallies, outputs, strict=True):
                tally.add(output)
            if writer:
                writer.add(batch, outputs)
            if keep:
                kept.append(outputs)
            samples, batch_count = samples + len(batch.blocks), batch_count + 1
            if progress:
                progress(samples, total)
        is_regrouped = runner.fixed_batch != 1 and (batch_count > 1 or len(inputs) > 1)
        if is_regrouped and runner.mixes_samples(next(batches(blocks(inputs, ports, []), ports, 2))):
            notes.append(_MIXING.format(total))
        if writer:
            writer.finish()
    summaries = [tally.summary() for tally in tallies]
    session, notes = runner.session, list(dict.fromkeys([*runner.notes, *notes]))
    return Run(
        session.device, session.provider, samples, batch_count, summaries, Path(out) if out else None, notes, kept
    )


def _writer(out: PathLike, force: bool, inputs: list[Path], cleanup: ExitStack) -> OneFile | FileForEachSample:
    path = Path(out)
    if path.suffix.lower() in (".npz", ".npy"):
        stage = cleanup.enter_context(staged_folder(path.parent, force=force, inputs=inputs))
        return OneFile(stage.path(path.name), cleanup)
    if path.suffix and not names_a_folder(out):
        raise UsageError(f"-o takes an .npz, a .npy or a folder. For a folder, write {out}/.")
    return FileForEachSample(cleanup.enter_context(staged_folder(path, force=force, inputs=inputs)), path)
