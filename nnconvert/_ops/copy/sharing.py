"""Tensors of DST that share bytes: what is copied into one is copied into the others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from nnconvert._formats.patch.edits import byte_view
from nnconvert._model.storage import MemoryStorage
from nnconvert._model.tensor import Tensor
from nnconvert._weights.pairing.layers import grouped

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
        f"{first} and {name} are tied in DST, and would receive different values"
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
                sharing.conflicts.append(f"{name} overlaps {other} in DST, and would receive different values")
        elif marked.all():
            sharing.filled[name] = other, Tensor(tensor.dtype, tensor.shape, MemoryStorage(result.tobytes()))
        elif marked.any():
            sharing.conflicts.append(f"{name} overlaps {other} in DST, so part of it would be overwritten")
