"""What a copy did or would do, and the notes that go with it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from nnconvert._errors import UsageError
from nnconvert._model.brief import brief
from nnconvert._ops.copy.parts import gaps, slice_text
from nnconvert._ops.copy.plan import Plan
from nnconvert._wording import listing, shape_text


@dataclass(frozen=True)
class Copied:
    from_: str  # a slice is spelt as in a map: qkv.weight[0:768]
    to: str
    how: str  # name, structure, position, map, or tie: filled through a name that shares its bytes
    transform: str | None  # transpose, permute or reshape
    cast: str | None  # DST's dtype, where SRC's differs


@brief
@dataclass(frozen=True)
class Kept:
    name: str
    why: str
    needed: bool  # false for a batch counter or an ONNX constant, which may stay without --partial
    candidates: list[str]


@brief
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
    for target, pair in plan.pairs.items():
        parts = [piece.target.part for piece in pair.parts if piece.target.part]
        for _, axis, start, stop in gaps(parts) if parts else ():
            yield Kept(target.name + slice_text(axis, start, stop), "the map fills only other slices", True, [])


def plan_notes(plan: Plan) -> Iterator[str]:
    unused = set(plan.unused())
    layers = [[w for w in layer.weights.values() if not w.is_counter] for layer in plan.source_layers]
    if dropped := [w.name for layer in layers if not unused.issuperset(layer) for w in layer if w in unused]:
        yield f"DST has no place for {listing(dropped, 3)}, so the copied layers may compute something else"
    orders = (piece.users_axes or () for pair in plan.pairs.values() for piece in pair.pieces)
    if any(len(axes) > 2 and list(axes) != sorted(axes) for axes in orders):
        yield "if SRC is channels-last, a Linear after a flatten has its inputs in another order, which was not changed"
