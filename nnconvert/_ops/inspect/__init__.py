"""The `inspect` command: what a file holds."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnconvert._forward.architectures import Architecture, match_architecture
from nnconvert._forward.named import named_architecture
from nnconvert._model.address import source_of
from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.metadata import describe_metadata
from nnconvert._model.module import join
from nnconvert._model.tensor import Shape, Tensor, find_ties
from nnconvert._ops.inspect.adapter import Adapter, describe_adapter
from nnconvert._ops.inspect.counts import count_parameters
from nnconvert._ops.inspect.safety import Safety, checkpoint_risks, judge
from nnconvert._progress import Meter, Progress

if TYPE_CHECKING:
    from nnconvert._weights.statistics import Statistics


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    dtype: str
    shape: Shape
    numel: int
    bytes: int
    is_buffer: bool
    layout: str
    device: str | None
    tied_to: str | None
    sha256: str | None
    stats: "Statistics | None"


@brief
@dataclass(frozen=True, slots=True)
class ModuleInfo:
    name: str  # '' for the top
    type: str | None  # None where the file stores no classes
    class_: str | None
    options: dict[str, Any]
    parameters: int  # with those of its children; a tied tensor counts where it first appears
    tensors: list[str]  # the full names of its own
    children: list[str]


@brief
@dataclass(frozen=True)
class Inspection:
    file: Path
    format: str
    writer: str | None
    bytes: int
    key: str | None
    parameters: int
    buffers: int
    dtypes: dict[str, int]  # values of each dtype, the commonest first
    tensors: list[TensorInfo]
    modules: list[ModuleInfo]  # each parent before its children
    others: dict[str, int]  # keys that were left, with their tensor counts
    metadata: dict[str, Any]
    references: list[str]
    architecture: Architecture | None
    sources: dict[str, str]  # by class; only with `class_source`
    notes: list[str]
    safety: Safety = field(default_factory=lambda: Safety("unknown", []))
    adapter: Adapter | None = None
    _keeps_order: bool = True  # for the views
    _counts: dict[str, int] = field(default_factory=dict)  # likewise: the parameters that each tensor stands for


def describe(
    checkpoint: Checkpoint, *, modules: bool, hashes: bool, stats: bool, class_source: bool, progress: Progress | None
) -> Inspection:
    """What the public `inspect` returns. That function lives with the page, which it can write too."""
    ties = find_ties(checkpoint.tensors)
    counts = count_parameters(checkpoint, ties)
    tensors = _tensors(checkpoint, ties, counts.buffers, hashes, stats, progress)
    distinct = [tensor for tensor in tensors if tensor.tied_to is None]
    dtypes: Counter[str] = Counter()
    for tensor in distinct:
        dtypes[tensor.dtype] += tensor.numel
    buffers = sum(tensor.numel for tensor in distinct if tensor.is_buffer)
    stored = {m.class_name: m.source for _, m in checkpoint.named_modules() if m.source} if class_source else {}
    return Inspection(
        file=checkpoint.path,
        format=checkpoint.format,
        writer=checkpoint.contents.writer,
        bytes=stored_bytes(checkpoint),
        key=checkpoint.key,
        parameters=sum(counts.parameters.values()),
        buffers=buffers,
        dtypes=dict(dtypes.most_common()),
        tensors=tensors,
        modules=_modules(checkpoint, counts.parameters) if modules else [],
        others=checkpoint.others,
        metadata=describe_metadata(checkpoint),
        references=checkpoint.contents.references,
        architecture=None if named_architecture(checkpoint) else match_architecture(checkpoint.tensors),
        sources=stored,
        notes=[*checkpoint.contents.notes, *counts.notes],
        safety=judge(checkpoint_risks(checkpoint)),
        adapter=describe_adapter(checkpoint),
        _counts=counts.parameters,
        _keeps_order=checkpoint.contents.keeps_order,
    )


def stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(file.size for file in map(source_of, checkpoint.contents.files) if file.is_file())


def _tensors(
    checkpoint: Checkpoint,
    ties: dict[str, str],
    buffers: frozenset[str],
    hashes: bool,
    stats: bool,
    progress: Progress | None,
) -> list[TensorInfo]:
    digests = _digests({n: t for n, t in checkpoint.tensors.items() if n not in ties}, progress) if hashes else {}
    statistics = {}
    if stats:
        from nnconvert._weights.statistics import measure

        statistics = measure(checkpoint.tensors, progress)
    return [
        TensorInfo(
            name,
            tensor.dtype.name,
            tensor.shape,
            tensor.numel,
            tensor.nbytes,
            name in buffers,
            tensor.layout,
            tensor.device,
            ties.get(name),
            digests.get(ties.get(name, name)),
            statistics.get(name),
        )
        for name, tensor in checkpoint.tensors.items()
    ]


def _digests(tensors: dict[str, Tensor], progress: Progress | None) -> dict[str, str]:
    meter = Meter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    digests = {}
    for name, tensor in tensors.items():
        if tensor.storage is not None:
            digests[name] = tensor.sha256()
        meter.advance(tensor.nbytes)
    return digests


def _modules(checkpoint: Checkpoint, parameter_counts: dict[str, int]) -> list[ModuleInfo]:
    if not checkpoint.tensors and checkpoint.stored_module is None:
        return []
    totals: dict[str, int] = {}
    described = []
    for name, module in reversed(checkpoint.named_modules()):
        own, children, total = [], [], 0
        for leaf in module.own_tensors():
            if (full := join(name, leaf)) in checkpoint.tensors:
                own.append(full)
                total += parameter_counts.get(full, 0)
        for step in module.children:
            children.append(join(name, step))
            total += totals[children[-1]]
        totals[name] = total
        kind, class_name = module.type or None, module.class_name or None
        described.append(ModuleInfo(name, kind, class_name, module.options, total, own, children))
    return described[::-1]
