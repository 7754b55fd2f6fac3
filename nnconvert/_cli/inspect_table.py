"""`inspect` of several models as text."""

import os
from collections import Counter

from nnconvert._cli.inspect_view import safety_lines, verdict_cell
from nnconvert._cli.terminal import Cell, Line, heading, table
from nnconvert._ops.inspect.several import FileSummary, InspectionTable
from nnconvert._wording import bytes_text, count_text, listing

_MOST_METRICS = 4
_WIDEST_TITLE = 32


def table_report(result: InspectionTable) -> list[Line]:
    """A column that no file fills is left out, and so is the folder that all are in."""
    rows = result.files
    metrics = [name for name, _ in Counter(name for row in rows for name in row.metrics).most_common()]
    shown = metrics[:_MOST_METRICS]
    folders = {row.file.parent for row in rows}
    names = [row.file.name if len(folders) == 1 and row.file.name else os.fspath(row.file) for row in rows]
    titles = heading(
        "file", "size", "parameters", "epoch", "step", *(name[-_WIDEST_TITLE:] for name in shown), "safety"
    )
    cells = [[name, *_cells(row, shown)] for name, row in zip(names, rows, strict=True)]
    align = "<>>>>" + ">" * len(shown) + "<"
    filled = [n for n in range(len(titles)) if any(row[n] for row in cells)]
    lines = table([[row[n] for n in filled] for row in (titles, *cells)], "".join(align[n] for n in filled))
    if len(metrics) > len(shown):
        lines.append(f"also stored: {listing(metrics[len(shown) :])} (--json)")
    return lines if result.safety.verdict == "safe" else [*lines, "", *safety_lines(result.safety)]


def _cells(row: FileSummary, metrics: list[str]) -> list[Cell]:
    return [
        "" if row.bytes is None else bytes_text(row.bytes),
        "" if row.parameters is None else count_text(row.parameters),
        *map(_number, (row.epoch, row.step, *map(row.metrics.get, metrics))),
        verdict_cell(row.safety),
    ]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
