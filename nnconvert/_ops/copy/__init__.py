"""The `copy` command: pairs the tensors of two models, and writes DST with SRC's values."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from nnconvert._errors import UnsupportedError, UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._formats.write.output import staged_file
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._ops.copy.fused import fused_layers
from nnconvert._ops.copy.overrides import Entry, apply_map, entries_of, map_text, read_map, set_axes
from nnconvert._ops.copy.plan import Pair, Plan
from nnconvert._ops.copy.report import (
    Copied,
    CopyRefusedError,
    CopyReport,
    Kept,
    kept_tensors,
    plan_notes,
)
from nnconvert._ops.copy.values import new_values
from nnconvert._progress import Progress
from nnconvert._weights.dequantize import real_weights, with_scales
from nnconvert._weights.overflows import Overflows
from nnconvert._weights.pairing.layers import grouped, layer_name
from nnconvert._weights.pairing.weights import adapted, weights_of
from nnconvert._weights.rename import new_names
from nnconvert._weights.rewrite import Sharing, find_sharing, surroundings_notes, weights_format, write_with_values
from nnconvert._wording import listing, plural

_MISMATCHES_SHOWN = 3


def copy(
    src: Model,
    dst: Model,
    out: PathLike | None = None,
    *,
    to: Literal["safetensors", "pth"] | None = None,
    by: Literal["auto", "name", "position"] = "auto",
    rename: Mapping[str, str] | None = None,
    map: PathLike | Mapping[str, str] | None = None,
    transpose: str | Sequence[str] = (),
    permute: Mapping[str, Sequence[int]] | None = None,
    partial: bool = False,
    save_map: PathLike | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> CopyReport:
    """Writes `out`: `dst` with the parameters and running statistics of `src`. With no `out` it only plans.

    `to` is 'safetensors' or 'pth' for the weights alone. `map` is a file, or a dict from names in `src` to names in
    `dst`. The other arguments are the command's flags. Models that do not fit raise CopyRefusedError.
    """
    if by not in ("auto", "name", "position"):
        raise UsageError(f"--by takes auto, name or position, not {by!r}.")
    if out is not None and save_map is not None and os.path.realpath(out) == os.path.realpath(save_map):
        raise UsageError("--save-map and -o name the same file. Change one of them.")
    source, target = _with_tensors(src), _with_tensors(dst)
    notes: list[str] = []
    out_format = weights_format(target, out, to, "DST", notes)
    inputs = [*source.contents.files, *target.contents.files]
    scaled_target = with_scales(target, keep_scales=True)
    source = real_weights(source, notes, keep_scales=scaled_target is not target)
    sources, targets = weights_of(source, scaled_target, new_names(source.tensors, (), rename or {}, notes))
    globs = [transpose] if isinstance(transpose, str) else transpose
    set_axes(sources, targets, {**dict.fromkeys(globs, (1, 0)), **(permute or {})})
    plan = Plan(sources, targets)
    if isinstance(map, Mapping):
        apply_map(plan, entries_of(map), notes)
    elif map is not None:
        inputs.append(Path(map))
        with blaming(Path(map)):
            apply_map(plan, read_map(Path(map)), notes)
    _pair(plan, by, notes)
    if by == "position" and (unordered := [side.format for side in (source, target) if not side.contents.keeps_order]):
        kind = unordered[0].removesuffix("-shards")
        notes.append(f"{kind} files often list their tensors sorted by name; check the pairs with --dry-run")

    overflows = Overflows()
    values = new_values(list(plan.pairs.values()), overflows)
    sharing = find_sharing(target.tensors, values)
    values |= {name: tensor for name, (_, tensor) in sharing.filled.items()}
    report = _report(plan, sharing, [*notes, *plan_notes(plan)])
    if save_map is not None:
        _save_map(Path(save_map), plan, report, force, inputs)
        inputs.append(Path(save_map))  # so that no file of a folder OUT takes its place
    if problem := _refusal(plan, report, sharing, is_graph=target.contents.is_exported_graph, partial=partial):
        error = CopyRefusedError(problem)
        error.report = report
        raise error
    if out_format is None:
        report.notes.extend(surroundings_notes(target, values))
    if out is None:
        return report

    overflows.clear()  # tied values have been read once already
    with blaming(target.path):
        files = write_with_values(
            target, values, out, out_format, force=force, inputs=inputs, progress=progress, notes=report.notes
        )
    if overflows:
        report.notes.append(overflows.note("DST's dtype"))
    return replace(report, files=files, overflows=dict(overflows))


def _with_tensors(model: Model) -> Checkpoint:
    checkpoint = as_checkpoint(model)
    if not checkpoint.tensors:
        with blaming(checkpoint.path):
            raise UnsupportedError("it holds no weights, so there is nothing to copy. See inspect for what it holds.")
    return checkpoint


def _pair(plan: Plan, by: str, notes: list[str]) -> None:
    if by == "position":
        plan.pair_by_position()
        return
    plan.pair_by_name(strictly=by == "name")
    with fused_layers(plan, notes) as has_stand_ins:
        if has_stand_ins:
            plan.pair_by_name(strictly=by == "name")
        if by == "auto":
            plan.pair_by_structure()


def _report(plan: Plan, sharing: Sharing, notes: list[str]) -> CopyReport:
    copied = {target.name: list(map(_copied, pair.pieces)) for target, pair in plan.pairs.items()}
    for name, (owner, _) in sharing.filled.items():
        copied[name] = [replace(copied[owner][0], to=name, how="tie")]
    in_order = [piece for target in plan.targets for piece in copied.get(target.name, ())]
    unused = [source.name for source in plan.unused()]
    return CopyReport(in_order, list(kept_tensors(plan, copied)), unused, [], {}, notes)


def _copied(pair: Pair) -> Copied:
    source, target, how, axes, _ = pair
    cast = None if source.tensor.dtype == target.tensor.dtype else target.tensor.dtype.name
    return Copied(source.name, target.name, how, adapted(source, target, axes)[1], cast)


def _save_map(path: Path, plan: Plan, report: CopyReport, force: bool, inputs: list[Path]) -> None:
    pairs = [piece for target in plan.targets if target in plan.pairs for piece in plan.pairs[target].pieces]
    entries = [Entry(p.source.name, p.target.name, p.users_axes) for p in pairs]
    still_open = {kept.name: kept.candidates for kept in report.kept if kept.needed}
    with staged_file(path, force=force, inputs=inputs) as staged:
        staged.write_text(map_text(entries, still_open, as_json=path.suffix.lower() == ".json"), "utf-8")


def _refusal(plan: Plan, report: CopyReport, sharing: Sharing, *, is_graph: bool, partial: bool) -> str | None:
    if sharing.conflicts:
        way_out = "Fill only one of them: give a --map with the line '(keep) -> NAME' for the other."
        return "\n".join([*sharing.conflicts[:_MISMATCHES_SHOWN], way_out])
    unfilled = [kept for kept in report.kept if kept.needed]
    if unfilled and not (partial and report.copied):
        share = f"{len(unfilled):,} of DST's {plural(len(plan.targets), 'tensor')}"
        keep = ", or add --partial to keep them" if report.copied else ", or try --rename or --by position"
        mismatches = [f"{kept.name}: {kept.why}" for kept in _worst(unfilled)]
        way_out = f"Pair them in a map (--save-map, then --map){keep}."
        if partial:
            way_out = f"--partial needs at least one pair, or OUT would only be DST again.\n{way_out}"
        return "\n".join([f"{share} would stay unfilled, so nothing was written:", *mismatches, way_out])
    if is_graph and not partial and (lost := _without_a_place(plan)):
        return (
            f"DST has no place for {listing(lost, 3)}. Exporters fold norms into the layer before, and merge equal "
            "tensors, so OUT could be wrong.\nExport SRC anew, or add --partial if DST does not use these."
        )
    return None


def _worst(unfilled: list[Kept]) -> list[Kept]:
    """One for each of a few layers, and first those that nothing in SRC could fill."""
    layers = grouped(sorted(unfilled, key=lambda kept: not kept.name.endswith("weight")), lambda k: layer_name(k.name))
    return sorted((kept[0] for kept in layers.values()), key=lambda kept: bool(kept.candidates))[:_MISMATCHES_SHOWN]


def _without_a_place(plan: Plan) -> list[str]:
    used = {piece.source.whole.tensor.place for pair in plan.pairs.values() for piece in pair.pieces}
    return [w.name for w in plan.unused() if not (w.is_whole_numbers or w.is_constant or w.tensor.place in used)]
