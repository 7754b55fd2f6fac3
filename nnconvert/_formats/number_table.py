"""Text tables of numbers, one row a line, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from nnconvert._errors import UnreadableError
from nnconvert._wording import listing

_SEPARATORS = (";", "\t", ",", "|")  # a line's first of these; with none, spaces
_COMMENT = re.compile(r"(?<!#)#(?!#|N/A|[A-Z/0]+[!?]).*|^#+ .*")  # but a spreadsheet's #DIV/0! or ### is a bad cell
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_rows(path: Path, notes: list[str]) -> Iterator[tuple[int, list[float]]]:
    """Each row of numbers with its line number. What stands above the first is skipped, with a note."""
    skipped: list[int] = []
    has_begun = False
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise UnreadableError(
                    "this is neither .npy, .npz nor UTF-8 text. Save UTF-16 text as UTF-8, and an image as .png."
                )
            cells = _cells(_COMMENT.sub("", line).replace("\N{MINUS SIGN}", "-"))
            values = [_number(cell, number, is_european=";" in line) for cell in cells]
            if cells and not has_begun and _is_heading(values):
                skipped.append(number)
            elif cells:
                if not has_begun:
                    notes += _notes(path, skipped, number, cells)
                has_begun = True
                yield number, _all_numbers(values, cells, number)
    if not has_begun:
        raise UnreadableError("it holds no row of numbers. Give a .npy, an .npz, or a table with one sample a row.")


def _cells(line: str) -> list[str]:
    unquoted = re.sub(r'"[^"]*"', "", line).strip()
    separator = next((mark for mark in _SEPARATORS if mark in unquoted), " ")
    try:
        cells = [cell.strip() for cell in next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise UnreadableError(f"this is no table of numbers ({error}).") from None
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _number(cell: str, line: int, *, is_european: bool) -> float | None:
    if _MAYBE_THOUSANDS.fullmatch(cell) and not is_european:
        raise UnreadableError(f"line {line}: the comma in {cell} may mark decimals or thousands. Save it with points.")
    try:
        return float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
    except ValueError:
        return None


def _is_heading(values: list[float | None]) -> bool:
    """Mostly words. A row of numbers with one slip in it is no heading, and gets its error."""
    numbers = sum(value is not None for value in values)
    return 2 * numbers < len(values) or (2 * numbers == len(values) and values[0] is None)


def _all_numbers(values: list[float | None], cells: list[str], line: int) -> list[float]:
    for column, (value, cell) in enumerate(zip(values, cells, strict=True), 1):
        if value is None:
            found = repr(cell[:40]) if cell else "an empty cell"
            raise UnreadableError(f"line {line}, column {column}: {found} is not a number. Mend or remove it.")
    return [value for value in values if value is not None]


def _notes(path: Path, skipped: list[int], first: int, cells: list[str]) -> list[str]:
    notes = [f"{path.name}: skipped the heading (line {listing(skipped)})"] if skipped else []
    if len(cells) > 1 and cells == [str(column) for column in range(len(cells))]:
        notes.append(f"{path.name}: took line {first} as a sample; if it is pandas' column numbers, remove it")
    return notes
