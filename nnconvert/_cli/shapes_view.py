"""How `shapes` shows a whole model."""

from collections.abc import Sequence

from nnconvert._cli.terminal import Cell, Line, Styled, cell_width, end_of, heading, screen_width, table
from nnconvert._cli.window_view import pads_text
from nnconvert._frontends.input_shape.fitting import fitting_text
from nnconvert._ops.shapes import LayerShapes, ModelShapes
from nnconvert._ops.window_shape.answers import sizes_text
from nnconvert._wording import count_text, shape_text

_TITLES = ("layer", "type", "output", "pad", "params", "mult-adds", "stride", "field")
_SHORTEST_NAME, _SHORTEST_TYPE = 8, 10
_GAP = 2


def model_lines(result: ModelShapes) -> list[Line]:
    rows = [_row(layer) for layer in result.layers]
    titles = [title if any(row[column] for row in rows) else "" for column, title in enumerate(_TITLES)]
    summary: list[list[Cell]] = [
        [*heading("input"), "  ".join(map(shape_text, result.inputs))],
        [*heading("output"), Styled("  ".join(map(shape_text, result.outputs)) or "unknown", "bold")],
        [
            *heading("total"),
            f"{count_text(result.parameters)} parameters, {count_text(result.multiply_adds)} multiply-adds",
        ],
    ]
    if result.fits:
        summary.append([*heading("sizes that fit"), fitting_text(result.fits, len(result.inputs))])
    if result.spatial_axes:
        summary.append([*heading("stride, field"), Styled("total stride and receptive field, in input cells", "dim")])
    return [*table([heading(*titles), *_narrowed(rows, titles)], "<<<>>>>>"), "", *table(summary, "<<")]


def _row(layer: LayerShapes) -> list[str]:
    first, *others = layer.outputs or [()]
    return [
        layer.name.removesuffix(f"/{layer.type}") or layer.name,
        layer.type,
        sizes_text(first) + (f" +{len(others)}" if others else ""),
        pads_text(layer.pads or ()).replace(" ", ""),
        count_text(layer.parameters) if layer.parameters else "",
        count_text(layer.multiply_adds) if layer.multiply_adds else "",
        _per_axis(layer.total_stride, "") if any(layer.total_stride) else "",
        _per_axis(layer.receptive_field, "?"),
    ]


def _per_axis(values: Sequence[float | str | None], missing: str) -> str:
    texts = [f"{value:.3g}" if isinstance(value, float) else str(value or missing or "-") for value in values]
    return texts[0] if len(set(texts)) == 1 else ",".join(texts)


def _narrowed(rows: list[list[str]], titles: list[str]) -> list[list[str]]:
    """Where the screen is too narrow, types and names are cut."""
    names, types, *others = (max(map(cell_width, column)) for column in zip(titles, *rows, strict=True))
    room = screen_width() - sum(width + _GAP for width in others if width) - _GAP
    types = min(types, max(room - names, room // 2, _SHORTEST_TYPE))
    names = max(room - types, _SHORTEST_NAME)
    return [[end_of(name, names), end_of(kind, types), *rest] for name, kind, *rest in rows]
