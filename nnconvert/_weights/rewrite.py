"""Writes a model with new values for some of its tensors: in its own format, or as the weights alone.

Its tensors may share bytes: what is written into one is then written into the others.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnconvert._errors import UnsupportedError, UsageError, blaming
from nnconvert._formats.open import PathLike
from nnconvert._formats.patch import check_patchable, patched_suffixes, write_patched
from nnconvert._formats.patch.edits import byte_view
from nnconvert._formats.write.file_plan import plan_files
from nnconvert._formats.write.output import staged_folder
from nnconvert._formats.write.paths import fills_folder, output_path, target_format
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._model.selection import select
from nnconvert._model.storage import MemoryStorage
from nnconvert._model.tensor import Tensor, find_ties
from nnconvert._progress import Meter, Progress
from nnconvert._weights.export import write_weights
from nnconvert._weights.pairing.layers import grouped
from nnconvert._weights.state_dict import module_versions
from nnconvert._wording import listing

Tensors = Mapping[str, Tensor]


@dataclass
class Sharing:
    filled: dict[str, tuple[str, Tensor]] = field(default_factory=dict)  # through which name, and with what
    conflicts: list[str] = field(default_factory=list)


def find_sharing(tensors: Tensors, values: Tensors) -> Sharing:
    """What follows for all of `tensors` when some of them receive `values`."""
    sharing = Sharing()
    for names in overlapping(tensors):
        written = [name for name in names if name in values]
        first = tensors[names[0]]
        if not written:
            continue
        if not _has_gaps_or_repeats(first) and all(tensors[name].place == first.place for name in names):
            _fill_tied(names, written, values, sharing)
        else:
            _simulate({name: tensors[name] for name in names}, written, values, sharing)
    return sharing


def overlapping(tensors: Tensors) -> Iterator[list[str]]:
    """The groups of names whose byte ranges meet. A view with gaps or repeats is a group even alone."""
    stored = (name for name, tensor in tensors.items() if tensor.storage is not None and tensor.numel)
    for names in grouped(stored, lambda name: id(tensors[name].storage)).values():
        groups: list[list[str]] = []
        reach = 0
        ranges = {name: _byte_range(tensors[name]) for name in names}
        for name, (start, end) in sorted(ranges.items(), key=lambda item: item[1][0]):
            if start >= reach:
                groups.append([])
            groups[-1].append(name)
            reach = max(reach, end)
        yield from (g for g in groups if len(g) > 1 or _has_gaps_or_repeats(tensors[g[0]]))


def _has_gaps_or_repeats(tensor: Tensor) -> bool:
    return tensor.strides is not None and tensor.span != tensor.numel


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    size = tensor.dtype.itemsize
    return tensor.offset * size, (tensor.offset + tensor.span) * size


def _fill_tied(names: list[str], written: list[str], values: Tensors, sharing: Sharing) -> None:
    first = written[0]
    rivals = [name for name in written if values[name].place != values[first].place]
    digest = values[first].sha256() if rivals else ""
    sharing.conflicts += [
        f"{first} and {name} are tied, and would receive different values"
        for name in rivals
        if values[name].sha256() != digest
    ]
    sharing.filled |= {name: (first, values[first]) for name in names if name not in values}


def _simulate(tensors: Tensors, written: list[str], values: Tensors, sharing: Sharing) -> None:
    """Writes into a stand-in for the shared bytes, and then looks at what each view holds."""
    starts, ends = zip(*map(_byte_range, tensors.values()), strict=True)
    offsets = {name: start - min(starts) for name, start in zip(tensors, starts, strict=True)}
    data, marks = (bytearray(max(ends) - min(starts)) for _ in range(2))
    for name in written:
        view = byte_view(data, offsets[name], tensors[name])
        view[...] = np.frombuffer(values[name].read(), np.uint8).reshape(view.shape)
        byte_view(marks, offsets[name], tensors[name])[...] = 1
    for name, tensor in tensors.items():
        result, marked = (byte_view(buffer, offsets[name], tensor) for buffer in (data, marks))
        other = next((other for other in written if other != name), "itself")
        if name in values:
            if result.tobytes() != values[name].read():
                sharing.conflicts.append(f"{name} overlaps {other}, and would receive different values")
        elif marked.all():
            sharing.filled[name] = other, Tensor(tensor.dtype, tensor.shape, MemoryStorage(result.tobytes()))
        elif marked.any():
            sharing.conflicts.append(f"{name} overlaps {other}, so part of it would be overwritten")


_FOLLOWS_THE_WEIGHTS = re.compile(r"opt|ema|swa|av(era)?g|shadow|momentum|state", re.IGNORECASE)
_FORMAT_SUFFIXES = (".safetensors", ".pth", ".pt", ".onnx", ".npz")


def weights_format(target: Checkpoint, out: PathLike | None, to: str | None, role: str, notes: list[str]) -> str | None:
    """The format of the weights alone, which an extension may ask for; None keeps that of `target`, called `role`."""
    suffix = Path(out or "").suffix.lower()
    if to is None and (suffix not in _FORMAT_SUFFIXES or suffix in patched_suffixes(target)):
        if out is not None:
            with blaming(target.path):
                check_patchable(target)
        return None
    if to is None:
        notes.append(f"{role} is {target.format} and OUT ends in {suffix}, so OUT holds just the weights")
    to = target_format(to, out)
    if to not in ("safetensors", "pth"):
        raise UsageError(f"OUT keeps {role}'s format ({target.format}), or is --safetensors or --pth, but not {to}.")
    return to


def write_with_values(
    target: Checkpoint,
    values: Mapping[str, Tensor],
    out: PathLike,
    to: str | None,
    *,
    force: bool,
    inputs: list[Path],
    progress: Progress | None,
    notes: list[str],
) -> list[Path]:
    if to is None:
        ties = find_ties(target.tensors)
        once = {name: tensor for name, tensor in values.items() if ties.get(name) not in values}
        meter = Meter(progress, sum(tensor.nbytes for tensor in once.values()))
        return write_patched(target, once, out, force=force, inputs=inputs, track=meter.track, notes=notes)
    tensors = {name: values.get(name, tensor) for name, tensor in target.tensors.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.storage is not None}
    if quantized := [name for name, tensor in tensors.items() if tensor.dtype.kind in ("quantized", "packed")]:
        raise UnsupportedError(f"{quantized[0]} is quantized, which --{to} cannot hold. Export with --dtype first.")
    path = output_path(target, out, to, is_sharded=False)
    meter = Meter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    with staged_folder(path.parent, force=force, inputs=inputs) as stage:
        is_whole = fills_folder(target, out)
        plan = plan_files(stage, target.with_tensors(tensors), path.name, to, None, notes, fills_folder=is_whole)
        versions = module_versions(target, {name: name for name in tensors}) if to == "pth" else {}
        for name, held in plan.items():
            write_weights(stage.path(name), to, held or {}, target, versions, meter.track)
    return [path.parent / name for name in plan]


def surroundings_notes(target: Checkpoint, filled: Collection[str]) -> Iterator[str]:
    """Notes on what else the file holds, once `filled` have new values."""
    if not (target.others or target.part):
        return
    everything = select(target.path, target.contents, None, all_tensors=True).tensors
    inside = {join(join(target.key or "", target.part or ""), name): name for name in target.tensors}
    shared = [
        name
        for group in overlapping(everything)
        if any(inside.get(name) in filled for name in group)
        for name in group
        if name not in inside
    ]
    if shared:
        yield f"also changed, as they share their bytes with the new weights: {listing(shared, 3)}"
    changed = {key for key in target.others for name in shared if f"{name}.".startswith(f"{key}.")}
    if stale := [key for key in target.others if key not in changed and _FOLLOWS_THE_WEIGHTS.search(key)]:
        yield f"no longer belonging to the weights: {listing(stale)}. It was kept; reset it before you resume training"
