"""The `merge` command: adds LoRA adapters into a model, or averages models."""

import math
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from threadpoolctl import threadpool_limits

from nnconvert._errors import UnsupportedError, UsageError, blaming
from nnconvert._formats.open import Model, PathLike, as_checkpoint
from nnconvert._model.brief import brief
from nnconvert._model.cast import cast
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.selection import narrow
from nnconvert._model.tensor import Tensor
from nnconvert._progress import Progress
from nnconvert._weights.adapter import is_adapter, read_adapter
from nnconvert._weights.average import averaged
from nnconvert._weights.dequantize import check_placeholders, find_packing, with_scales
from nnconvert._weights.lora import with_adapter
from nnconvert._weights.overflows import Overflows
from nnconvert._weights.rename import rename_weights
from nnconvert._weights.rewrite import find_sharing, surroundings_notes, weights_format, write_with_values
from nnconvert._wording import plural


@brief
@dataclass(frozen=True)
class MergeReport:
    kind: Literal["lora", "average"]
    changed: list[str]  # BASE's tensors that were computed anew
    ratios: list[float]  # one for each adapter; or each model's share, BASE's first
    files: list[Path]
    overflows: dict[str, int]  # for each tensor, how many values BASE's dtype could not hold
    notes: list[str]


def merge(
    base: Model,
    others: Model | Sequence[Model],
    out: PathLike,
    *,
    ratio: float | Sequence[float] | None = None,
    to: Literal["safetensors", "pth"] | None = None,
    rename: Mapping[str, str] | None = None,
    match: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> MergeReport:
    """Writes `out`: `base` with the LoRA adapters `others` added in, or else averaged with those models.

    `ratio` scales each adapter, or weighs each model, `base` first. `to` asks for the weights alone. `rename` changes
    the names in `others`, and `match` merges only those of their tensors that fit a glob.
    """
    notes: list[str] = []
    target = _real(base, notes)
    listed = [others] if isinstance(others, str | os.PathLike | Checkpoint) else others
    models = [_real(model, notes) for model in listed]
    ratios = [float(x) for x in ([] if ratio is None else ratio if isinstance(ratio, Iterable) else [ratio])]
    if not all(map(math.isfinite, ratios)):
        raise UsageError("--ratio takes finite numbers, such as 0.5.")
    kind = _kind(target, models, notes)
    _require_plain(target)
    form = weights_format(target, out, to, "BASE", notes)
    inputs = [file for model in (target, *models) for file in model.contents.files]
    models = [_chosen(model, match, rename or {}, notes) for model in models]
    if kind == "lora":
        merged, ratios = _with_adapters(target, models, ratios, notes)
    else:
        ratios = _shares(ratios, 1 + len(models))
        merged = averaged(_chosen(target, match, {}, notes), models, ratios)

    overflows = Overflows()
    values = _new_values(target, merged, overflows)
    if form is None:
        notes += surroundings_notes(target, values)
    overflows.clear()  # tied values may have been read once already
    # Tensors are computed side by side already. On a busy machine, BLAS's own threads make that 10 times slower.
    with blaming(target.path), threadpool_limits(1, "blas"):
        files = write_with_values(target, values, out, form, force=force, inputs=inputs, progress=progress, notes=notes)
    if overflows:
        notes.append(overflows.note("BASE's dtype"))
    return MergeReport(kind, [name for name in target.tensors if name in values], ratios, files, dict(overflows), notes)


def _real(model: Model, notes: list[str]) -> Checkpoint:
    """The opened model, in which every weight has its real values."""
    checkpoint = as_checkpoint(model)
    with blaming(checkpoint.path):
        if not checkpoint.tensors:
            raise UnsupportedError("it holds no weights, so there is nothing to merge. See inspect for what it holds.")
        if packing := find_packing(checkpoint):
            raise UnsupportedError(f"{packing.problem}. Use the model that it was made from.")
        check_placeholders(checkpoint.tensors, notes)
        return with_scales(checkpoint)


def _require_plain(base: Checkpoint) -> None:
    if quantized := next((name for name, tensor in base.tensors.items() if tensor.is_quantized), None):
        with blaming(base.path):
            raise UnsupportedError(
                f"{quantized} is quantized, and new values would need a new scale. Use a BASE with real values: "
                "the original model, or an export with --dtype."
            )


def _kind(base: Checkpoint, others: list[Checkpoint], notes: list[str]) -> Literal["lora", "average"]:
    adapters = [model.path.name for model in others if is_adapter(model)]
    if not others:
        raise UsageError("name an adapter, or another model, to merge into BASE.")
    if 0 < len(adapters) < len(others):
        raise UsageError(f"{adapters[0]} is an adapter, and others are whole models. Merge them in two steps.")
    if not is_adapter(base):
        return "lora" if adapters else "average"
    if not adapters:
        raise UsageError(f"{base.path.name} is an adapter. Name the model first: nnconvert merge BASE ADAPTER.")
    notes.append("BASE holds LoRA factors too, so they were averaged. That suits steps of one run, not unrelated ones")
    return "average"


def _chosen(model: Checkpoint, match: str | None, rename: Mapping[str, str], notes: list[str]) -> Checkpoint:
    with blaming(model.path):
        model = narrow(model, None, match)
        return rename_weights(model, (), rename, notes) if rename else model


def _with_adapters(
    base: Checkpoint, adapters: list[Checkpoint], ratios: list[float], notes: list[str]
) -> tuple[Checkpoint, list[float]]:
    if len(ratios) not in (0, 1, len(adapters)):
        raise UsageError(f"give one --ratio for each adapter, or one for all; not {len(ratios)}.")
    each = ratios if len(ratios) > 1 else (ratios or [1.0]) * len(adapters)
    for origin, ratio in zip(adapters, each, strict=True):
        with blaming(origin.path):
            adapter = read_adapter(origin, has_ratio=bool(ratios), notes=notes)
            base = with_adapter(base, adapter, origin, ratio, notes)
    return base, each


def _shares(ratios: list[float], models: int) -> list[float]:
    if len(ratios) not in (0, models):
        raise UsageError(
            f"an average takes one --ratio for each model, BASE first: {models}, not {len(ratios)}. "
            f"Leave them out to weigh the {plural(models, 'model')} equally."
        )
    total = sum(ratios or [models])
    if not 0 < total < math.inf:
        raise UsageError("the ratios of an average must add up to more than 0.")
    return [ratio / total for ratio in ratios or [1.0] * models]


def _new_values(base: Checkpoint, merged: Checkpoint, overflows: Overflows) -> dict[str, Tensor]:
    """The tensors that changed, and those tied to them, in BASE's dtypes."""
    made: dict[Hashable, Tensor] = {}
    values = {}
    for name, tensor in merged.tensors.items():
        if tensor is not base.tensors[name]:
            dtype = base.tensors[name].dtype
            values[name] = made.setdefault((tensor.place, dtype), cast(tensor, dtype, partial(overflows.add, name)))
    if not values:
        raise UsageError("no float tensor would change, so there is nothing to merge.")
    sharing = find_sharing(base.tensors, values)
    if sharing.conflicts:
        raise UnsupportedError(f"in BASE, {sharing.conflicts[0]}. Save BASE untied first.")
    return values | {name: tensor for name, (_, tensor) in sharing.filled.items()}
