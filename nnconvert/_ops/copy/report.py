"""What a copy did or would do, and the notes that go with it."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from nnconvert._errors import UsageError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._model.selection import select
from nnconvert._ops.copy.output import overlapping
from nnconvert._ops.copy.plan import Plan
from nnconvert._wording import listing, shape_text

_FOLLOWS_THE_WEIGHTS = re.compile(r"opt|ema|swa|av(era)?g|shadow|momentum|state", re.IGNORECASE)


@dataclass(frozen=True)
class Copied:
    from_: str
    to: str
    how: str  # name, structure, position, map, or tie: filled through a name that shares its bytes
    transform: str | None  # transpose, permute or reshape
    cast: str | None  # DST's dtype, where SRC's differs


@dataclass(frozen=True)
class Kept:
    name: str
    why: str
    needed: bool  # false for a batch counter or an ONNX constant, which may stay without --partial
    candidates: list[str]


@dataclass(frozen=True)
class CopyReport:
    copied: list[Copied]
    kept: list[Kept]
    unused: list[str]
    files: list[Path]  # empty for a dry run or a refusal
    overflows: dict[str, int]  # for each tensor, how many values DST's dtype could not hold
    notes: list[str]


class CopyRefusedError(UsageError):
    """The models do not fit beyond doubt, and nothing was written. `report` holds the plan as far as it got."""

    report: CopyReport


def kept_tensors(plan: Plan, filled: Collection[str]) -> Iterator[Kept]:
    unfilled = [target for target in plan.targets if target.name not in filled]
    candidates = plan.candidates() if unfilled else {}
    for target in unfilled:
        found = candidates.get(target, [])
        if target.is_constant or target.is_counter:
            why = "it only counts batches" if target.is_counter else "it is a constant of the graph"
        elif target in plan.reasons:
            why = plan.reasons[target]
        elif target in plan.closed:
            why = "the map does not name it"
        elif found:
            why = "its name and its place do not prove a pair"
        else:
            why = f"SRC has nothing left that fits {shape_text(target.tensor.shape)}"
        yield Kept(target.name, why, not (target.is_constant or target.is_counter), found)


def plan_notes(plan: Plan) -> Iterator[str]:
    unused = set(plan.unused())
    layers = [[w for w in layer.weights.values() if not w.is_counter] for layer in plan.source_layers]
    if dropped := [w.name for layer in layers if not unused.issuperset(layer) for w in layer if w in unused]:
        yield f"DST has no place for {listing(dropped, 3)}, so the copied layers may compute something else"
    orders = (pair.users_axes or () for pair in plan.pairs.values())
    if any(len(axes) > 2 and list(axes) != sorted(axes) for axes in orders):
        yield "if SRC is channels-last, a Linear after a flatten has its inputs in another order, which was not changed"


def surroundings_notes(target: Checkpoint, filled: Collection[str]) -> Iterator[str]:
    """About what else DST's file holds."""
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
