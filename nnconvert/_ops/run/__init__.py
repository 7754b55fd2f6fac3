"""The `run` command: a model on the user's samples, batch by batch."""

from collections.abc import Sequence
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
from nnconvert._forward.images import Numbers, parse_levels
from nnconvert._forward.images.files import SUFFIXES
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.resolve import resolve
from nnconvert._forward.sample_inputs import Inputs
from nnconvert._forward.samples import Input
from nnconvert._model.arrays import Array
from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.choices import Device
from nnconvert._model.inputs import TypedNames, TypedShapes, parse_inputs, parse_names, shapes_in
from nnconvert._ops.run.classes import Classes, TopClass
from nnconvert._ops.run.input_rank import runner_for_inputs
from nnconvert._ops.run.labels import find_labels
from nnconvert._ops.run.outputs import FileForEachSample, OneFile, joined
from nnconvert._ops.run.pictures import Pictures
from nnconvert._ops.run.runner import BatchRunner
from nnconvert._ops.run.sample_axis import Output
from nnconvert._ops.run.summary import OutputSummary, Tally
from nnconvert._progress import Progress
from nnconvert._runtime.session import check_device

_MIXING = (
    "the model mixes the samples of a batch, so its outputs depend on --batch-size. "
    "If the first axis is time, or all belong together, give them as one input, with --batch-size {}"
)


@brief
@dataclass(frozen=True)
class Run:
    device: str  # 'cpu' or 'cuda': the one that was really used
    provider: str
    samples: int
    batches: int
    outputs: list[OutputSummary]
    out: Path | None
    notes: list[str]
    top: list[list[TopClass]] = field(default_factory=list, kw_only=True)  # of each sample, for a classifier
    origins: list[str] = field(default_factory=list, kw_only=True)  # the input that each sample in `top` came from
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
    device: Device = "auto",
    keep: bool = False,
    input_shapes: TypedShapes | None = None,
    take_output: TypedNames = (),
    code: PathLike | None = None,
    model: str | None = None,
    args: str | dict[str, Any] | list[Any] | None = None,
    method: str | None = None,
    trust_code: bool = False,
    mean: Numbers = None,
    std: Numbers = None,
    pixel_range: int | None = None,
    bgr: bool = False,
    labels: PathLike | Sequence[str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Runs any model that exports to ONNX.

    Each input is a sample or a batch: a file, an array, or a list or dict of arrays for a model with several inputs.
    An image, or each in a folder, is prepared as the model's config says, or by `mean` to `bgr`.
    `out` is an .npz, a .npy, an image or a folder. With `keep`, the result holds the outputs too; see `Run.arrays`.
    """
    if not inputs or batch_size < 1:
        raise UsageError("give at least one input, and a batch size from 1 up.")
    check_device(device)
    checkpoint = _opened(source)
    notes: list[str] = []
    flags = parse_levels(mean, std, pixel_range, bgr)
    given = Inputs(inputs, checkpoint, flags, notes)
    if any(flags) and not given.images and not _is_picture(out):
        raise UsageError("--mean, --std, --pixel-range and --bgr are for images. An array is taken as it is.")
    taken = parse_names(take_output)
    names = find_labels(labels, checkpoint.contents, notes)
    tallies: list[Tally] = []
    kept = []
    samples = batch_count = 0
    with ExitStack() as cleanup:
        files = [*checkpoint.contents.files, *given.files]
        writer = None if out is None else _writer(out, force, files, cleanup, notes)
        typed = parse_inputs(input_shapes)
        with blaming(checkpoint.path):
            forward = resolve(
                checkpoint, ModelCode(model, args, trust_code, code, method), "run {} INPUT", typed, progress
            )
            load = partial(BatchRunner, forward, OnnxRequest(typed, take_outputs=taken), device, cleanup)
            runner = runner_for_inputs(given, load, shapes_in(typed), batch_size)
        ports = runner.ports
        runner.keep_declared_batch(checkpoint.stored_module)
        may_classify = not (taken or checkpoint.part or runner.lists_findings)
        classes = Classes(names, notes, has_images=bool(given.images), may_classify=may_classify)
        total = given.count(ports)
        if not total:
            raise UsageError("the inputs hold no sample.")
        if isinstance(writer, Pictures):
            writer.expect(total, given.images, flags)
            out = writer.name
        for batch in batches(given.blocks(ports, notes), ports, runner.fixed_batch or batch_size):
            outputs = runner.run(batch, is_alone=total == 1, by_sample=isinstance(writer, FileForEachSample | Pictures))
            tallies = tallies or [Tally(f"output{n}", output) for n, output in enumerate(outputs)]
            for tally, output in zip(tallies, outputs, strict=True):
                tally.add(output)
            classes.add(batch, outputs, runner.output_names)
            if writer:
                writer.add(batch, outputs)
            if keep:
                kept.append(outputs)
            samples, batch_count = samples + len(batch.blocks), batch_count + 1
            if progress:
                progress(samples, total)
        is_regrouped = runner.fixed_batch != 1 and (batch_count > 1 or len(given.all) > 1)
        if is_regrouped and runner.mixes_samples(next(batches(given.blocks(ports, []), ports, 2))):
            notes.append(_MIXING.format(total))
        if writer:
            writer.finish()
    summaries = [tally.summary() for tally in tallies]
    session, notes = runner.session, list(dict.fromkeys([*runner.notes, *runner.device_notes, *notes]))
    facts = session.device, session.provider, samples, batch_count, summaries, Path(out) if out else None
    return Run(*facts, notes, kept, top=classes.top, origins=classes.origins)


def _opened(source: Model) -> Checkpoint:
    checkpoint = as_checkpoint(source)
    if checkpoint.path.suffix.lower() == ".npy":
        raise UsageError(f"{checkpoint.path} is an array, not a model. Name the model first, then its inputs.")
    return checkpoint


def _is_picture(out: PathLike | None) -> bool:
    return out is not None and Path(out).suffix.lower() in SUFFIXES and not names_a_folder(out)


def _writer(
    out: PathLike, force: bool, inputs: list[Path], cleanup: ExitStack, notes: list[str]
) -> OneFile | FileForEachSample | Pictures:
    path = Path(out)
    if path.suffix.lower() in (".npz", ".npy") or _is_picture(out):
        stage = cleanup.enter_context(staged_folder(path.parent, force=force, inputs=inputs))
        return Pictures(stage, path, notes) if _is_picture(out) else OneFile(stage.path(path.name), cleanup)
    if path.suffix and not names_a_folder(out):
        raise UsageError(f"-o takes an .npz, a .npy, an image or a folder. For a folder, write {out}/.")
    return FileForEachSample(cleanup.enter_context(staged_folder(path, force=force, inputs=inputs)), path)
