"""Layers that merge several tensors. Keras 3.0 and 3.4 each changed what they do with masks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from nnconvert._frontends.keras.norms import unit_length
from nnconvert._frontends.keras.settings import CallRule, KerasSettings
from nnconvert._layers import channels_last, expect, layout, products
from nnconvert._layers.arithmetic import Binary, binary, divide, filled
from nnconvert._layers.builder import Builder
from nnconvert._layers.masked_steps import blend
from nnconvert._layers.value import Value


def fold(b: Builder, op: Binary, parts: Sequence[Value]) -> Value:
    return channels_last.elementwise(b, parts, lambda *parts: reduce(partial(binary, b, op), parts))


def drops_masks_of_lists(layer: KerasSettings) -> bool:
    """Whether this is a release whose layers hand on no mask if they are called with a list."""
    return layer.is_before(3, 4) and not layer.is_before(3)


def _merge(op: Binary, layer: KerasSettings) -> Value:
    b, parts = layer.b, list(map(layer.floats, layer.inputs()))
    masks, rank = [x.mask for x in parts if x.mask], max(x.rank for x in parts)
    if op == "Sub" and len(parts) != 2:
        raise b.misfit(None, f"takes 2 tensors, but gets {len(parts)}")
    if any(x.mask and x.mask.rank != rank - 1 for x in parts):
        raise b.unsupported("it merges a masked input with one of more axes")
    parts = [_with_rank(b, x, rank) for x in parts]
    if not masks or layer.is_before(3, 4):
        return replace(fold(b, op, parts), mask=fold(b, "Min", masks) if masks and layer.is_before(3) else None)
    mask = fold(b, "Max", masks) if len(masks) == len(parts) else None
    if op == "Mul":
        y = fold(b, op, [blend(b, x.mask, x, 1) if x.mask else x for x in parts])
        return replace(blend(b, mask, y, 0), mask=mask) if mask else y
    return reduce(partial(_extreme, b, op), parts) if op in ("Max", "Min") else replace(fold(b, op, parts), mask=mask)


def _with_rank(b: Builder, x: Value, rank: int) -> Value:
    """Unlike numpy, Keras adds the missing axes after the batch."""
    return x if x.rank == rank else layout.reshape(b, x, (*x.shape[:1], *[1] * (rank - x.rank), *x.shape[1:]))


def _extreme(b: Builder, op: Binary, left: Value, right: Value) -> Value:
    """A masked step gives way to the other input's."""
    other = blend(b, right.mask, right, left) if right.mask else right
    y = binary(b, op, blend(b, left.mask, left, other) if left.mask else left, other)
    return replace(y, mask=binary(b, "Max", left.mask, right.mask) if left.mask and right.mask else None)


def _average(layer: KerasSettings) -> Value:
    b, total = layer.b, _merge("Add", layer)
    return replace(channels_last.elementwise(b, [total], lambda x: divide(b, x, len(layer.inputs()))), mask=total.mask)


def _concatenate(layer: KerasSettings) -> Value:
    b, parts = layer.b, list(map(layer.floats, layer.inputs()))
    axis = expect.axis(b, parts[0], layer.integer("axis", -1))
    y = channels_last.concat(b, parts, axis)
    if not any(x.mask for x in parts) or drops_masks_of_lists(layer):
        return y
    masks = [x.mask or filled(b, x.shape[:-1], 1) for x in parts]
    if axis < y.rank - 1:
        return replace(y, mask=layout.concat(b, masks, axis))
    return replace(y, mask=fold(b, "Min" if layer.is_before(3) else "Max", masks))


def _dot(layer: KerasSettings) -> Value:
    b, parts = layer.b, expect.tensors(layer.b, tuple(map(layer.floats, layer.inputs())), 2)
    axes = [expect.axis(b, x, axis) for x, axis in zip(parts, layer.integers("axes", 2, least=-32), strict=False)]
    if len(parts) != 2 or 0 in axes:
        raise layer.bad_setting("axes")
    if layer.is_before(2, 3) and max(x.rank for x in parts) > 3:
        raise b.unsupported("for more than 3 axes, Keras 2.2 and its successors differ on what it gives")
    if layer.flag("normalize"):
        parts = [unit_length(b, x, [axis]) for x, axis in zip(parts, axes, strict=True)]
    left, right = layout.move_axis(b, parts[0], axes[0], -1), layout.move_axis(b, parts[1], axes[1], 1)
    rows = layout.flatten(b, left, 1, -2) if left.rank > 2 else layout.unsqueeze(b, left, 1)
    columns = layout.flatten(b, right, 2) if right.rank > 2 else layout.unsqueeze(b, right, 2)
    sizes = (*left.shape[1:-1], *right.shape[2:]) or (1,)
    return layout.reshape(b, products.matmul(b, rows, columns), (left.shape[0], *sizes))


CALLS: dict[str, CallRule] = {
    "Add": partial(_merge, "Add"),
    "Subtract": partial(_merge, "Sub"),
    "Multiply": partial(_merge, "Mul"),
    "Maximum": partial(_merge, "Max"),
    "Minimum": partial(_merge, "Min"),
    "Average": _average,
    "Concatenate": _concatenate,
    "Dot": _dot,
}
